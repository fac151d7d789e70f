"""Quantized weights shard, travel in their small form, and train as in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import shardine
from parallel import is_in_shared_memory, layouts_of, named_mesh
from quantized import FORMATS, WIDTH, adapted, batch, output_of, shard_blocks, train, trainable
from ranks import ON_CPU, on_ranks, run_alone
from reference import mlp, plain_loop, shard_marked, sharded, unsharded
from shardine._integration import gathered

pytest.importorskip("torchao")
pytest.importorskip("bitsandbytes")
ONCE = ("shared",)


def assert_trains_alike(model, form):
    expected = adapted(form)
    norms = train(model, [dist.get_rank()])
    # A last bit can change how an activation rounds to bf16 or to 8 bits.
    bound = 2e-3 if "float8" in form or "bnb" in form else 1e-5
    assert_close(norms, train(expected, range(dist.get_world_size())), rtol=bound, atol=0, msg=form)
    for own, full in zip(model, expected, strict=True):
        assert_close(own.up.weight.full_tensor(), full.up.weight, rtol=0, atol=bound / 10, msg=form)
    assert_close(output_of(model), output_of(expected), rtol=0, atol=10 * bound, msg=form)


@on_ranks(2, 4, transports=ON_CPU)
def test_each_format_trains_as_in_one_process_from_rank_0s_weights():
    for form in FORMATS:
        model = shard_blocks(adapted(form, seed=dist.get_rank()))
        assert_trains_alike(model, form)
        assert (model[0].base.weight.grad is None) == (form != "float8 training")


@on_ranks(4, transports=ONCE)
def test_replicas_another_strategy_and_copies():
    for form in ("nf4", "int8", "bnb 8"):
        assert_trains_alike(
            shard_blocks(adapted(form), mesh=named_mesh(replicate=2, shard=2)), form
        )
        assert_trains_alike(shardine.shard(adapted(form), "ddp"), form)
    for form in ("nf4", "int8 training", "bnb 4", "bnb 8"):
        (model := shard_blocks(adapted(form)))(batch(0, 0)).sum().backward()
        assert_trains_alike(copy.deepcopy(model), form)


@on_ranks(3, transports=ONCE)
def test_uneven_shards_work_where_the_format_allows_them():
    for form in [each for each in FORMATS if each != "nf4"]:
        assert_trains_alike(shard_blocks(adapted(form)), form)
    model = adapted("nf4")
    with pytest.raises(ValueError, match=r"'0.base.weight' is a NF4Tensor .* 3 shards .* fewer"):
        shardine.fully_shard(model)
    with pytest.raises(
        ValueError, match=r"'weight' is a NF4Tensor .* on dim 1.* Shard it on dim 0"
    ):
        shardine.fully_shard(model[0].base, shard_placement_fn=lambda _: Shard(1))
    assert_close(output_of(model), output_of(adapted("nf4")))
    with pytest.raises(ValueError, match=r"'weight' is a Int8Tensor .* blocks cross the shards"):
        shardine.fully_shard(adapted("int8")[0].base, shard_placement_fn=lambda _: Shard(-1))


@on_ranks(2, transports=ONCE)
def test_full_weights_load_into_shards_quantized_or_not_and_a_cast_is_followed():
    for form in ("nf4", "int8 training", "int8"):
        model, expected = shard_blocks(adapted(form, seed=1)), adapted(form)
        output_of(model)
        model.load_state_dict(expected.state_dict())
        assert_close(output_of(model), output_of(expected), rtol=0, atol=0)
    model, expected = shard_blocks(adapted("nf4", seed=1)), adapted("nf4")
    weight = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
    for each in (model, expected):
        each.load_state_dict(adapted("nf4").state_dict() | {"0.base.weight": weight})
    assert_close(output_of(model), output_of(expected), rtol=0, atol=0)
    x = batch(0, 0).bfloat16()
    assert_close(model.bfloat16()(x).float(), expected(x.float()), rtol=0, atol=0.1)


@on_ranks(2, transports=ONCE)
def test_our_sgd_trains_int8_weights():
    model = shard_blocks(adapted("int8 training").requires_grad_())
    before = output_of(model).square().mean()
    train(model, [dist.get_rank()], shardine.optim.SGD([e.base.weight for e in model], 5), range(9))
    assert output_of(model).square().mean() < 0.9 * before


@on_ranks(2, transports=ONCE)
def test_qlora_and_dora_on_a_llama_from_transformers():
    import peft
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    shardine.export(shardine.shard(transformers.LlamaForCausalLM(config)), "base")

    def build(use_dora):
        bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        model = transformers.AutoModelForCausalLM.from_pretrained("base", quantization_config=bits)
        torch.manual_seed(0)
        lora = peft.LoraConfig(target_modules="all-linear", use_dora=use_dora)
        return peft.get_peft_model(peft.prepare_model_for_kbit_training(model), lora).train()

    for use_dora in (False, True):
        model, expected = shardine.shard(build(use_dora)), build(use_dora)
        for each, ranks in ((model, [dist.get_rank()]), (expected, range(2))):
            optimizer = torch.optim.SGD(trainable(each), 1)
            for step in range(2):
                for tokens in (batch(step, rank)[:2, :8].mul(5).abs().long() for rank in ranks):
                    (each(input_ids=tokens, labels=tokens).loss / len(ranks)).backward()
                optimizer.step()
        assert_close([each.full_tensor() for each in trainable(model)], trainable(expected))


@on_ranks(2, transports=ONCE)
def test_placements_and_gradients_are_those_of_fsdp2():
    mesh = named_mesh(dp=2)
    for form in ("nf4", "float8 training"):
        models = [
            shard_blocks(adapted(form), each, mesh=mesh)
            for each in (shardine.fully_shard, fsdp.fully_shard)
        ]
        assert layouts_of(models[0]) == layouts_of(models[1])
        for model in models:
            model(batch(0, dist.get_rank())).square().mean().backward()
        assert_close(*([each.grad.to_local() for each in trainable(model)] for model in models))


@on_ranks(2, transports=("gloo",))
def test_weights_travel_in_their_small_form_and_frozen_ones_are_not_reduced():
    adapters, bias = 6 * WIDTH * 4, WIDTH * 4
    for form, bytes_per_weight in {"nf4": 0.63, "int8": 1.1, "bnb 4": 0.5, "bnb 8": 1}.items():
        model = shard_blocks(adapted(form))
        train(model, [dist.get_rank()], steps=range(2))
        before = shardine.summary()
        model(batch(0, 0).requires_grad_()).sum().backward()
        # Half of each of two blocks: all-gathered twice, and the adapters reduced once.
        expected = 2 * (bytes_per_weight * WIDTH**2 + bias) + 3 * adapters
        sent = (shardine.summary() - before).bytes_sent
        assert expected <= sent < expected + 1500, (form, sent, expected)  # with the agreements


@on_ranks(2, transports=ONCE)
def test_one_copy_is_stored_for_the_host_and_a_gathered_one_is_freed():
    seen = []
    model = shard_blocks(adapted("nf4"))
    model[0].base.register_forward_pre_hook(lambda module, _: seen.append(module.weight))
    train(model, [dist.get_rank()])
    assert is_in_shared_memory(model[0].base.weight.to_local().quantized_data)
    assert (type(seen[0]).__name__, seen[0].shape) == ("NF4Tensor", (WIDTH, WIDTH))
    with pytest.raises(
        RuntimeError, match=r"'0.base.weight' of unit '0' was read while it is sharded"
    ):
        seen[0].quantized_data.sum()
    for form in ("bnb 4", "bnb 8"):
        model = shard_blocks(adapted(form))
        train(model, [dist.get_rank()])
        assert is_in_shared_memory(model[0].base.weight)


@on_ranks(2, transports=ONCE)
def test_our_optimizers_step_a_subclass_and_a_meta_model_is_filled():
    form = "float8 training"
    with torch.device("meta"):
        model = shard_blocks(adapted(form))
    model.to_empty(device="cpu")
    with pytest.raises(RuntimeError, match=r"'0.base.weight' of unit '0' was built on the meta"):
        model(batch(0, 0))
    expected = adapted(form)
    model.load_state_dict(tree_map_only(torch.Tensor, lambda each: each + 0, expected.state_dict()))
    options = {"lr": 1e-3, "eps": 1e-3}
    train(model, [dist.get_rank()], shardine.optim.AdamW(model.parameters(), **options))
    train(expected, range(2), torch.optim.AdamW(expected.parameters(), **options))
    assert_close(output_of(model), output_of(expected), rtol=2e-3, atol=2e-3)


@on_ranks(2, transports=ONCE)
def test_bitsandbytes_under_a_policy_and_before_it_has_quantized():
    import bitsandbytes

    policy = fsdp.MixedPrecisionPolicy(torch.float16)
    torch.manual_seed(0)
    layer = bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, False, quant_storage=torch.bfloat16)
    with pytest.raises(ValueError, match=r"'0' is a Linear4bit whose weight is not quantized yet"):
        shardine.fully_shard(nn.Sequential(layer))
    x = batch(0, 0).half()
    expected = layer.to("cpu")(x)
    assert_close(shardine.fully_shard(layer, mp_policy=policy).eval()(x), expected)


class Halved(torch.Tensor):
    """It travels as a half of each value, and makes new memory for the unsharded weight."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Halved(inner["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, _, args, kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        result = func(*args, **kwargs)
        keeps_class = func.__name__.split(".")[0] in {"detach", "split", "new_zeros", "_to_copy"}
        return tree_map_only(torch.Tensor, cls, result) if keeps_class else result

    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        assert (mesh.ndim, outer_stride[-1], mp_policy.param_dtype) == (1, 1, None)
        assert outer_size == (module.out_features, module.in_features)
        return (self.inner / 2,), 2

    def fsdp_post_all_gather(self, outputs, factor, _, *, out=None):
        if out is not None:
            out.copy_(outputs[0] * factor)
            return None
        full = outputs[0] * factor
        return full, (full,)


