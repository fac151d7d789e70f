"""What Shardine assumes of torch's private interfaces, one test for each.

If a test here fails with a new torch, change `shardine/_compat/`, with a branch on the version.
"""

import ast
import copy
import datetime
import re
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.optim.optimizer import (
    _default_to_fused_or_foreach,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._foreach_utils import _has_foreach_support

import shardine
from shardine._compat import (
    autograd,
    dispatch,
    distributed,
    dtensor,
    dynamo,
    modules,
    optim,
    tensors,
)

TIMEOUT = datetime.timedelta(seconds=77)


class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_):
        return "intercepted"


class Recorder(dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.append(func)
        return func(*args, **kwargs or {})


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=TIMEOUT)
    yield init_device_mesh("cpu", (1, 1), mesh_dim_names=("replicas", "shards"))
    dist.destroy_process_group()


def test_torch_function_can_be_turned_off_and_on_again():
    loud = torch.ones(1).as_subclass(Loud)
    for disable in (dispatch.DisableTorchFunction, dispatch.DisableTorchFunctionSubclass):
        with disable():
            assert loud.dim() == 1
            with dispatch.EnableTorchFunction():
                assert loud.dim() == "intercepted"


def test_only_disable_torch_function_turns_modes_off():
    with torch.device("meta"):
        with dispatch.DisableTorchFunctionSubclass():
            assert torch.ones(1).is_meta
        with dispatch.DisableTorchFunction():
            assert torch.ones(1).is_cpu


def test_dispatch_modes_can_be_listed_and_suspended():
    with Recorder() as recorder:
        assert dispatch.active_dispatch_modes() == [recorder]
        with dispatch.disable_dispatch_modes():
            torch.ones(1)
    assert recorder.operators == []


def test_a_cast_dispatches_to_to_copy():
    tensor = torch.ones(1)
    with Recorder() as recorder:
        tensor.to(torch.float16)
    assert recorder.operators == [dispatch.to_copy]


def test_pytree_goes_through_tuples_lists_and_dicts():
    nest = dispatch.tree_map_only(int, str, (1, [2.0, {"key": 3}]))
    assert nest == ("1", [2.0, {"key": "3"}])
    assert dispatch.tree_leaves(nest) == ["1", 2.0, "3"]


def test_a_schema_marks_the_written_arguments():
    assert dispatch.written_arguments(torch.ops.aten.add_.Tensor, "ab", {}) == ["a"]
    assert dispatch.written_arguments(torch.ops.aten.add.out, "ab", {"out": "c"}) == ["c"]
    assert dispatch.written_arguments(torch.ops.aten.t.default, "a", {}) == []


def test_module_to_asks_whether_it_can_assign_data():
    asked = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            asked.append(func)
            return func(*args, **kwargs or {})

    model = nn.Linear(1, 1)
    with Watch():
        model.double()
    assert dispatch.can_assign_data in asked


def test_assigning_a_subclass_to_data_reaches_the_check(mesh):
    from shardine._tensor.classes import as_ours  # that package registers the check

    sharded = as_ours(DTensor.from_local(torch.ones(2), mesh["shards"], [Shard(0)]))
    with pytest.raises(TypeError, match="cannot become the .data"):
        torch.ones(2).data = sharded


def test_the_parameter_flag_makes_a_subclass_a_parameter():
    tensor = torch.ones(1).as_subclass(type("Subclass", (torch.Tensor,), {}))
    assert not isinstance(tensor, nn.Parameter)
    vars(tensor)[tensors.PARAMETER_FLAG] = True
    assert isinstance(tensor, nn.Parameter)


def test_views_share_a_version_counter_that_counts_writes():
    base = torch.ones(2)
    base[0].zero_()
    tensors.increment_versions([base[1]])
    assert tensors.version_of(base) == 2
    with torch.inference_mode():
        assert tensors.version_of(torch.ones(1).zero_()) == 0


def test_is_alias_compares_storages():
    base = torch.ones(2)
    assert tensors.is_alias(base[0], base[1])
    assert not tensors.is_alias(base, base.clone())


def test_a_custom_function_turns_forward_gradients_off_and_no_grad_does_not():
    class Ask(torch.autograd.Function):
        @staticmethod
        def forward(_):
            return torch.tensor(tensors.is_forward_grad_enabled())

    assert not Ask.apply()
    with torch.no_grad():
        assert tensors.is_forward_grad_enabled()


def test_a_negative_view_is_an_alias():
    base = torch.ones(1)
    view = tensors.negative_view(base)
    base.fill_(3)
    assert view.is_neg()
    assert view.item() == -3


