"""FSDP2's controls have the effect that they have there, and never change the result."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.testing import assert_close

import accelerator
import shardine
from collectives import LIBRARIES, collectives_of, count, sharded_by, tower
from ranks import ON_ACCELERATOR, on_ranks
from reference import (
    Net,
    assert_reference,
    batch,
    full_of,
    local,
    mesh_of,
    shard_marked,
    sharded,
    unit,
)

BLOCKS_COMPUTE = ("aten::tanh", "aten::tanh_backward")


def on_mesh(mesh, **options):
    return lambda model: shard_marked(model, mesh=mesh, **options)


def hybrid_mesh():
    """With replicas, if there are enough ranks."""
    return mesh_of(2, 2) if dist.get_world_size() == 4 else mesh_of(dist.get_world_size())


def backward(model):
    model(batch(0, dist.get_rank())).square().mean().backward()


def collectives_as_fsdp2s(control, step=backward, marks=()):
    """Those of the third step."""
    found, mesh = [], hybrid_mesh()
    for library in LIBRARIES:
        model = sharded_by(library, mesh=mesh)
        control(model)
        step(model)
        step(model)
        found.append(collectives_of(functools.partial(step, model), marks))
    ours, theirs = found
    assert ours == theirs, f"{control.__name__}:\n{ours}\n{theirs}"
    return ours


def nothing(_model):
    pass


def prefetch_two_forward(model):
    model.set_modules_to_forward_prefetch([model.blocks[0]])
    for index, block in enumerate(model.blocks):
        block.set_modules_to_forward_prefetch(list(model.blocks)[index + 1 : index + 3])


def prefetch_two_backward(model):
    for index, block in enumerate(model.blocks):
        block.set_modules_to_backward_prefetch(list(model.blocks)[:index][::-1][:2])


def prefetch_out_of_order(model):
    first, second, third, fourth = model.blocks
    first.set_modules_to_forward_prefetch([fourth, second])
    fourth.set_modules_to_backward_prefetch([first, third])


def prefetch_what_is_done(model):
    model.blocks[2].set_modules_to_forward_prefetch([model.blocks[0], model.blocks[2], model])
    model.blocks[1].set_modules_to_backward_prefetch([model.blocks[3], model])


@on_ranks(2, transports=["native"])
def test_prefetch_lists_move_the_all_gathers_as_in_fsdp2():
    def both(model):
        prefetch_two_forward(model)
        prefetch_two_backward(model)

    usual = collectives_as_fsdp2s(nothing)
    ahead = collectives_as_fsdp2s(both, marks=BLOCKS_COMPUTE)
    # The root and three blocks are all-gathered before the first block computes.
    assert count(ahead[: ahead.index("aten::tanh")], "all-gather") == 4
    reordered = collectives_as_fsdp2s(prefetch_out_of_order)
    assert reordered != usual
    assert sorted(reordered) == sorted(usual)


def embedding():
    return Net(
        lambda net, x, _: net.tower(net.tokens((x[:, 0] > 0).long()) + x),
        tokens=unit(nn.Embedding(6, 5)),
        tower=tower(2),
    )


def skip_embedding_in_backward(model):
    model.tokens.set_unshard_in_backward(False)


def micro_batches(model, losses, *, sync=True, all_reduce=True, reshard=True, last=True):
    """The options are the controls' values for all but the last backward."""
    for index, loss in enumerate(losses):
        is_last = index == len(losses) - 1
        if isinstance(model, fsdp.FSDPModule):
            model.set_requires_gradient_sync(is_last or sync)
            if not all_reduce:
                model.set_requires_all_reduce(is_last)
            model.set_reshard_after_backward(is_last or reshard)
            model.set_is_last_backward(is_last or last)
        loss().backward()


def three_micro_batches(**controls):
    return lambda model: micro_batches(model, [lambda: model(batch(0, 0)).sum()] * 3, **controls)


