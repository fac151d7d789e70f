"""Which rule serves which torch function. One that is not named here runs on full tensors."""

from typing import Any

import torch

from shardine._groups import suits_dtensor
from shardine._tensor import attributes, copies, elementwise, full, gradients, reductions, views
from shardine._tensor.arguments import Args, Function, Kwargs, Rule, tensors_in, unchanged
from shardine._tensor.classes import ShardedTensor, break_graph

_METADATA = """
    __dir__ __dlpack_device__ __len__ __setstate__ _amp_foreach_non_finite_check_and_unscale_
    _clear_non_serializable_cached_data _fix_weakref _has_compatible_shallow_copy_type
    _is_functional_tensor _is_view _is_zerotensor _typed_storage _use_count const_data_ptr data_ptr
    dense_dim detach_ dim dim_order element_size get_device has_names is_complex is_conj
    is_contiguous is_distributed is_floating_point is_inference is_neg is_pinned is_same_size
    is_set_to is_shared is_signed ndimension nelement numel record_stream
    register_post_accumulate_grad_hook requires_grad_ result_type retain_grad share_memory_ size
    sparse_dim storage storage_offset storage_type stride untyped_storage
"""
# Each also with a trailing underscore, and after `_foreach_`.
_ELEMENTWISE = """
    abs absolute acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max
    clamp_min clip copy copysign cos cosh div divide eq erf erfc erfinv exp exp2 expm1 fill floor
    floor_divide fmax fmin fmod frac ge gelu greater greater_equal gt hardtanh hypot isclose
    isfinite isinf isnan isneginf isposinf le lerp less less_equal lgamma log log10 log1p log2
    logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum mul multiply
    nan_to_num ne neg negative nextafter not_equal pow reciprocal relu remainder round rsqrt rsub
    sgn sigmoid sign signbit silu sin sinh softplus sqrt square sub subtract tan tanh true_divide
    trunc xlogy zero
"""
_OPERATORS = """
    __and__ __eq__ __floordiv__ __ge__ __gt__ __invert__ __le__ __lshift__ __lt__ __ne__ __or__
    __pow__ __rand__ __rdiv__ __rfloordiv__ __rmod__ __ror__ __rpow__ __rshift__ __rsub__
    __rtruediv__ __rxor__ __xor__
"""
_OPERATORS_IN_PLACE = """
    __iand__ __idiv__ __ifloordiv__ __ilshift__ __imod__ __ior__ __ipow__ __irshift__ __ixor__
"""
_WRITES_OF_OWN_ROWS = """
    __setitem__ bernoulli_ cauchy_ exponential_ fill_diagonal_ geometric_ index_add_ index_copy_
    index_fill_ index_put_ log_normal_ masked_scatter_ normal_ put_ random_ scatter_ scatter_add_
    tril_ triu_ uniform_
"""
_VIEWS = """
    __getitem__ adjoint alias as_strided broadcast_to chunk conj diagonal expand flatten moveaxis
    movedim narrow permute ravel reshape select split split_with_sizes squeeze swapaxes swapdims t
    tensor_split transpose unbind unflatten unfold unsqueeze view view_as_complex view_as_real
"""
_CONVERSIONS = """
    _to_copy bfloat16 bool byte cdouble cfloat char clone contiguous cpu cuda double float half int
    long pin_memory short to type type_as xpu
"""

