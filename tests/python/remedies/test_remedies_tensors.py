"""After a wrong use of a sharded weight or gradient, each remedy in the message works."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import shardine
from ranks import on_ranks
from reference import TORCH_IS_NEW, assert_reference, batch, full_of, local, mlp, plain_loop
from reference import weights_and_gradients as state_of

VALUES = torch.arange(35.0).view(5, 7) / 35
FIRST = torch.tensor([0])


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return gradient * scale, (gradient * x).sum_to_size(scale.shape)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 2

    @staticmethod
    def backward(_, gradient):
        return gradient * 2


EARLY_SCALE, EARLY_DOUBLE = Scale.apply, Double.apply


def weight(trainee):
    return trainee.model.head.weight


def backward_of(term):
    """The loss is `term(output, head)`."""

    def run(trainee):
        model = trainee.model
        trainee.mean(lambda rank: term(model(batch(0, rank)), model.head).square().sum()).backward()

    return run


def saved(trainee):
    shardine.save("saved", {"model": trainee.model})
    shardine.load("saved", {"model": (model := mlp())})
    return model.state_dict()


def exported(trainee):
    shardine.export(trainee.model, "exported")
    return load_file("exported/model.safetensors")


def pickled_in_full(trainee):
    torch.save(full_of(weight(trainee).detach()), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def broadcast_and_copy(trainee):
    dist.broadcast(plain := VALUES + dist.get_rank(), 0)
    weight(trainee).data.copy_(plain)


def as_data_of_plain(write):
    def run(trainee):
        write(plain := nn.Parameter(VALUES.clone()), weight(trainee).data)
        return plain.detach()

    return run


def narrower_head(trainee):
    trainee.model.head.weight = nn.Parameter(VALUES[:3].clone())
    trainee.model.head.bias = nn.Parameter(torch.zeros(3))


def doubled_by_a_hook(trainee):
    weight(trainee).register_hook(lambda gradient: gradient * 2)
    trainee.loss(0).backward()


def gradient_of_a_cloned_row(trainee):
    row = weight(trainee).data[0].clone().requires_grad_()
    row.square().sum().backward()
    return row.grad


@torch.no_grad()
def zero_row_without_grad(trainee):
    weight(trainee)[0].zero_()


def first_local_row(trainee):
    if trainee.is_sharded:
        return weight(trainee).detach().to_local()[0]
    return weight(trainee).detach().chunk(2)[dist.get_rank()][0]


def compiled(trainee, prepare=lambda tensor: tensor, **options):
    torch.compiler.reset()
    function = torch.compile(lambda x, w: (x @ w).sin(), backend="eager", **options)
    return function(batch(0, 0), prepare(weight(trainee).detach()))


def unsynced(action):
    def run(trainee):
        trainee.set_sync(False)
        trainee.loss(0).backward()
        trainee.set_sync(True)
        if trainee.is_sharded:
            action(trainee)

    return run


def synced(action, has_first_backward=True):
    """The sharded model has the gradient of the refused attempt already."""

    def run(trainee):
        if has_first_backward and not trainee.is_sharded:
            trainee.loss(0).backward()
        trainee.loss(1).backward()
        return action(trainee)

    return run


def step(trainee):
    trainee.sgd().step()


def fused_step(trainee):
    shardine.optim.SGD(trainee.model.parameters(), lr=0.1).step()


def clip(trainee):
    return full_of(shardine.clip_grad_norm_(trainee.model.parameters(), 0.01))


def clamp_gradient(trainee):
    weight(trainee).grad = weight(trainee).grad.clamp(-0.01, 0.01)


def edit_unreduced(trainee):
    trainee.loss(0).backward()
    unsynced(id)(trainee)
    weight(trainee).grad.mul_(2)
    trainee.loss(1)


def edit_reduced(trainee):
    trainee.model.zero_grad()
    synced(lambda t: weight(t).grad.mul_(2), has_first_backward=False)(trainee)


def step_while_unsharded(trainee):
    trainee.loss(0).backward()
    optimizer = trainee.sgd()
    trainee.model.unshard()
    weight(trainee).data[0].fill_(0.5)
    optimizer.step()
    trainee.model.reshard()


def step_while_sharded(trainee):
    optimizer, model = trainee.sgd(), trainee.model
    unshard, reshard = (model.unshard, model.reshard) if trainee.is_sharded else (int, int)
    if not trainee.is_sharded:  # the refused attempt has stepped
        plain_loop(trainee, steps=1)
    optimizer.zero_grad()
    trainee.loss(0).backward()
    unshard()
    weight(trainee).data[0].fill_(0.5)
    reshard()
    optimizer.step()
    unshard()
    seen = weight(trainee).detach().clone()
    reshard()
    return seen


def optimizer_of_unsharded_weights(trainee):
    trainee.model.unshard()
    plain_loop(trainee, torch.optim.SGD(trainee.model.head.parameters()))


def cast_before_forward(trainee):
    trainee.model.double().zero_grad()
    trainee.loss(0).backward()


def cast_inside_forward(trainee):
    def cast(module, *_):
        module.weight.data = module.weight.data.double()

    with trainee.model.second.register_forward_hook(cast, prepend=True):
        trainee.model(batch(0, 0))


def penalty_through_autograd(trainee):
    torch.autograd.grad(trainee.loss(0), [weight(trainee)])


#: The message, the mistake, and its remedies.
CASES = [
    (
        "not be averaged.*an argument of its own.*full_tensor",
        backward_of(lambda y, head: EARLY_SCALE(y, head.bias)),
        backward_of(lambda y, head: Scale.apply(y, head.bias)),
        backward_of(lambda y, head: EARLY_SCALE(y, full_of(head.bias))),
    ),
    (
        "a view of a sharded weight in a custom autograd.Function. Pass its full_tensor",
        lambda t: EARLY_DOUBLE(weight(t)[0]).sum().backward(),
        lambda t: EARLY_DOUBLE(full_of(weight(t)[0])).sum().backward(),
    ),
    (
        "only a part.*shardine.save or shardine.export.*full_tensor",
        lambda t: torch.save(t.model.state_dict(), io.BytesIO()),
        saved,
        exported,
        pickled_in_full,
    ),
    (
        "cannot be pickled.*shardine.save.*deepcopy",
        lambda t: pickle.dumps(t.model),
        saved,
        lambda t: copy.deepcopy(t.model)(batch(0, 0)),
    ),
    (
        "got a sharded tensor.*Communicate a plain tensor.*copy_" if TORCH_IS_NEW else "broadcast_",
        lambda t: dist.broadcast(weight(t).data, 0),
        broadcast_and_copy,
    ),
    (
        "cannot become the .data.*full_tensor.*plain.data.copy_",
        as_data_of_plain(lambda plain, shard: setattr(plain, "data", shard)),
        as_data_of_plain(lambda plain, shard: setattr(plain, "data", full_of(shard))),
        as_data_of_plain(lambda plain, shard: plain.data.copy_(shard)),
    ),
    (
        "must have the shape.*a new nn.Parameter",
        lambda t: setattr(weight(t), "data", VALUES[:3]),
        narrower_head,
    ),
    (
        "would change the shape.*write values with copy_",
        lambda t: t.model.second.weight.t_(),
        lambda t: full_of(t.model.second.weight.data.copy_(t.model.second.weight.data.T.clone())),
    ),
    (
        "would change the shape.*out of place",
        lambda t: torch.cat([VALUES, VALUES], out=weight(t).data),
        lambda t: full_of(torch.cat([weight(t).data, VALUES])),
    ),
    (
        "crosses the shards.*Register it on the weight",
        lambda t: weight(t)[0].register_hook(print),
        doubled_by_a_hook,
    ),
    (
        "crosses the shards.*clone.*to_local.. before",
        lambda t: weight(t).detach()[0].to_local(),
        lambda t: local(weight(t).detach()[0].clone()),
        first_local_row,
    ),
    (
        "crosses the shards.*gradient of its own. Call clone",
        lambda t: weight(t).data[0].requires_grad_().sum(),
        gradient_of_a_cloned_row,
    ),
    (
        "would write a leaf Variable.*no_grad",
        lambda t: weight(t)[0].zero_(),
        zero_row_without_grad,
        lambda t: full_of(weight(t).data[0].zero_()),
    ),
    (
        "which has no gradient. Compute it out of place, on full_tensor",
        backward_of(lambda y, head: y * full_of(head.bias.clone().index_fill_(0, FIRST, 0))),
        backward_of(lambda y, head: y * full_of(head.bias).index_fill(0, FIRST, 0)),
    ),
    (
        "can be deep-copied. Call detach",
        lambda t: copy.deepcopy(weight(t) * 2),
        lambda t: full_of(copy.deepcopy((weight(t) * 2).detach())),
    ),
    (
        "cannot be part of a compiled graph. Allow a graph break, or call it outside",
        lambda t: compiled(t, fullgraph=True),
        compiled,
        lambda t: compiled(t, full_of, fullgraph=True),
    ),
    (
        "autograd.grad cannot.*Call backward.., with inputs=",
        penalty_through_autograd,
        lambda t: t.loss(0).backward(),
        lambda t: t.loss(0).backward(inputs=[weight(t)]),
    ),
    *[
        ("not reduced yet.*backward with gradient sync on", unsynced(action), synced(action))
        for action in (step, fused_step, clip, clamp_gradient)
    ],
    ("while it was not reduced.*after a backward", edit_unreduced, edit_reduced),
    ("after unshard.*Call reshard.. before the step", step_while_unsharded, step_while_sharded),
    (
        "would never update.*from the parameters of the sharded model",
        optimizer_of_unsharded_weights,
        plain_loop,
    ),
    ("was replaced by a tensor.*outside forward", cast_inside_forward, cast_before_forward),
]


def check(message, mistake, *remedies):
    for index, remedy in enumerate(remedies):
        print(f"{message!r}, remedy {index}")

        def loop(trainee, remedy=remedy):
            if trainee.is_sharded:
                with pytest.raises((RuntimeError, TypeError), match=message):
                    mistake(trainee)
            result = tree_map_only(Tensor, Tensor.clone, [remedy(trainee), state_of(trainee.model)])
            plain_loop(trainee, steps=1)
            return result

        assert_reference(mlp, loop)


@on_ranks(2, transports=("shared",))
def test_a_wrong_use_of_a_shard_names_the_remedy_and_works_with_it():
    for case in CASES:
        check(*case)