def test_foreach_norm_takes_an_order_and_a_dtype():
    (norm,) = tensors.foreach_norm([torch.tensor([3.0, -4.0])], 1, dtype=torch.float64)
    assert (norm.item(), norm.dtype) == (7, torch.float64)


def test_a_storage_counts_its_tensors_and_its_python_object():
    tensor = torch.ones(2)
    storage = tensor.untyped_storage()
    assert tensors.storage_use_count(storage) == 2
    view = tensor[0]
    assert tensors.storage_use_count(view.untyped_storage()) == 3


def _hooked_leaf(calls):
    leaf = torch.ones(1, requires_grad=True)
    handle = leaf.register_hook(lambda _: calls.append("backward"))
    leaf.register_post_accumulate_grad_hook(lambda _: calls.append("post"))
    return leaf, handle


def test_a_tensor_with_a_weak_reference_swaps_its_contents_and_can_keep_its_hooks():
    calls = []
    leaf, _ = _hooked_leaf(calls)
    reference = weakref.ref(leaf)
    tensors.swap_contents(leaf, torch.zeros(3, requires_grad=True))
    tensors.keep_hooks(leaf)
    leaf.sum().backward()
    assert reference().tolist() == [0, 0, 0]
    assert calls == ["backward", "post"]


def test_hooks_move_to_other_tensors_and_their_handles_still_remove_them():
    calls = []
    source, handle = _hooked_leaf(calls)
    first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
    tensors.move_hooks(source, backward_to=first, post_accumulate_to=second)
    for each in (source, second, first):
        each.backward()
    handle.remove()
    first.backward()
    assert calls == ["post", "backward"]


@pytest.mark.parametrize("map_location", ["meta", torch.device("meta"), {"cpu": "meta"}])
def test_a_map_location_names_a_device(map_location):
    assert tensors.device_for(map_location) == torch.device("meta")


def test_a_dtensor_is_a_local_tensor_and_a_spec(mesh):
    local, shards = torch.ones(2, 3), mesh["shards"]
    meta = dtensor.TensorMeta(local.shape, local.stride(), local.dtype)
    spec = dtensor.DTensorSpec(shards, (Shard(0),), meta)
    tensor = DTensor.__new__(DTensor, local, spec, requires_grad=False)  # and no __init__
    assert dtensor.local_tensor(tensor) is dtensor.local_of(tensor) is local
    assert dtensor.spec_of(tensor) is spec
    assert (spec.mesh, spec.placements, spec.tensor_meta) == (shards, tensor.placements, meta)
    dtensor.set_members(tensor, torch.zeros(2, 3), spec)
    assert not tensor.full_tensor().any()


def test_a_module_keeps_its_members_in_dictionaries_that_can_be_written():
    model = nn.Linear(1, 1, bias=False)
    assert modules.own_parameters(model) == {"weight": model.weight, "bias": None}
    modules.own_parameters(model)["bias"] = nn.Parameter(torch.ones(1))
    modules.own_buffers(model).update(saved=torch.ones(1), unsaved=torch.ones(1))
    modules.non_persistent_keys(model).add("unsaved")
    modules.own_children(model)["child"] = nn.PReLU()
    assert list(model.state_dict()) == ["weight", "bias", "saved", "child.weight"]


def test_a_shallow_copy_of_a_module_shares_no_dictionary_of_members():
    model = nn.BatchNorm1d(1)
    keys = list(model.state_dict())
    copy = modules.shallow_copy(model, type(model))
    assert copy.weight is model.weight
    copy.weight, copy.child = None, nn.PReLU()
    copy.register_buffer("running_mean", None, persistent=False)
    assert list(model.state_dict()) == keys


def test_a_module_lists_its_hooks():
    model = nn.Identity()
    model.register_forward_pre_hook(min)
    model.register_forward_hook(max)
    model.register_load_state_dict_pre_hook(any)
    model.register_load_state_dict_post_hook(all)
    assert list(modules.forward_pre_hooks(model).values()) == [min]
    assert list(modules.forward_hooks(model).values()) == [max]
    assert modules.load_pre_hooks(model) == [any]
    assert modules.load_post_hooks(model) == [all]


def test_one_module_loads_alone_and_reports_as_load_state_dict_does():
    model, state = nn.Linear(1, 1), {"weight": torch.tensor([[5.0]]), "other": torch.ones(1)}
    keys = modules.IncompatibleKeys([], [])
    modules.load_own_state(model, state, "", keys, [])
    assert model.weight.item() == 5
    assert keys == model.load_state_dict(state, strict=False) == (["bias"], ["other"])
    assert modules.OWN_LOADER in vars(nn.Module)
    assert modules.OWN_LOADER not in vars(nn.Linear)


