"""`from_pretrained`: transformers loads a model as it always does, and each rank keeps its rows.

transformers reads, converts and quantizes one weight at a time. As it hands each to its module,
this rank copies its rows, and the module gets a tensor on the meta device. Once the model is
sharded, the rows take that tensor's place.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy

from shardine import _C, _accelerate_config, _groups
from shardine._checkpoint import hugging_face, published
from shardine._checkpoint.meta import replace_rows
from shardine._checkpoint.paths import PathLike
from shardine._checkpoint.ranks import failing_together
from shardine._compat.dtensor import DTensorSpec
from shardine._compat.modules import own_parameters
from shardine._former import current
from shardine._integration import Sharding
from shardine._options import NO_MIXED_PRECISION, NO_OFFLOAD, Options, checked_mesh
from shardine._parameters import ShardedParameter
from shardine._tensor import layout
from shardine._tensor.subclasses import is_wrapper
from shardine._unit import state_of


class _Rows:
    """This rank's rows of the weights that transformers has loaded, and what it has reported."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._kept: list[tuple[Tensor, Tensor]] = []
        self._unsharded: dict[int, Tensor] = {}
        self.has_loaded_any = False
        self.reports: list[Any] = []

    def note_loaded(self, model: Any, name: str) -> None:
        """transformers compares tied weights, and takes the model's device from its first one."""
        path, _, key = name.rpartition(".")
        slots, ties = own_parameters(model.get_submodule(path)), model.all_tied_weights_keys
        self.has_loaded_any = True
        if (full := slots.get(key)) is None or full.is_meta or is_wrapper(full):
            return
        if name in ties or name in ties.values() or full is next(model.parameters()):
            self._unsharded[id(full)] = full
        else:
            slots[key] = self._keep_rows(full)

    def keep_the_rest(self, model: nn.Module) -> None:
        stand_ins = {
            id(each): self._keep_rows(each)
            for each in model.parameters()
            if id(each) in self._unsharded
        }
        for slots in map(own_parameters, model.modules()):
            slots.update({key: stand_ins.get(id(each), each) for key, each in slots.items()})
        self._unsharded.clear()

    def _keep_rows(self, full: Tensor) -> nn.Parameter:
        options = self._options
        own = layout.own_rows(
            full.detach(), DTensorSpec(options.mesh, options.placements_for(full))
        )
        rows = torch.empty(own.shape, dtype=own.dtype, device=options.policy.home)
        _C.prefer_huge_pages(rows)
        empty = torch.empty(full.shape, dtype=full.dtype, device="meta")
        stand_in = nn.Parameter(empty, full.requires_grad)
        stand_in.__class__ = type(full)  # type: ignore[assignment]
        # bitsandbytes keeps a second reference to an 8-bit weight.
        vars(stand_in).update(vars(full) | ({"CB": None} if "CB" in vars(full) else {}))
        self._kept.append((stand_in, rows.copy_(own)))
        return stand_in

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        import safetensors
        from transformers import core_model_loading, modeling_utils

        assign, report = (
            core_model_loading.set_param_for_module,
            modeling_utils.log_state_dict_report,
        )

        def assign_rows(model: Any, name: str, *args: Any, **kwargs: Any) -> None:
            assign(model, name, *args, **kwargs)
            self.note_loaded(model, name)

        def note_report(*args: Any, **kwargs: Any) -> None:
            self.reports.append(kwargs["loading_info"])
            report(*args, **kwargs)

        def open_file(path: str, *args: Any, **kwargs: Any) -> Any:
            _C.keys_of_weights(_C.Group(), os.fsencode(path))  # its errors name the file
            return safetensors.safe_open(path, *args, **kwargs)

        is_first = self._options.group.rank == 0
        with (
            _accelerate_config.hidden(),
            patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # its threads would read ahead
            patch.object(core_model_loading, "set_param_for_module", assign_rows),
            patch.object(modeling_utils, "safe_open", open_file),
            patch.object(modeling_utils, "log_state_dict_report", note_report),
            patch.object(modeling_utils, "caching_allocator_warmup"),  # reserves the whole model
            patch.object(
                core_model_loading,
                "tqdm",
                core_model_loading.tqdm if is_first else lambda items, **_: items,
            ),
        ):
            yield

    def fill(self) -> None:
        while self._kept:
            stand_in, rows = self._kept.pop()
            if (shard := current(stand_in)) is not stand_in:
                replace_rows(shard, rows)
            if known := ShardedParameter.find(shard):  # packed bytes may look like the mark, NaN
                known.core.options.may_be_unfilled = False


