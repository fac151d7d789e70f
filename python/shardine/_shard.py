"""`shard`, which picks the units itself, and `describe`, which shows them."""

from collections.abc import Iterable
from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy

from shardine import _C, _fully_shard
from shardine._compat.modules import has_forward
from shardine._groups import failing_together, group_of
from shardine._options import NO_MIXED_PRECISION, NO_OFFLOAD, Options, checked_mesh
from shardine._outline import outline_of
from shardine._unit import UnitState, state_of
from shardine._unsharded import stays_unsharded

_Module = TypeVar("_Module", bound=nn.Module)


def shard(
    model: _Module,
    strategy: str = "full",
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    mp_policy: MixedPrecisionPolicy = NO_MIXED_PRECISION,
    offload_policy: OffloadPolicy = NO_OFFLOAD,
    ignored_params: Iterable[nn.Parameter] | None = None,
    broadcast_buffers: bool = True,
    recompute: bool = False,
) -> _Module:
    """Collective: makes a unit of each of the model's blocks and of the model, and returns it.

    `strategy` says what is kept as shards: nothing ("ddp"), the optimizer's state ("zero1"), the
    gradients too ("zero2"), or also the weights ("full"). `broadcast_buffers` is DDP's: a forward
    starts from rank 0's persistent buffers. With `recompute`, each unit below the root keeps only
    its inputs, and runs again in the backward. The other options are `fully_shard`'s.

    Blocks are the classes in Hugging Face's `_no_split_modules`, and repeated modules. A model with
    neither is split by size. Units that it has already stay. `describe` shows the result.
    """
    if stays_unsharded(model):
        return model
    mesh = checked_mesh(mesh, model)
    with failing_together(group_of(mesh)):
        if not isinstance(model, nn.Module):
            raise TypeError(f"[shardine.shard] expected a module, got {model!r:.100}.")
        options = Options(
            mesh,
            strategy,
            reshard_after_forward,
            mp_policy,
            offload_policy,
            bool(broadcast_buffers),
        )
        ignored = set(ignored_params or ())
        everything = UnitState(_fully_shard.outermost(model), options, set(ignored))
    outline = outline_of(everything)  # it refuses what the survey could not measure
    with failing_together(everything.group):
        modules, facts = _survey(model, ignored)
        chosen = _C.choose_units(facts)
        if recompute and not (chosen or any(map(state_of, modules))):
            _C.refuse_recompute_without_units()
    _C.check_model(outline.for_engine)  # first, so that an error changes nothing

    for index in [*chosen, 0]:
        _fully_shard.make_unit(state := UnitState([modules[index]], options, set(ignored)))
    for below in filter(None, map(state_of, modules[1:] if recompute else ())):
        below.set_recomputes(True)
    state.core.adopt_replicas(state)
    return model


def _survey(
    model: nn.Module, ignored: set[nn.Parameter]
) -> tuple[list[nn.Module], list[_C.ModuleFacts]]:
    """Each module once, the model first, with what the choice of units needs to know of it."""
    named_blocks = {
        name
        for module in model.modules()
        for name in getattr(module, "_no_split_modules", None) or ()
    }
    modules = [model]
    parents = {model: model}
    facts = []
    for module in modules:  # it grows
        children = [child for child in module.children() if child not in parents]
        parents.update(dict.fromkeys(children, module))
        own = [
            parameter for parameter in module.parameters(recurse=False) if parameter not in ignored
        ]
        facts.append(
            _C.ModuleFacts(
                type=type(module).__qualname__,
                own_bytes=sum(parameter.numel() * parameter.element_size() for parameter in own),
                has_forward=has_forward(module),
                is_container=isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict),
                is_named_as_block=type(module).__name__ in named_blocks,
                is_read_by_others=isinstance(
                    module, nn.Embedding | nn.utils.parametrize.ParametrizationList
                )
                or isinstance(parents[module], nn.MultiheadAttention),
                is_unit=state_of(module) is not None,
                children=list(range(len(modules), len(modules) + len(children))),
            )
        )
        modules.extend(children)
    return modules, facts


def describe(model: nn.Module) -> str:
    """A table of a sharded model's units, and of what each rank holds."""
    state = state_of(model)
    if state is None:
        raise ValueError(
            f"[shardine.describe] this {type(model).__name__} is not sharded. Call shard() or "
            "fully_shard() first."
        )
    state.bind()
    return state.core.describe()