def test_a_conversion_can_leave_the_children_alone():
    model = nn.PReLU()
    model.child = nn.PReLU()
    assert modules.convert_tensors(model, torch.Tensor.double, recurse=False) is model
    assert [each.dtype for each in model.parameters()] == [torch.float64, torch.float32]


def test_a_state_dict_has_the_versions_of_its_modules():
    state = nn.BatchNorm1d(1).state_dict()
    assert getattr(state, modules.STATE_DICT_METADATA) == {"": {"version": 2}}


def test_wrappers_show_in_keys_and_hooks():
    compiled = torch.compile(nn.PReLU(), backend="eager")
    assert list(compiled.state_dict()) == [f"{modules.COMPILED_CHILD}.weight"]
    (hook,) = modules.load_pre_hooks(checkpoint_wrapper(nn.PReLU()))
    assert hook.__module__.startswith(modules.CHECKPOINT_WRAPPERS)


def test_ddp_keeps_the_names_that_it_ignores_on_the_module():
    model = nn.PReLU()
    assert modules.ignored_by_ddp(model) == []
    ddp = nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(model, ["weight"])
    assert modules.ignored_by_ddp(model) == ["weight"]


def test_fsdp2_reduces_in_the_dtype_that_its_version_implies(mesh):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = fully_shard(nn.Linear(1, 1, bias=False), mesh=mesh, mp_policy=policy)
    model.set_requires_gradient_sync(False)
    model(torch.tensor([1.0])).backward()
    model.set_requires_gradient_sync(True)
    model(torch.tensor([2.0**-10])).backward()  # a sum in bfloat16 loses it
    is_lost = model.weight.grad.full_tensor().item() == 1
    assert is_lost == distributed.FSDP2_REDUCES_IN_PARAM_DTYPE


def test_a_call_of_a_module_can_be_overridden_and_copies_drop_that():
    module = nn.Identity()
    vars(module)[modules.CALL_OVERRIDE] = lambda x: modules.call_plainly(module)(x + 1)
    assert module(1) == 2
    assert copy.deepcopy(module)(1) == modules.shallow_copy(module, nn.Identity)(1) == 1


def test_replicate_knows_a_registered_module():
    from torch.distributed._composable.replicate import _is_fully_sharded

    modules.register_as_fully_shard(module := nn.Identity())
    assert _is_fully_sharded(module)


def test_functional_call_shows_on_the_stack():
    module = nn.Identity()
    module.register_forward_hook(lambda *_: modules.is_in_functional_call())
    assert (module(1), torch.func.functional_call(module, {}, 1)) == (False, True)


def test_every_backward_and_custom_function_can_be_seen_first(monkeypatch):
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda _, x: autograd.has_seen_custom_function() and x)

    function = torch.autograd.Function
    monkeypatch.setattr(function, "apply", vars(function)["apply"])
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
    roots = []
    autograd.before_backward(roots.extend)
    autograd.around_custom_functions((str,), lambda apply, _, args, __: apply(args[0] * 2))
    assert (Same.apply("a"), Same.apply(1)) == ("aa", 1)
    x = torch.ones((), requires_grad=True)
    (x * 2).backward()
    torch.autograd.grad(x * 3, x)
    assert roots == [2, 3]


@pytest.mark.usefixtures("mesh")
def test_a_process_group_has_backends_and_a_timeout():
    group = distributed.default_group()
    assert group is dist.group.WORLD
    assert distributed.backends_of(group)[torch.device("cpu")].name() == "gloo"
    assert distributed.timeout_of(group) == TIMEOUT


def test_a_new_backend_is_of_torchs_class_for_the_device(monkeypatch):
    def new_backend(device_type):
        return distributed.new_backend(store, 0, 1, torch.device(device_type), TIMEOUT)

    store = dist.HashStore()
    assert new_backend("cpu") is new_backend("meta") is None
    if not dist.is_nccl_available():
        assert new_backend("cuda") is None
        return
    # It cannot be made without a GPU, but its constructor's signature and its options can be read.
    nccl = dist.ProcessGroupNCCL
    assert re.search(r"store: .*, rank: .*, size: .*, options: ", nccl.__init__.__doc__)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", mock.Mock(Options=nccl.Options))
    assert new_backend("cuda") is dist.ProcessGroupNCCL.return_value
    *membership, options = dist.ProcessGroupNCCL.call_args.args
    assert membership == [store, 0, 1]
    assert options._timeout == TIMEOUT