def with_halved_weights(model, **options):
    for layer in (model.first, model.second, model.head):
        layer.weight = nn.Parameter(Halved(layer.weight.detach()))
    return shard_marked(model, **options)


@on_ranks(1, 2)
def test_an_extension_of_ones_own_on_any_dimension():
    for dim in (0, -1):
        options = {"shard_placement_fn": lambda _, dim=dim: Shard(dim)}
        actual = sharded(mlp, lambda model, options=options: with_halved_weights(model, **options))
        expected = unsharded(mlp)
        for each in (actual, expected):
            plain_loop(each)
        assert_close(dict(shardine.full_tensors(actual.model)), dict(expected.model.state_dict()))
    actual.model.first.register_forward_pre_hook(lambda module, _: module.weight.detach().zero_())
    with pytest.raises(RuntimeError, match="an edit of a tensor subclass cannot reach its shard"):
        actual.loss(0)


@on_ranks(2, transports=ONCE)
def test_methods_that_are_given_to_a_plain_shard_after_sharding_are_called():
    def pre(self, _mesh):
        return (self.bfloat16(),), None

    def post(_self, outputs, _metadata, _dtype, *, out=None):
        full = outputs[0].float() if out is None else out.copy_(outputs[0])
        return full, (full,)

    torch.manual_seed(0)
    model, x = shardine.fully_shard(nn.Linear(4, 3, bias=False)), torch.ones(1, 4)
    local = model.weight._local_tensor
    local.fsdp_pre_all_gather, local.fsdp_post_all_gather = pre.__get__(local), post.__get__(local)
    for _ in range(2):
        assert_close(
            model(x), x @ model.weight.full_tensor().bfloat16().float().T, rtol=0, atol=1e-7
        )
        model(x).sum().backward()
        shardine.optim.SGD(model.parameters(), 0.1).step()
    assert_close(model.weight.grad.full_tensor(), torch.full((3, 4), 2.0))