_TABLE: list[tuple[str, Rule]] = [
    (_METADATA, unchanged),
    ("detach", attributes.detach),
    ("register_hook", attributes.register_hook),
    ("backward grad", attributes.differentiate),
    ("module_load", attributes.module_load),
    (_ELEMENTWISE + _OPERATORS, elementwise.compute),
    (
        " ".join(f"{name}_" for name in _ELEMENTWISE.split()) + _OPERATORS_IN_PLACE,
        elementwise.update,
    ),
    (" ".join(f"_foreach_{name}" for name in _ELEMENTWISE.split()), elementwise.compute_each),
    (" ".join(f"_foreach_{name}_" for name in _ELEMENTWISE.split()), elementwise.update_each),
    ("_fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_sgd_", elementwise.update_each),
    ("copy_", elementwise.copy),
    ("where", elementwise.where),
    (_WRITES_OF_OWN_ROWS, full.write_own_rows),
    ("sum", reductions.by(torch.sum)),
    ("mean", reductions.by(torch.sum, is_mean=True)),
    ("amax", reductions.by(torch.amax)),
    ("amin", reductions.by(torch.amin)),
    ("any", reductions.by(torch.any)),
    ("all", reductions.by(torch.all)),
    ("max", reductions.extremum(torch.amax)),
    ("min", reductions.extremum(torch.amin)),
    ("norm linalg_vector_norm", reductions.norm),
    ("_foreach_norm", reductions.norm_of_each),
    ("stack", reductions.stack),
    (_VIEWS, views.view),
    ("expand_as reshape_as view_as", views.view_as),
    ("squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_", views.reshape_in_place),
    ("as_strided_ resize_ resize_as_", views.refuse),
    (_CONVERSIONS, copies.convert),
    ("empty_like full_like ones_like zeros_like", copies.fill_like),
    ("rand_like randint_like randn_like", copies.draw_like),
    ("new new_empty new_empty_strided new_full new_ones new_tensor new_zeros", copies.new),
]
_BY_NAME = {name: rule for names, rule in _TABLE for name in names.split()}

# Any other attribute is metadata.
_ATTRIBUTES: dict[tuple[str, str], Rule] = {
    ("data", "__get__"): attributes.detach,
    ("data", "__set__"): attributes.set_data,
    **{(name, "__get__"): attributes.get_gradient for name in ("grad", "_grad")},
    **{(name, "__set__"): attributes.set_gradient for name in ("grad", "_grad")},
    **{(name, "__get__"): views.view for name in ("H", "T", "imag", "mH", "mT", "real")},
}


def _read_or_write(func: Function, args: Args, kwargs: Kwargs) -> Any:
    writes = kwargs.get("out") is not None or kwargs.get("inplace")
    return (full.write if writes else full.read)(func, args, kwargs)


def rule_for(func: Function) -> Rule:
    name, module = func.__name__, getattr(func, "__module__", None) or "torch"
    if name in {"__get__", "__set__", "__delete__"}:
        attribute = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        return _ATTRIBUTES.get((attribute, name), unchanged)
    if module == "torch.nn.init":
        return full.initialize
    if module.startswith("torch.distributed"):
        return full.communicate
    name = name.partition(".")[0]  # an operator of `torch.ops` has its overload there
    is_torchs = module.partition(".")[0] == "torch" and getattr(func, "namespace", "aten") == "aten"
    if is_torchs and name in _BY_NAME:
        return _BY_NAME[name]
    return full.write if name.endswith("_") and not name.endswith("__") else _read_or_write


# DTensor would lose a write through a view, and draw the same rows on every rank.
_NOT_TRACED = {
    *(views.view, views.view_as, views.reshape_in_place),
    *(full.write_own_rows, full.initialize, full.communicate, copies.draw_like),
}
# For these DTensor all-gathers nothing.
_LOCAL = {
    *(unchanged, attributes.detach, attributes.get_gradient, attributes.set_gradient),
    *(elementwise.compute_each, elementwise.update_each),
    *(elementwise.where, copies.convert, copies.fill_like),
}


def _trace_unless_mixed(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if gradients.plain_among(args, kwargs) or (
        gradients.is_tracked(args, kwargs) and gradients.scales_rows_by_rank(args, kwargs)
    ):
        break_graph(func)
    return unchanged(func, args, kwargs)


def _trace_if_dtensor_can(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if gradients.is_tracked(args, kwargs):  # DTensor's backward would not average the gradient
        break_graph(func)
    for tensor in tensors_in(args, kwargs):
        if isinstance(tensor, ShardedTensor) and not suits_dtensor(tensor.device_mesh):
            break_graph(func)
    return _trace_unless_mixed(func, args, kwargs)


def traced_rule_for(func: Function) -> Rule:
    """Under torch.compile the tensors are fake, and the graph will hold DTensor's operations."""
    rule = rule_for(func)
    if rule in _NOT_TRACED:
        return break_graph
    if rule in (elementwise.compute, elementwise.update, elementwise.copy):
        return _trace_unless_mixed
    return unchanged if rule in _LOCAL else _trace_if_dtensor_can