@on_ranks(4, transports=["native"])
def test_controls_save_the_collectives_that_they_save_in_fsdp2():
    def counts(*arguments):
        found = collectives_as_fsdp2s(*arguments)
        return [count(found, kind) for kind in ("all-gather", "reduce-scatter", "all-reduce")]

    # FSDP2 reduces a unit whose input needs no gradient after the root, so only the counts agree.
    for library in LIBRARIES:
        model = sharded_by(library, embedding, mesh=hybrid_mesh())
        for is_on, gathers in [(True, 7), (False, 6), (True, 7)]:
            model.tokens.set_unshard_in_backward(is_on)
            backward(model)
            assert (
                count(collectives_of(functools.partial(backward, model)), "all-gather") == gathers
            )
    assert counts(nothing, three_micro_batches(last=False)) == [27, 15, 15]
    assert counts(nothing, three_micro_batches(all_reduce=False)) == [27, 15, 5]
    assert counts(nothing, three_micro_batches(reshard=False)) == [17, 15, 15]
    assert counts(nothing, three_micro_batches(reshard=False, sync=False, last=False)) == [17, 5, 5]


def unshard_all_early(model):
    for module in (model, *model.blocks):
        module.unshard(async_op=True)


def unshard_inside(model):
    """The first block starts the all-gather of the last."""

    def start(*_):
        model.blocks[3].unshard(async_op=True)

    model.blocks[0].up.register_forward_pre_hook(start)


@on_ranks(2, transports=["native"])
def test_an_asynchronous_unshard_is_the_all_gather_of_the_next_forward():
    def early(model):
        unshard_all_early(model)
        torch.ones(1).tanh()
        backward(model)

    def awaited(model):
        model.unshard(async_op=True).wait()
        assert model.head.weight.shape == local(model.head.weight).shape == (2, 5)
        backward(model)

    usual = collectives_as_fsdp2s(nothing)
    found = collectives_as_fsdp2s(nothing, early, marks=["aten::tanh"])
    assert found[:6] == [*usual[:5], "aten::tanh"]
    assert count(found, "all-gather") == count(usual, "all-gather")
    assert collectives_as_fsdp2s(nothing, awaited) == usual

    def inside(model):
        model.blocks[0].set_modules_to_forward_prefetch([model.blocks[1]])  # as ours does anyway
        unshard_inside(model)

    assert collectives_as_fsdp2s(inside)[:5] == [usual[index] for index in (0, 1, 2, 4, 3)]


class Custom:
    """FSDP2's three custom collectives. They use the host, where every group has a backend."""

    def __init__(self):
        self.calls, self.allocations = [], []

    def allocate(self, size, *, dtype, device):
        self.allocations.append(torch.empty(*size, dtype=dtype, device=device))
        return self.allocations[-1]

    def note(self, tensor, group):
        self.calls.append((type(self).__name__, tensor.numel(), tensor.dtype, group.group_name))

    def has_allocated(self, tensor):
        return any(each.data_ptr() == tensor.data_ptr() for each in self.allocations)


class AllGather(Custom):
    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        assert self.has_allocated(output_tensor)
        self.note(output_tensor, group)
        rows = torch.empty_like(output_tensor, device="cpu")
        dist.all_gather(list(rows.chunk(group.size())), input_tensor.cpu().clone(), group)
        output_tensor.copy_(rows)


class ReduceScatter(Custom):
    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        assert self.has_allocated(input_tensor)
        assert self.has_allocated(output_tensor)
        self.note(input_tensor, group)
        rows = input_tensor.cpu().clone()
        dist.all_reduce(rows, op, group)
        output_tensor.copy_(rows.chunk(group.size())[group.rank()])


class AllReduce(Custom):
    def __call__(self, tensor, group, op, async_op=False):
        self.note(tensor, group)
        total = tensor.cpu().clone()
        dist.all_reduce(total, op, group)
        tensor.copy_(total)


def set_custom(model, with_all_reduce=True):
    """One block gets all three, and the others get one each."""
    customs = gather, scatter, reduce = AllGather(), ReduceScatter(), AllReduce()
    for index in (0, 1):
        model.blocks[index].set_custom_all_gather(gather)
    for index in (0, 2):
        model.blocks[index].set_custom_reduce_scatter(scatter)
    for index in (0, 3) if with_all_reduce else ():
        model.blocks[index].set_custom_all_reduce(reduce)
    return customs