@on_ranks(2, transports=ONCE)
def test_a_subclass_of_two_tensors_trains_and_saves_both():
    from torch.testing._internal.two_tensor import TwoTensor

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(4, 1, bias=False)  # with fewer rows than ranks
        model.weight = nn.Parameter(TwoTensor(torch.randn(1, 4), torch.randn(1, 4)))
        return model

    model, expected = shardine.fully_shard(build(0)), build(0).weight
    model(torch.ones(1, 4)).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    shardine.save("two", {"model": model})
    shardine.load("two", {"model": (other := build(1))})
    assert_close((other.weight.a, other.weight.b), (expected.a - 1, expected.b - 1))
    model.unshard()
    model.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="an edit of a tensor subclass cannot reach its shard"):
        model.reshard()


def step_as_one_of_many_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=16)
    model = shard_blocks(adapted("int8"))
    model(batch(0, 0)).sum().backward()
    assert model[0].base.weight._local_tensor.qdata.shape == (WIDTH // 16, WIDTH)
    assert model[0].up.weight.grad.to_local().shape == (WIDTH // 16, 3)


def test_a_quantized_model_runs_on_the_fake_backend():
    run_alone(step_as_one_of_many_ranks, {})


@on_ranks(2, transports=("shared",))
def test_lightnings_local_evaluation_runs_quantized_layers():
    for form in FORMATS:
        model = shard_blocks(adapted(form))
        expected = output_of(model)
        with gathered(model):
            assert_close(output_of(model), expected, msg=form)