def _load(load: Callable[[], Any], name: object, rows: _Rows) -> Any:
    try:
        with rows.taking():
            model = load()
    except Exception as error:
        if wrong := sorted(each for report in rows.reports for each in report.mismatched_keys):
            key, there, here = wrong[0]
            raise RuntimeError(
                f"[shardine.load] {name}: {key!r} has the shape {list(there)} there, and "
                f"{list(here)} in the model. To start it anew, pass ignore_mismatched_sizes=True."
            ) from error
        raise
    if not hugging_face.is_pretrained(model):
        raise TypeError(
            f"[shardine.load] from_pretrained needs a class of transformers, and got a "
            f"{type(model).__name__}. Build it on the meta device, shard it, and call "
            "load_pretrained."
        )
    if not rows.has_loaded_any:
        raise RuntimeError(
            f"[shardine.load] {name} holds no weight of a {type(model).__name__}. Check the class."
        )
    rows.keep_the_rest(model)
    return model


def _warn_of_new_weights(name: object, rows: _Rows) -> None:
    new = sorted(key for report in rows.reports for key in report.missing_and_mismatched())
    if new:
        more = f" and {len(new) - 5} more" if len(new) > 5 else ""
        warnings.warn(
            f"[shardine.load] {name} has no values for {', '.join(new[:5])}{more}. They start as "
            "transformers initializes them, and need training.",
            stacklevel=4,
        )


def _default_device() -> torch.device:
    """That of the program's process group, or else the machine's accelerator."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not dist.is_initialized():
        _groups.world(accelerator.type if accelerator else "cpu")
    return torch.device(checked_mesh(None, None).device_type)


def load_into_shards(
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    sharding: Sharding,
    mesh: DeviceMesh | None = None,
    device: torch.device | None = None,
) -> Any:
    """Collective: `method` calls the `from_pretrained` of a class of transformers."""
    name, *rest = args
    hugging_face.require_recent("transformers")
    if mesh is None:
        mesh = sharding.mesh_for(nn.Module(), device or _default_device())
    mesh = checked_mesh(mesh, None)
    group = _groups.group_of(mesh)
    with (
        published.local_model(group, name, kwargs) as (source, rename),
        failing_together(group, f"could not load {name}", "load"),
    ):
        rows = _Rows(
            Options(
                mesh,
                sharding.strategy,
                sharding.reshard_after_forward,
                sharding.mp_policy,
                sharding.offload_policy,
            )
        )
        model = _load(functools.partial(method, source, *rest, **kwargs), name, rows)
        rename(model)
    # A quantizer's, which Accelerate takes for a split model.
    vars(model).pop("hf_device_map", None)
    sharding.apply([model], torch.device(mesh.device_type), mesh)
    rows.fill()
    if state := state_of(model):
        state.settle()
    if group.rank == 0:
        _warn_of_new_weights(name, rows)
    return model


def from_pretrained(
    cls: Any,
    name: PathLike,
    *args: Any,
    strategy: str = "full",
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    mp_policy: MixedPrecisionPolicy = NO_MIXED_PRECISION,
    offload_policy: OffloadPolicy = NO_OFFLOAD,
    **kwargs: Any,
) -> Any:
    """Collective: `cls.from_pretrained(name, ...)` of transformers, sharded as by `shard`.

    No rank holds the whole model. `name` is a hub name, a folder or a URL. Other arguments, such
    as `dtype`, `quantization_config` and `num_labels`, are those of transformers.
    """
    for key in ("device_map", "distributed_config", "tp_plan", "output_loading_info"):
        if kwargs.get(key) is not None:
            raise ValueError(
                f"[shardine.load] leave {key} out: Shardine places the weights, and reports those "
                "that were not loaded."
            )
    sharding = _accelerate_config.applied_to(
        Sharding(strategy, None, reshard_after_forward, mp_policy, offload_policy)
    )
    return load_into_shards(cls.from_pretrained, (name, *args), kwargs, sharding, mesh)