@on_ranks(4, transports=["shared", "gloo", "native"])
def test_custom_collectives_and_the_hook_are_called_as_in_fsdp2():
    for mesh in (mesh_of(4), mesh_of(2, 2)):
        with_all_reduce = mesh.ndim == 2 and hasattr(fsdp.FSDPModule, "set_custom_all_reduce")
        calls, seen = [], []
        for library in LIBRARIES:
            model = sharded_by(library, mesh=mesh)
            customs = set_custom(model, with_all_reduce)
            seen.append([])
            for block in model.blocks[2:]:
                block.set_all_reduce_hook(lambda flat: seen[-1].append(flat.clone()))  # noqa: B023
            for _ in range(3):
                backward(model)
            calls.append([each.calls for each in customs])
        assert calls[0] == calls[1]
        assert list(map(len, calls[0])) == [12, 6, 6 * with_all_reduce]
        assert len(seen[0]) == 6
        # The order of the parameters in the flat shard is each library's own.
        assert_close(*([flat.sort().values for flat in flats] for flats in seen))


def training(control, begins_at=0, before_forward=nothing, **controls):
    """Four steps of three micro-batches. `control` is applied before the step `begins_at`."""

    def loop(trainee):
        model, optimizer = trainee.model, torch.optim.SGD(trainee.model.parameters(), lr=0.02)

        def loss(number):
            if trainee.is_sharded:
                before_forward(model)
            return trainee.loss(number)

        for step in range(4):
            if trainee.is_sharded and step == begins_at:
                control(model)
            optimizer.zero_grad()
            losses = [functools.partial(loss, 3 * step + index) for index in range(3)]
            micro_batches(model, losses, **controls)
            optimizer.step()

    return loop


@on_ranks(4)
def test_no_control_changes_the_result():
    def custom(model):
        set_custom(model)

    def everything(model):
        for control in (prefetch_two_forward, prefetch_two_backward, unshard_inside, custom):
            control(model)

    mesh = mesh_of(2, 2)
    all_off = {"all_reduce": False, "reshard": False, "last": False}
    for name, loop in {
        "prefetch": training(prefetch_out_of_order, begins_at=1),
        "needless prefetch": training(prefetch_what_is_done),
        "unshard": training(unshard_inside, begins_at=1, before_forward=unshard_all_early),
        "custom": training(custom, begins_at=2),
        "micro-batches": training(nothing, **all_off),
        "micro-batches without sync": training(nothing, sync=False, reshard=False, last=False),
        "everything": training(everything, **all_off),
    }.items():
        print(name)  # pytest shows it with a failure
        assert_reference(tower, loop, wrap=on_mesh(mesh))
    assert_reference(embedding, training(skip_embedding_in_backward, 1), wrap=on_mesh(mesh))


@on_ranks(2)
def test_a_backward_that_needs_the_weights_that_it_may_not_all_gather_is_never_wrong():
    def loop(trainee):
        if trainee.is_sharded:
            trainee.model.blocks[1].set_unshard_in_backward(False)
            for _ in range(2):
                with pytest.raises(RuntimeError, match="blocks.1"):
                    trainee.loss(0).backward()
            trainee.model.blocks[1].set_unshard_in_backward(True)
            trainee.model.zero_grad()
        trainee.loss(1).backward()

    assert_reference(tower, loop)


def scale_on_last_rank(model):
    """Halves the rows of one weight that the second of two ranks holds."""
    weight = model.blocks[1].up.weight.detach()
    if not isinstance(model, fsdp.FSDPModule):
        weight.chunk(2)[1].mul_(0.5)
    elif dist.get_rank() == 1:
        weight.to_local().mul_(0.5)


def reload_halved(model):
    model.load_state_dict({name: value * 0.5 for name, value in model.state_dict().items()})


WRITES = {
    "torch's step": lambda model: torch.optim.SGD(model.parameters(), lr=0.1).step(),
    "foreach": lambda model: torch.optim.SGD(model.parameters(), lr=0.1, foreach=True).step(),
    "our step": lambda model: shardine.optim.SGD(model.parameters(), lr=0.1).step(),
    "load_state_dict": reload_halved,
    "init": lambda model: nn.init.constant_(model.blocks[0].up.weight, 0.1),
    "one rank": scale_on_last_rank,
    "data": lambda model: model.blocks[2].up.weight.data.mul_(0.5),
}


