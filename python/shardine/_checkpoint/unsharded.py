"""Gives a framework's own code for saving and loading the full tensors that it was written for."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardine import _C, _bitsandbytes, _dtensor
from shardine._checkpoint import conversions, spilling
from shardine._checkpoint.entries import Copies, shaped_like
from shardine._checkpoint.hugging_face import is_pretrained
from shardine._checkpoint.paths import path_of
from shardine._checkpoint.ranks import failing_together
from shardine._compat.dtensor import local_of
from shardine._compat.modules import own_buffers, own_parameters
from shardine._fsdp_module import FSDPModule
from shardine._parameters import ShardedParameter
from shardine._tensor.classes import ShardedView, users_attributes
from shardine._tensor.layout import full_copy
from shardine._unit import state_of


def is_sharded(model: nn.Module) -> bool:
    """False while it shows stand-ins."""
    return any(
        isinstance(each, DTensor) or ShardedParameter.find(each) for each in model.parameters()
    )


def full_tensor(tensor: Any) -> Any:
    """Collective for a DTensor. Anything else is returned as it is."""
    return full_copy(tensor) if isinstance(tensor, DTensor) else tensor


def _memory_of(shard: DTensor) -> object:
    """Equal for tied weights. None where this rank's part cannot show a tie."""
    if isinstance(shard, ShardedView) or not (local := local_of(shard)).numel():
        return None
    view = (local.dtype, local.storage_offset(), local.stride(), shard.shape)
    return id(local.untyped_storage()), view, shard.placements


def full_tensors_for(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Collective: one on the host for each shard of a state dict. Tied weights stay one tensor."""
    ties: dict[object, Tensor] = {}
    # Each name is gathered, since ranks may see different ties.
    return {
        key: ties.setdefault(_memory_of(each) or key, full_copy(each).cpu())
        for key, each in state.items()
        if isinstance(each, DTensor)
    }


def sharded_like(value: Any, parameter: Any) -> Any:
    """This rank's shard, if `value` is a full tensor with the shape of a sharded parameter."""
    is_plain = type(value) in (Tensor, nn.Parameter)
    if isinstance(parameter, DTensor) and is_plain and value.shape == parameter.shape:
        return shaped_like(_dtensor.own_rows(value.detach(), parameter).clone(), parameter)
    return value


def shards_of(model: nn.Module) -> dict[str, DTensor]:
    """Each sharded parameter once, by its first name. Collective after `unshard`."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return {name: each for name, each in model.named_parameters() if isinstance(each, DTensor)}


@contextlib.contextmanager
def showing(model: nn.Module, stand_ins: Mapping[int, nn.Parameter]) -> Iterator[None]:
    """Puts each stand-in where the parameter with that id is. Meanwhile a forward is local."""
    slots = [
        (module, key, each)
        for module in model.modules()
        for key, each in own_parameters(module).items()
        if id(each) in stand_ins
    ]
    units = [each for each in map(state_of, model.modules()) if each and not each.is_bypassed]

    def bypass(is_on: bool) -> None:
        for unit in units:
            unit.is_bypassed = is_on

    def restore() -> None:
        for module, key, each in slots:
            own_parameters(module)[key] = each
        bypass(False)

    try:
        for module, key, each in slots:
            own_parameters(module)[key] = stand_ins[id(each)]
        bypass(True)
        yield
        restore()  # inside the `try`, since Ctrl-C may cut it short
    except BaseException:
        restore()
        raise


def stand_in(shard: Tensor, full: Tensor) -> nn.Parameter:
    """A parameter with the full values. A quantized one has its class and its scales too."""
    parameter = nn.Parameter(full, shard.requires_grad)
    if cls := _bitsandbytes.class_of(shard):
        parameter.__class__ = cls
        vars(parameter).update(users_attributes(shard))
    return parameter


def _gathered(name: str, shard: DTensor, on_host: bool = True) -> Tensor:
    if shard.is_meta:
        raise RuntimeError(
            f"[shardine.save] the weight {name!r} is on the meta device, and has no values. Fill "
            "the model with shardine.load_pretrained first."
        )
    full: Tensor = full_tensor(shard)
    known = ShardedParameter.find(shard)
    return full.detach().to("cpu" if on_host else known.policy.device if known else full.device)


@contextlib.contextmanager
def unsharded(
    model: nn.Module, names: Container[str] | None = None, *, on_host: bool = True
) -> Iterator[None]:
    """Collective on entry: on every rank the model shows full tensors.

    What is written to them reaches the shards. With `names`, the other parameters stay sharded.
    """
    shards = {
        name: each for name, each in shards_of(model).items() if names is None or name in names
    }
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in shards}
    with torch.inference_mode(False):
        stand_ins = {
            id(each): stand_in(each, _gathered(name, each, on_host))
            for name, each in shards.items()
        }
    with showing(model, stand_ins):
        yield
        shown = {name: own_parameters(owners[name]).get(name.rpartition(".")[2]) for name in shards}
    _write_back({name: (shards[name], each) for name, each in shown.items() if each is not None})
    for name, each in shown.items():
        if each is not None and each is not stand_ins[id(shards[name])]:
            _bitsandbytes.take_scales(owners[name], shards[name], each)


def _write_back(pairs: Mapping[str, tuple[DTensor, Tensor]]) -> None:
    copies = Copies()
    for name, (shard, full) in pairs.items():
        if (full.shape, full.dtype) != (shard.shape, shard.dtype):
            raise RuntimeError(
                f"[shardine.checkpoint] a hook made the sharded weight {name!r} a {full.dtype} of "
                f"shape {list(full.shape)}. Cast or resize a copy, and leave the model as it was."
            )
        rows = _dtensor.own_rows(full.detach(), shard).cpu()
        if not torch.equal(rows, local_of(shard).cpu()):
            copies.pairs.append((shard, rows))
    copies.run()
    for shard, full in pairs.values():
        shard.requires_grad_(full.requires_grad)


def keep_own_rows(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A pre-hook of `load_state_dict`, which cannot fill a shard from a full tensor by itself."""
    for key, own in (own_parameters(module) | own_buffers(module)).items():
        if prefix + key in state:
            state[prefix + key] = sharded_like(state[prefix + key], own)


@contextlib.contextmanager
def loading_full_tensors(model: nn.Module) -> Iterator[None]:
    """Meanwhile `load_state_dict` takes full tensors, and each rank copies only its own rows."""
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(keep_own_rows))
        yield


