"""A weight is there when it is used."""

import copy
import pickle
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardine
from ranks import ON_ACCELERATOR, ON_CPU, on_ranks
from reference import (
    TORCH_IS_NEW,
    Block,
    Net,
    assert_reference,
    batch,
    full_of,
    shard_marked,
    sharded,
    training_on,
    unit,
    unsharded,
)

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


class Product(torch.autograd.Function):
    """It builds its gradient as fused losses do."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, torch.zeros_like(weight).add_(gradient.T @ x)


EARLY_ALIAS = Product.apply


def two_blocks(body=lambda net, x, _: net.second(net.first(net.stem(x)))):
    return Net(
        body, stem=nn.Linear(5, 5), first=unit(Block()), second=unit(Block()), head=nn.Linear(5, 9)
    )


def added_in_place(model, hidden):
    loss = hidden.square().mean()
    for parameter in model.parameters():
        loss += parameter.norm()
    return loss


#: Each computes with weights that are not those of a running unit.
USES = {
    "head in chunks": lambda m, h: torch.cat([m.head(chunk) for chunk in h.split(2)]),
    "the head's weight": lambda m, h: functional.linear(h, m.head.weight, m.head.bias),
    "a transposed weight": lambda m, h: h @ m.first.up.weight.T,
    "rows by index": lambda m, h: m.first.up.weight[h.argmax(1)] * h,
    "a normalized weight": lambda m, h: h @ functional.normalize(m.second.up.weight).t(),
    "parts of a unit": lambda m, h: m.first.down(m.second.up(h)),
    "a part's forward": lambda m, h: m.first.up.forward(h),
    "a penalty": lambda m, h: h + 0.1 * sum(p.abs().sum() for p in m.parameters()),
    "a penalty by a number": lambda m, h: h + m.head.weight.norm() * h[0, 0].item(),
    "a weight by a scalar": lambda m, h: h + (m.head.bias * h.sum().detach()).sum(),
    "a row for each rank": lambda m, h: h * m.head.weight[int(h.argmax()) % 9],
    "as many rows as a batch": lambda m, h: torch.cat([h, m.stem.bias.repeat(int(h.argmax()), 1)]),
    "a penalty in place": added_in_place,
    "a distance": lambda m, h: (
        h + sum((p - h.new_ones(p.shape)).square().mean() for p in m.parameters())
    ),
    "a custom function": lambda m, h: Product.apply(h, m.first.up.weight),
    "a custom function of a copy": lambda m, h: Product.apply(h, m.first.up.weight * 2),
    "a checkpointed part": lambda m, h: checkpoint(m.first.up, h, use_reentrant=False),
    "a reentrant part": lambda m, h: checkpoint(m.first.up, h, use_reentrant=True),
    "a checkpointed weight": lambda m, h: checkpoint(
        lambda x: x @ m.first.up.weight.T, h, use_reentrant=True
    ),
}


@pytest.mark.parametrize("place", ["in the parent", "after the forward"])
@on_ranks(1, 3)
def test_a_use_of_a_weight_trains(place):
    for name, use in USES.items():
        print(name)

        def body(net, x, _, use=use):
            hidden = net.second(net.first(net.stem(x)))
            return use(net, hidden) if place == "in the parent" else hidden

        def loss(model, x, rank, use=use):
            output = model(x, rank)
            return (output if place == "in the parent" else use(model, output)).tanh().mean()

        model = assert_reference(lambda body=body: two_blocks(body), training_on(loss)).model
        assert all(isinstance(each, DTensor) for each in model.state_dict().values())


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
@on_ranks(2)
def test_uses_after_the_forward_add_up_with_gradient_sync_off(strategy):
    def loop(trainee):
        for is_last in (False, True):
            trainee.set_sync(is_last)
            for use in USES.values():
                trainee.mean(
                    lambda rank, use=use: (
                        use(trainee.model, trainee.model(batch(0, rank))).tanh().mean()
                    )
                ).backward()

    assert_reference(two_blocks, loop, wrap=lambda model: shardine.shard(model, strategy))


@on_ranks(2, transports=ON_CPU)
def test_a_conjugate_view_of_a_weight_stays_conjugate():
    torch.manual_seed(0)
    expected = nn.Linear(3, 4, bias=False, dtype=torch.complex64)
    model, x = (
        shardine.fully_shard(copy.deepcopy(expected)),
        torch.randn(2, 4, dtype=torch.complex64),
    )
    results = [x.clone().requires_grad_()[:, :3] @ each.weight.H for each in (model, expected)]
    assert_close(*results)
    for result in results:
        (result * x).real.sum().backward()
    assert_close(full_of(model.weight.grad), expected.weight.grad)


@on_ranks(2)
def test_a_parent_may_call_only_the_parts_of_its_units():
    def body(net, x, _):
        for block in (net.first, net.second):
            x = x + block.down(block.up(x))
            assert net.first.up.weight.shape == (7, 5)
        return x

    assert_reference(lambda: two_blocks(body))


@on_ranks(2)
def test_a_penalty_reaches_a_weight_that_has_a_hook():
    def loop(trainee):
        trainee.model.first.up.weight.register_hook(lambda gradient: gradient * 2)
        training_on(lambda m, x, _: USES["a penalty"](m, m(x)).mean())(trainee)

    assert_reference(two_blocks, loop)


@pytest.mark.parametrize("drops_output", [False, True])
@on_ranks(2)
def test_a_backward_may_enter_by_a_tensor_that_was_kept(drops_output):
    def router(net, x, _):
        y = net.expert(x)
        net.penalty = net.gate(x).square().mean()
        return y

    def build():
        net = two_blocks(lambda net, x, _: net.second(net.router(net.first(net.stem(x)))))
        net.router = unit(Net(router, gate=nn.Linear(5, 3), expert=nn.Linear(5, 5)))
        net.second.up.register_forward_hook(lambda module, _, y: setattr(module, "kept", y))
        return net

    def loss(model, x, _):
        output = model(x).square().mean()
        return model.second.up.kept.mean() + model.router.penalty + (0 if drops_output else output)

    assert_reference(build, training_on(loss))


@on_ranks(2)
def test_a_weight_that_a_hook_has_kept_stands_for_its_shard():
    model, kept = sharded(two_blocks).model, []
    model.first.register_forward_pre_hook(
        lambda block, _: kept.extend([block.up.weight, block.up.weight.T])
    )
    model(batch(0, 0))
    weight, view = kept
    assert_close(full_of(weight.sum()), unsharded(two_blocks).model.first.up.weight.sum())
    with pytest.raises(RuntimeError, match="'first.up.weight' of unit 'first'.*not a view of it"):
        view.sum()


@on_ranks(2, transports=ON_CPU)
def test_an_early_alias_of_apply_names_the_remedy_and_works_with_it():
    model = sharded(two_blocks).model
    with pytest.raises(RuntimeError, match="not to an alias of apply.*full_tensor"):
        EARLY_ALIAS(batch(0, 0), model.head.weight)
    assert_reference(
        two_blocks, training_on(lambda m, x, _: EARLY_ALIAS(m(x), full_of(m.head.weight)).mean())
    )


@pytest.mark.parametrize("offloads", [False, True])
@on_ranks(2, transports=("shared", "gloo", *ON_ACCELERATOR))
def test_a_use_gets_the_dtype_and_device_of_the_policy(offloads):
    options = {"offload_policy": CPUOffloadPolicy()} if offloads else {}
    gradients = []
    for is_inside in (True, False):

        def head(net, hidden):
            return net.head(hidden) + hidden @ net.head.weight.T

        def body(net, x, _, is_inside=is_inside):
            hidden = net.first(net.stem(x))
            return head(net, hidden) if is_inside else hidden

        model = sharded(
            lambda body=body: two_blocks(body), lambda m: shard_marked(m, mp_policy=BF16, **options)
        ).model
        output = model(batch(0, dist.get_rank()))
        (output if is_inside else head(model, output)).float().square().mean().backward()
        gradients.append([each.grad._local_tensor for each in (model.head.weight, model.stem.bias)])
    assert_close(*gradients, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("strategy", ["ddp", "full"])
@on_ranks(2, transports=("shared",))
def test_a_product_with_a_function_of_a_weight_has_the_policys_dtype(strategy):
    model = sharded(two_blocks, lambda m: shardine.shard(m, strategy, mp_policy=BF16)).model
    plain = unsharded(two_blocks).model
    for has_gradients in (True, False):
        with torch.set_grad_enabled(has_gradients):
            actual, expected = (
                each(batch(0, 0)) @ functional.normalize(each.head.weight).T
                for each in (model, plain)
            )
        assert_close(actual, expected.bfloat16(), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("strategy", ["ddp", "full"])
@on_ranks(3)
def test_ranks_may_call_the_head_on_unequal_numbers_of_chunks(strategy):
    def loss(model, x, rank):
        return sum(model.head(chunk).tanh().sum() for chunk in model(x).split(1 + rank))

    assert_reference(two_blocks, training_on(loss), wrap=lambda m: shardine.shard(m, strategy))


@on_ranks(2, transports=ON_CPU)
def test_a_head_that_edits_itself_after_the_forward_names_the_remedy_and_works_with_it():
    def build():
        net = two_blocks()
        net.head.register_forward_pre_hook(lambda head, _: [head.bias.data.clamp_(min=0), None][1])
        net.both = types.MethodType(lambda net, x: net.head(net(x)), net)
        return net

    def loop(trainee):
        if trainee.is_sharded:
            with pytest.raises(RuntimeError, match="'head' has edited.*register_fsdp_forward"):
                trainee.model.head(trainee.model(batch(0, 0)))
        shardine.register_fsdp_forward_method(trainee.model, "both")
        training_on(lambda model, x, _: model.both(x).mean())(trainee)

    assert_reference(build, loop)


@on_ranks(2, transports=("shared",))
def test_torchs_encoder_keeps_its_inference_path():
    def build():
        return nn.TransformerEncoder(
            nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 2
        ).eval()

    models = sharded(build, shardine.shard).model, unsharded(build).model
    x, padding = torch.randn(1, 3, 6), torch.tensor([[False, False, True]])
    with torch.no_grad():
        assert_close(*(each(x, src_key_padding_mask=padding) for each in models))


@on_ranks(2, transports=("gloo",))
def test_a_gather_on_demand_is_counted_and_traced_and_metadata_is_free():
    def body(net, x, _):
        assert net.second.up.weight.new_zeros(1).dtype == next(net.second.parameters()).dtype
        return net.first(x) @ net.first.up.weight.T if net.uses else net.first(x)

    model = sharded(lambda: two_blocks(body)).model
    for model.uses in (False, True):
        before = shardine.summary()
        with torch.profiler.profile() as trace:
            model(batch(0, 0)).sum().backward()
        since = shardine.summary() - before
        assert since.gathers_on_demand == model.uses
        assert ("1 gathers on demand" in str(since)) == model.uses
        assert (
            "shardine::gather on demand first" in {e.name for e in trace.events()}
        ) == model.uses


@on_ranks(2, transports=("gloo",))
def test_the_head_is_not_gathered_again_after_the_forward():
    model = sharded(lambda: Net(lambda _, x, __: x * 2, head=nn.Linear(5, 100_000))).model
    hidden = model(batch(0, 0))
    before = shardine.summary()
    for chunk in hidden.split(1):
        model.head(chunk)
    assert (shardine.summary() - before).bytes_sent < 100_000


@on_ranks(2, transports=ON_CPU)
def test_a_rank_that_uses_a_weight_alone_outside_a_forward_is_told_so():
    model = sharded(two_blocks).model
    hidden = model(batch(0, 0))
    with pytest.raises(
        RuntimeError, match="ranks disagree: rank 0 is in the forward of unit 'first.up'"
    ):
        model.first.up(hidden) if dist.get_rank() == 0 else hidden.sum().backward()


@on_ranks(2, transports=("shared",))
def test_a_submodule_can_be_copied_and_outlive_its_model():
    model, expected = sharded(two_blocks).model, unsharded(two_blocks).model.head(batch(0, 0))
    clone, head = copy.deepcopy(model.head), model.head
    with torch.no_grad():
        clone.bias += 1
    assert_close(clone(batch(0, 0)), expected + 1)
    assert_close(copy.deepcopy(model).head(batch(0, 0)), expected)
    del model
    assert_close(head(batch(0, 0)), expected)
    replicated = sharded(two_blocks, lambda model: shardine.shard(model, "ddp")).model
    assert_close(pickle.loads(pickle.dumps(replicated.head))(batch(0, 0)), expected)


@on_ranks(2, transports=("shared",))
def test_compiled_code_may_use_weights_on_demand():
    def build():
        return two_blocks(lambda net, x, _: net.second.up(net.first(x)) @ net.first.up.weight)

    def loss(model, x, _):
        return model.head(model(x)).square().mean() + (x @ model.stem.weight).mean()

    def loop(trainee):
        training_on(torch.compile(loss, backend="aot_eager") if trainee.is_sharded else loss)(
            trainee
        )

    assert_reference(build, loop)
    calls = [lambda x, w: Product.apply(x, w), lambda x, w: EARLY_ALIAS(x, w)]
    for apply in calls if TORCH_IS_NEW else calls[:1]:
        x = batch(0, 0).requires_grad_()
        assert_close(torch.compile(apply, backend="eager", fullgraph=True)(x, x * 1), x @ x.T)