@on_ranks(2)
def test_a_forward_sees_what_was_written_after_its_all_gather():
    def keep_after_backward(trainee, write):
        if trainee.is_sharded:
            trainee.model.set_reshard_after_backward(False)
        trainee.loss(0).backward()
        write(trainee.model)

    def unshard_early(trainee, write):
        trainee.loss(0).backward()
        if trainee.is_sharded:
            unshard_all_early(trainee.model)
        write(trainee.model)

    def loop(trainee, prepare):
        losses = {}
        for name, write in WRITES.items():
            trainee.model.zero_grad()
            prepare(trainee, write)
            with torch.no_grad():
                losses[name] = trainee.model(batch(1, 0)).float()
        return losses

    for prepare in (keep_after_backward, unshard_early):
        assert_reference(tower, functools.partial(loop, prepare=prepare))


@on_ranks(4)
def test_gradients_that_await_their_all_reduce_are_cleared_or_kept_but_never_stepped_on():
    def pending(trainee, number):
        if trainee.is_sharded:
            trainee.model.set_requires_all_reduce(False)
        trainee.loss(number).backward()

    def finish(trainee, number):
        trainee.set_sync(True)  # as in FSDP2, it turns the all-reduce on too
        trainee.loss(number).backward()
        return [full_of(each.grad).clone() for each in trainee.model.parameters()]

    def loop(trainee):
        model, gradients = trainee.model, {}
        for set_to_none in (True, False):
            pending(trainee, 0)
            model.zero_grad(set_to_none)
            gradients[f"cleared, {set_to_none}"] = finish(trainee, 1)

        pending(trainee, 2)
        for optim in (torch.optim, shardine.optim) if trainee.is_sharded else ():
            with pytest.raises(RuntimeError, match="is not reduced yet"):
                optim.SGD(model.parameters(), lr=0.1).step()
        gradients["after a refused step"] = finish(trainee, 3)

        model.zero_grad()
        pending(trainee, 4)
        trainee.set_sync(False)
        trainee.loss(5).backward()
        trainee.set_sync(True)
        pending(trainee, 6)
        gradients["mixed with no sync"] = finish(trainee, 7)

        model.zero_grad()
        pending(trainee, 8)
        for parameter in model.parameters():
            parameter.grad.mul_(0.5)
        gradients["scaled"] = finish(trainee, 9)

        model.zero_grad()
        pending(trainee, 10)
        whole, model.body = model.body, lambda net, x, _: net.blocks[1](net.stem(x))
        gradients["of units that the last backward does not reach"] = finish(trainee, 11)
        model.body = whole
        return gradients

    assert_reference(tower, loop, wrap=on_mesh(mesh_of(2, 2)))


@on_ranks(2)
def test_whatever_reads_the_gradients_after_a_backward_that_is_not_the_last_sees_them_whole():
    def loop(trainee):
        model = trainee.model
        if trainee.is_sharded:
            model.set_is_last_backward(False)
        for number, optim in enumerate((torch.optim, shardine.optim) * 2):
            model.zero_grad(set_to_none=number < 2)
            trainee.loss(number).backward()
            if number >= 2:
                shardine.clip_grad_norm_(model.parameters(), 0.1)
            optim.SGD(model.parameters(), lr=0.1).step()

    assert_reference(tower, loop)


@accelerator.only_simulated
@on_ranks(2, transports=ON_ACCELERATOR)
def test_only_the_last_backward_waits_for_its_reductions_and_so_does_a_read_of_grad():
    model = sharded(tower).model
    for is_last in (True, False):
        model.set_is_last_backward(is_last)
        backward(model)
        kept = local(model.stem.weight.grad)
        kept.clone()
        assert accelerator.races() == ""
        backward(model)
        kept.clone()
        accelerator.library.simulated_synchronize()
        assert (accelerator.races() == "") == is_last


@accelerator.only_simulated
@on_ranks(2, transports=ON_ACCELERATOR)
def test_finalize_backward_waits_for_the_reductions_though_no_backward_was_the_last():
    model = sharded(tower).model
    backward(model)
    kept = [local(each.grad) for each in model.parameters()]
    model.set_is_last_backward(False)
    for syncs in (True, False):
        model.set_requires_gradient_sync(syncs)
        backward(model)
        model.set_requires_gradient_sync(True)
        model.finalize_backward()
        for each in kept:
            each.clone()
        accelerator.library.simulated_synchronize()
        assert accelerator.races() == ""