def test_an_optimizer_lists_its_own_and_the_global_step_hooks():
    optimizer = torch.optim.SGD(nn.PReLU().parameters())
    optimizer.register_step_pre_hook(min)
    optimizer.register_step_post_hook(max)
    with register_optimizer_step_pre_hook(any), register_optimizer_step_post_hook(all):
        assert {min, max, any, all} <= set(optim.step_hooks(optimizer))


def test_an_optimizer_lists_its_load_hooks():
    optimizer, calls = torch.optim.SGD(nn.PReLU().parameters()), []
    for _ in range(2):
        optim.add_load_post_hook_once(optimizer, calls.append)
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [optimizer]


def test_torch_batches_only_the_listed_subclasses(monkeypatch):
    devices = "_get_foreach_kernels_supported_devices"
    monkeypatch.setitem(_default_to_fused_or_foreach.__globals__, devices, lambda: ["cpu"])
    cls = type("Subclass", (torch.Tensor,), {})
    each = [torch.ones(1).as_subclass(cls)]

    def is_batched():
        _, in_step = _default_to_fused_or_foreach(each, differentiable=False)
        return in_step, _has_foreach_support(each, torch.device("cpu"))

    assert is_batched() == (False, False)
    optim.allow_foreach(cls)
    assert is_batched() == (True, True)


def test_a_strided_shard_tells_its_split_factor():
    for factor in (1, 3):
        assert dtensor.split_of(dtensor.shard_placement(1, factor)) == (1, factor)
    assert dtensor.shard_placement(1, 1) == Shard(1) != dtensor.shard_placement(1, 3)


def test_slices_of_a_mesh_are_joined_and_flattened(mesh):
    cube = init_device_mesh(mesh.device_type, (1, 1, 1), mesh_dim_names=("a", "b", "c"))
    joined = distributed.concatenated([cube["c"], distributed.flattened(cube, ("a", "b"))])
    assert joined.mesh_dim_names == ("c", "a_b")


def test_a_write_can_keep_the_version():
    tensor = torch.zeros(1)
    with tensors.keeping_versions((tensor,)):
        tensor.add_(1)
    assert (tensor.item(), tensors.version_of(tensor)) == (1, 0)


def test_a_scaler_keeps_its_device():
    assert optim.device_of_scaler(torch.amp.GradScaler("cpu")) == "cpu"


@pytest.mark.parametrize(
    ("exclude", "expected"),
    [
        (dynamo.skip_frame, (False, True)),
        (dynamo.skip_frame_and_callees, (False, False)),
        (dynamo.never_compiled, (False, False)),
    ],
)
def test_dynamo_skips_a_function_with_or_without_its_callees(exclude, expected):
    def inner(x):
        return x + 1, torch.compiler.is_dynamo_compiling()

    def outer(x):
        return torch.compiler.is_dynamo_compiling(), inner(x + 1)[1]

    torch.compiler.reset()
    outer.__code__ = outer.__code__.replace()  # dynamo marks the code, which the cases share
    excluded = exclude(outer) or outer

    def root(x):
        return excluded(x)

    dynamo.skip_frame(root)
    assert torch.compile(root, backend="eager")(torch.ones(1)) == expected


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def _private_uses(source, members):
    """Private paths below `torch`, and attributes that have the name of one of `members`."""
    nodes = list(ast.walk(ast.parse(source)))
    overridden = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        paths, attribute = [], None
        match node:
            case ast.Import():
                paths = [each.name for each in node.names]
            case ast.ImportFrom():
                paths = [f"{node.module}.{each.name}" for each in node.names]
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute():
                paths, attribute = [ast.unparse(node).partition("(")[0]], node.attr
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(name), *_]):
                attribute = name
        if (attribute in members and attribute not in overridden) or any(
            first in {"torch", "nn", "dist"} and any(map(_is_private, rest))
            for first, *rest in (path.split(".") for path in paths)
        ):
            yield node.lineno


def test_only_compat_uses_private_interfaces_of_torch(mesh):
    model = nn.PReLU()
    optimizer = torch.optim.SGD(model.parameters())
    objects = [DTensor, model, optimizer, mesh, mesh.get_group(0), torch.UntypedStorage()]
    members = {name for each in objects for name in dir(each) if _is_private(name)}
    members.remove("_indices")  # Shardine has its own
    for example in ("import torch._C", "from torch import _C", "nn.init._no_grad_fill_", "a._spec"):
        assert list(_private_uses(example, members)) == [1]

    package = Path(shardine.__file__).parent
    uses = [
        f"{path.relative_to(package)}:{line}"
        for path in sorted(package.rglob("*.py"))
        if path.parent.name != "_compat"
        for line in _private_uses(path.read_text("utf-8"), members)
    ]
    assert not uses, "Move these uses of torch's private interfaces to shardine/_compat/."
