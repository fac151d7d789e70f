"""Dynamic loss scaling with torch's API."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardine import _C
from shardine._reductions import await_reductions
from shardine.optim._base import Optimizer, distinct_parameters

_KEYS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")

_VALID = (1.0, 2.0, 0.5, 2000, 0)


def _as_state(values: dict[str, Any]) -> tuple[float, float, float, int, int]:
    scale, growth, backoff, interval, tracker = (values[key] for key in _KEYS)
    return float(scale), float(growth), float(backoff), int(interval), int(tracker)


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, for any device and for shards, where all ranks agree on an overflow.

    The scale lives on the host, so `device` has no effect.
    """

    def __init__(
        self,
        device: str | None = None,  # noqa: ARG002
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._enabled = enabled
        settings = (init_scale, growth_factor, backoff_factor, growth_interval, 0)
        self._core = _C.LossScale(settings if enabled else _VALID)

    def scale(self, outputs: Any) -> Any:
        """Multiplies a tensor, or each of a nest of them, by the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return self._core.scale(outputs)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError("outputs must be a Tensor or an iterable of Tensors")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Unscales the gradients in place, for code that reads them before the step."""
        if self._enabled:
            await_reductions()
            self._core.unscale(optimizer, distinct_parameters(optimizer.param_groups))

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Calls `optimizer.step`, unless a gradient overflowed on any rank."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if kwargs.get("closure") is not None or any(map(callable, args)):
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        folding = (
            optimizer if isinstance(optimizer, Optimizer) and optimizer._can_unscale() else None
        )
        parameters = distinct_parameters(optimizer.param_groups)
        await_reductions()
        unscaling = self._core.prepare_step(optimizer, parameters, folding is not None)
        try:
            if unscaling is None:
                if isinstance(optimizer, Optimizer):
                    optimizer._grad_norm = None
                return None
            if folding is not None:
                folding._unscaling = unscaling
            result = optimizer.step(*args, **kwargs)
            # Here too, because Ctrl-C may cut the `finally` short.
            vars(optimizer).pop("_unscaling", None)
            return result
        finally:
            vars(optimizer).pop("_unscaling", None)
            self._core.finish_step(optimizer, parameters)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjusts the scale, or sets it. Call it once all optimizers have stepped."""
        if self._enabled:
            self._core.update(None if new_scale is None else float(new_scale))

    def get_scale(self) -> float:
        return self._core.state[0] if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._core.state[1]

    def set_growth_factor(self, new_factor: float) -> None:
        self._set({**self._values(), "growth_factor": new_factor})

    def get_backoff_factor(self) -> float:
        return self._core.state[2]

    def set_backoff_factor(self, new_factor: float) -> None:
        self._set({**self._values(), "backoff_factor": new_factor})

    def get_growth_interval(self) -> int:
        return self._core.state[3]

    def set_growth_interval(self, new_interval: int) -> None:
        self._set({**self._values(), "growth_interval": new_interval})

    # Training libraries read these of torch's scaler.
    @property
    def _scale(self) -> Tensor:  # type: ignore[override]
        return torch.tensor(self.get_scale())

    def _get_scale_async(self) -> Tensor:
        return self._scale

    def _found_inf_per_device(self, optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
        return {torch.device("cpu"): torch.tensor(float(self._core.has_overflow(optimizer)))}

    def _get_growth_tracker(self) -> int:
        return self._core.state[4]

    def state_dict(self) -> dict[str, Any]:
        return self._values() if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._enabled:
            return
        if missing := [key for key in _KEYS if key not in state_dict]:
            raise RuntimeError(
                f"[shardine.scaler] the state dict lacks {missing}, possibly because it was saved "
                "from a disabled instance of GradScaler. Nothing was loaded."
            )
        self._core.load(_as_state(state_dict))

    def __getstate__(self) -> dict[str, Any]:
        if not self._core.is_between_iterations:
            raise RuntimeError(
                "[shardine.scaler] a GradScaler can be copied only between iterations. Call "
                "update() first."
            )
        return {**self.__dict__, "_core": self._core.state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _core=_C.LossScale(_VALID))
        self._core.state = state["_core"]

    def _values(self) -> dict[str, Any]:
        return dict(zip(_KEYS, self._core.state, strict=True))

    def _set(self, values: dict[str, Any]) -> None:
        self._core.state = _as_state(values)
