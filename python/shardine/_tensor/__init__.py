"""The tensor that a user sees: a `DTensor` on which code written for full tensors is right.

Note [Sharded tensors]
Parameters, their gradients and whatever is computed from them are `ShardedTensor`s. Each rank holds
one box of it, and never a partial sum. The code says rows for that box, as it mostly is.
`rules` sends each torch function one of these ways:

  attributes    metadata, `.data`, `.grad`, hooks and autograd
  elementwise   on this rank's rows, with no communication
  reductions    on this rank's rows, and then one all-gather of the partial results
  views         an alias of the shard if there can be one, else a `ShardedView`
  full          on all-gathered copies; this rank's rows of what it writes go back into the shard

The last is right for any function, so the others only save communication. DTensor's own operations
serve what does not come through Python: autograd's calls, and compiled code.
"""

from shardine._tensor import assignment  # noqa: F401 (it registers a kernel)
from shardine._tensor.classes import ShardedTensor

__all__ = ["ShardedTensor"]
