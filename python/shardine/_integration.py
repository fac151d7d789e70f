"""What Lightning and Hugging Face both need: they make or load things before a model is sharded."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from shardine import _C, _former, _groups
from shardine._checkpoint.unsharded import full_tensor, shards_of, showing, stand_in
from shardine._compat.modules import unwrapped
from shardine._compat.optim import device_of_scaler
from shardine._fsdp_module import FSDPModule
from shardine._grad_scaler import GradScaler
from shardine._parameters import ShardedParameter
from shardine._shard import shard
from shardine._unit import state_of
from shardine.optim._in_backward import any_steps_in_backward

_SYNCS = "_shardine_syncs_gradients"


@dataclasses.dataclass(frozen=True)
class Sharding:
    """The options of `shard`, before there is a process group. `shards` makes the mesh hybrid."""

    strategy: str
    shards: int | None
    reshard_after_forward: bool | int | None
    mp_policy: MixedPrecisionPolicy
    offload_policy: OffloadPolicy
    broadcast_buffers: bool = True
    #: The names of the classes that become units, beside those that `shard` picks.
    unit_classes: tuple[str, ...] = ()
    #: Whether it turns on the model's activation checkpointing.
    recomputes: bool = False
    #: The members that a config has set, which a model that is sharded already must have too.
    configured: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        _C.check_strategy(self.strategy)

    @property
    def is_offloaded(self) -> bool:
        return isinstance(self.offload_policy, CPUOffloadPolicy)

    def apply(
        self, modules: list[nn.Module], device: torch.device, mesh: DeviceMesh | None = None
    ) -> None:
        """Collective: shards those that are not yet, in that order."""
        root = modules[-1]
        self._check(root)
        if self.recomputes:
            cast("Any", root).gradient_checkpointing_enable({"use_reentrant": False})
        named = [each for each in root.modules() if type(each).__name__ in self.unit_classes]
        for module in dict.fromkeys([*reversed(named), *modules]):
            if state_of(module) is not None:
                continue
            mesh = mesh or self.mesh_for(root, device)
            shard(
                module,
                self.strategy,
                mesh=mesh,
                reshard_after_forward=self.reshard_after_forward,
                mp_policy=self.mp_policy,
                offload_policy=self.offload_policy,
                broadcast_buffers=self.broadcast_buffers,
            )

    def _check(self, root: nn.Module) -> None:
        name = type(root).__name__
        classes = {type(each).__name__ for each in root.modules()}
        if self.unit_classes and classes.isdisjoint(self.unit_classes):
            raise ValueError(
                f"[shardine.accelerate] this {name} has none of the classes {self.unit_classes} "
                "in fsdp_transformer_layer_cls_to_wrap. Correct that setting, or remove it."
            )
        if self.recomputes and not hasattr(root, "gradient_checkpointing_enable"):
            raise ValueError(
                f"[shardine.accelerate] fsdp_activation_checkpointing needs a model of "
                f"transformers, got a {name}. Remove it, and use torch.utils.checkpoint."
            )
        own = next(filter(None, map(state_of, root.modules())), None)
        for key in self.configured if own else ():
            if own and getattr(own.options, key, getattr(self, key)) != getattr(self, key):
                raise ValueError(
                    f"[shardine.accelerate] FSDP's settings ask for {key}={getattr(self, key)!r}, "
                    f"and this {name} is sharded otherwise. Pass that where you shard it."
                )

    def mesh_for(self, root: nn.Module, device: torch.device) -> DeviceMesh:
        if own := next(filter(None, map(state_of, root.modules())), None):
            return own.options.mesh  # that of the units which the user has made
        _groups.world(device.type)
        size = dist.get_world_size()
        if self.shards is None:
            return _groups.world_mesh(device.type)
        if self.shards < 1 or size % self.shards:
            raise ValueError(f"[shardine.shard] shards={self.shards} must divide the {size} ranks.")
        with torch.device("cpu"):
            return init_device_mesh(device.type, (size // self.shards, self.shards))


def accumulating(model: object) -> contextlib.AbstractContextManager[None]:
    """For a backward that no step follows. Where gradients are not sharded, none travel."""
    inner = unwrapped(model)
    state = state_of(inner) if isinstance(inner, nn.Module) else None
    keeps_them = state is not None and (
        state.options.strategy in {"ddp", "zero1"} or any_steps_in_backward(inner.parameters())
    )
    return syncing_gradients(inner if keeps_them else None, False)


@contextlib.contextmanager
def syncing_gradients(model: object, is_on: bool) -> Iterator[None]:
    """It nests, and does nothing for what is not a sharded model."""
    if not isinstance(model := unwrapped(model), FSDPModule):
        yield
        return
    before = vars(model).get(_SYNCS, True)
    vars(model)[_SYNCS] = is_on
    model.set_requires_gradient_sync(is_on)
    try:
        yield
    finally:
        vars(model)[_SYNCS] = before
        model.set_requires_gradient_sync(before)


def follow_sharding(optimizer: torch.optim.Optimizer) -> None:
    """Points an optimizer at the shards of its parameters, and shards any state that it has."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            "[shardine.optim] LBFGS needs unsharded parameters. Use another optimizer, or DDP."
        )
    if any(
        (cls.__module__, cls.__name__) == ("transformers.optimization", "Adafactor")
        for cls in type(optimizer).__mro__
    ):
        raise ValueError(
            "[shardine.optim] the Adafactor of transformers cannot step shards. Use "
            "shardine.optim.Adafactor."
        )
    _former.follow_sharding(optimizer)
    _former.shard_state(optimizer)


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Collective on entry: meanwhile each rank has all weights, and its forwards are its own."""
    stand_ins = {}
    for each in shards_of(model).values():
        if known := ShardedParameter.find(each):
            full = full_tensor(each).to(known.policy.device)
            dtype = known.policy.param_dtype if full.is_floating_point() else None
            stand_ins[id(each)] = stand_in(each, full.to(dtype or full.dtype))
            stand_ins[id(each)].requires_grad_(False)
    with showing(model, stand_ins):
        yield


def scaler_for_shards(scaler: Any) -> Any:
    """torch's scaler sees one rank's overflow alone, so ranks would skip different steps."""
    if type(scaler) not in (torch.amp.GradScaler, torch.cuda.amp.GradScaler):
        return scaler
    return GradScaler(
        device_of_scaler(scaler),
        scaler.get_scale(),
        scaler.get_growth_factor() if scaler.is_enabled() else 2.0,
        scaler.get_backoff_factor() if scaler.is_enabled() else 0.5,
        scaler.get_growth_interval() if scaler.is_enabled() else 2000,
        scaler.is_enabled(),
    )