@accelerator.only_simulated
@on_ranks(2, transports=ON_ACCELERATOR)
def test_a_forward_waits_for_the_event_of_a_step_on_another_stream():
    model = sharded(tower).model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    side = torch.Stream(accelerator.DEVICE)
    for called, gives_event in ((model, True), (model.stem, True), (model, False)):
        backward(model)
        inputs = batch(0, 0)
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            optimizer.step()
            model.set_post_optim_event(side.record_event() if gives_event else None)
        called(inputs)
        accelerator.library.simulated_synchronize()
        assert (accelerator.races() == "") == gives_event


@on_ranks(2)
def test_an_event_on_the_cpu_changes_nothing():
    def loop(trainee):
        for number, event in enumerate((torch.cpu.Event(), torch.Event("cpu"))):
            if trainee.is_sharded:
                trainee.model.set_post_optim_event(event)
            trainee.loss(number).backward()

    assert_reference(tower, loop)


@on_ranks(2)
def test_the_hook_can_change_a_gradient_and_its_error_reaches_every_rank():
    def loop(trainee):
        block = trainee.model.blocks[1]
        for number in range(3):
            if number == 1 and trainee.is_sharded:
                block.set_all_reduce_hook(lambda flat: flat.mul_(3))
            for parameter in block.parameters() if number == 1 and not trainee.is_sharded else ():
                parameter.register_hook(lambda gradient: gradient * 3)
            trainee.loss(number).backward()

    model = assert_reference(tower, loop).model
    model.blocks[1].set_all_reduce_hook(lambda _: 1 / dist.get_rank())
    with pytest.raises(shardine.PeerError if dist.get_rank() else Exception, match="division by"):
        backward(model)


@on_ranks(4)
def test_a_control_on_one_rank_only_is_harmless_or_refused_on_all():
    def keep(model):
        model.set_reshard_after_backward(False)

    def not_last(model):
        model.set_is_last_backward(False)

    def on_rank_1(control):
        def loop(trainee):
            optimizer = trainee.sgd()
            for step in range(6):
                if step == 2 and trainee.is_sharded and dist.get_rank() == 1:
                    control(trainee.model)
                trainee.loss(step).backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()

        return loop

    wrap = on_mesh(mesh_of(2, 2))
    for control in (prefetch_out_of_order, prefetch_two_forward, unshard_inside, keep, not_last):
        print(control)
        assert_reference(tower, on_rank_1(control), wrap=wrap)
    assert_reference(embedding, on_rank_1(skip_embedding_in_backward), wrap=wrap)

    for control in (
        lambda model: model.set_requires_all_reduce(False),
        lambda model: model.blocks[1].set_all_reduce_hook(nothing),
        lambda model: model.blocks[1].set_custom_reduce_scatter(ReduceScatter()),
        lambda model: model.blocks[1].set_custom_all_gather(AllGather()),
    ):
        print(control.__code__.co_firstlineno, flush=True)
        with pytest.raises(RuntimeError, match="ranks disagree"):
            on_rank_1(control)(sharded(tower, wrap))
    assert_reference(tower, wrap=wrap)


@on_ranks(2, transports=["shared"])
def test_bad_arguments_of_controls_are_refused():
    model = sharded(tower).model
    with pytest.raises(ValueError, match="only sharded modules can be prefetched, got a Linear"):
        model.set_modules_to_backward_prefetch([model.head])
    with pytest.raises(TypeError, match="expected a custom collective with `allocate`"):
        model.set_custom_all_gather(print)
    with pytest.raises(ValueError, match="needs one process group of replicas"):
        model.set_custom_all_reduce(AllReduce())
    with pytest.raises(TypeError, match="expected a function"):
        model.set_all_reduce_hook(3)
    with pytest.raises(TypeError, match="expected a function"):
        sharded(tower, on_mesh(mesh_of(2, 1))).model.set_custom_all_reduce(3)
    backward(model)