def is_first(group: _C.Group, call: str) -> bool:
    """Collective: the start of a call that all ranks must make. True on the group's first rank."""
    try:
        group.agree("save", f"the call of {call}", None)
    except RuntimeError as error:
        raise (_C.PeerError if isinstance(error, _C.PeerError) else RuntimeError)(
            f"[shardine.save] {call} all-gathers the model, so call it on every rank. {error}"
        ) from error
    return group.rank == 0


def write_unsharded(
    group: _C.Group,
    model: nn.Module,
    folder: str | os.PathLike[str],
    write: Callable[[], object] | None,
    names: Container[str] | None = None,
) -> None:
    """Collective: a rank that passes `write` calls it while its model shows full tensors.

    The others keep none, and wait for the writers. If one fails, all raise. With `names`, the
    other parameters are meanwhile on the meta device.
    """
    destination = path_of(folder, "save")
    scratch = destination if isinstance(destination, Path) else Path(tempfile.gettempdir())
    shards = shards_of(model)
    wanted = {name: each for name, each in shards.items() if names is None or name in names}
    fits = write is None or spilling.fits_in_memory(wanted.values())
    stand_ins = {}
    with failing_together(group, f"could not write {folder}"):
        for name, shard in shards.items():
            full = torch.empty(shard.shape, dtype=shard.dtype, device="meta")
            if name in wanted:
                full = _gathered(name, shard)
            if write is not None:
                full = full if fits or full.is_meta else spilling.in_file(full, scratch)
                stand_ins[id(shard)] = stand_in(shard, full)
        if write is not None:
            with contextlib.ExitStack() as stack:
                stack.enter_context(showing(model, stand_ins))
                if not fits and any(map(is_pretrained, model.modules())):
                    stack.enter_context(
                        conversions.storing(lambda each: spilling.in_file(each, scratch))
                    )
                write()
