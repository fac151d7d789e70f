"""What Lightning and Hugging Face both need: they make or load things before a model is sharded."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor

from shardine import _C, _dtensor, _groups
from shardine._checkpoint.entries import shaped_like, shard_of
from shardine._fsdp_module import FSDPModule
from shardine._grad_scaler import GradScaler
from shardine._parameters import ShardedParameter, successor_of
from shardine._shard import shard
from shardine._unit import state_of


@dataclasses.dataclass(frozen=True)
class Sharding:
    """The options of `shard`, before there is a process group. `shards` makes the mesh hybrid."""

    strategy: str
    shards: int | None
    reshard_after_forward: bool | int | None
    mp_policy: MixedPrecisionPolicy
    offload_policy: OffloadPolicy

    def __post_init__(self) -> None:
        _C.check_strategy(self.strategy)

    @property
    def is_offloaded(self) -> bool:
        return isinstance(self.offload_policy, CPUOffloadPolicy)

    def apply(self, modules: list[nn.Module], device: torch.device) -> None:
        """Collective: shards those that are not yet, in that order."""
        if waiting := [module for module in modules if state_of(module) is None]:
            mesh = self._mesh(waiting[-1], device)
        for module in waiting:
            shard(
                module,
                self.strategy,
                mesh=mesh,
                reshard_after_forward=self.reshard_after_forward,
                mp_policy=self.mp_policy,
                offload_policy=self.offload_policy,
            )

    def _mesh(self, root: nn.Module, device: torch.device) -> DeviceMesh:
        if own := next(filter(None, map(state_of, root.modules())), None):
            return own.options.mesh  # that of the units which the user has made
        _groups.world()
        size = dist.get_world_size()
        if self.shards is None:
            return _groups.world_mesh(device.type)
        if self.shards < 1 or size % self.shards:
            raise ValueError(f"[shardine.shard] shards={self.shards} must divide the {size} ranks.")
        with torch.device("cpu"):
            return init_device_mesh(device.type, (size // self.shards, self.shards))

    @contextlib.contextmanager
    def accumulating(self, model: object) -> Iterator[None]:
        """For a backward that no step follows. Where gradients are whole anyway, none travel."""
        if not (isinstance(model, FSDPModule) and self.strategy in {"ddp", "zero1"}):
            yield
            return
        model.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            model.set_requires_gradient_sync(True)


def cut_for(value: Any, parameter: Any) -> Any:
    """If it is the whole of something shaped as a sharded parameter, this rank's rows."""
    is_plain = type(value) in (Tensor, nn.Parameter)
    if isinstance(parameter, DTensor) and is_plain and value.shape == parameter.shape:
        return shaped_like(_dtensor.own_rows(value.detach(), parameter).clone(), parameter)
    return value


def follow_sharding(optimizer: torch.optim.Optimizer) -> None:
    """Points an optimizer at the shards of its parameters, and cuts any whole state that it has."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            "[shardine.optim] LBFGS needs whole parameters. Use another optimizer, or plain DDP."
        )
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = sharded.handle if (sharded := successor_of(old)) else old
            if old in optimizer.state:
                optimizer.state[new] = {
                    key: value
                    if key in {"step", "mu_product", "eta", "mu"}
                    else cut_for(value, new)
                    for key, value in optimizer.state.pop(old).items()
                }


def cut_state(state: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    present = model.state_dict()
    return {key: cut_for(each, present.get(key)) for key, each in state.items()}


def whole_of(tensor: Any) -> Any:
    """Collective for a DTensor."""
    return shard_of(tensor, "a parameter").whole() if isinstance(tensor, DTensor) else tensor


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Collective on entry: meanwhile each rank has all weights, and its forwards are its own."""
    states = list(filter(None, map(state_of, model.modules())))
    slots = [slot for state in states for slot in state.slots("_parameters")]
    wholes: dict[Tensor, nn.Parameter] = {}

    def bypass(is_on: bool) -> None:
        for state in states:
            state.is_bypassed = is_on
            for _, each, _ in state.walk():  # or Hugging Face's generate would keep ranks in step
                each.__dict__["_is_fsdp_managed_module"] = not is_on

    try:
        for _, module, key, handle in slots:
            if handle not in wholes and (known := ShardedParameter.find(handle)):
                whole = whole_of(handle).to(known.policy.device)
                dtype = known.policy.param_dtype if whole.is_floating_point() else None
                wholes[handle] = nn.Parameter(whole.to(dtype or whole.dtype), requires_grad=False)
            module._parameters[key] = wholes[handle]
        bypass(True)
        yield
    finally:
        bypass(False)
        for _, module, key, handle in slots:
            module._parameters[key] = handle  # type: ignore[assignment]


def scaler_for_shards(scaler: Any) -> Any:
    """torch's scaler sees one rank's overflow alone, so ranks would skip different steps."""
    if type(scaler) not in (torch.amp.GradScaler, torch.cuda.amp.GradScaler):
        return scaler
    return GradScaler(
        scaler._device,
        scaler.get_scale(),
        scaler.get_growth_factor() if scaler.is_enabled() else 2.0,
        scaler.get_backoff_factor() if scaler.is_enabled() else 0.5,
        scaler.get_growth_interval() if scaler.is_enabled() else 2000,
        scaler.is_enabled(),
    )
