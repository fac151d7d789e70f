"""The training loop stays as it is written."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardine
from ranks import ON_CPU, on_ranks
from reference import (
    Net,
    Trainee,
    assert_reference,
    batch,
    full_of,
    local,
    mlp,
    plain_loop,
    shard_marked,
    sharded,
    unit,
)


@on_ranks(2, 3)
def test_accumulates_with_sync_off_for_the_middle_batch():
    def loop(trainee):
        optimizer = trainee.sgd()
        for step in range(3):
            optimizer.zero_grad(set_to_none=step != 1)
            for part in range(3):
                trainee.set_sync(part != 1)
                trainee.loss(3 * step + part).backward()
            optimizer.step()

    assert_reference(mlp, loop)


@pytest.mark.parametrize("package", ["torch", "shardine"])
@on_ranks(3, transports=ON_CPU)
def test_clips_to_the_reference_norm_on_every_rank(package):
    def loop(trainee):
        utils = shardine if trainee.is_sharded and package == "shardine" else nn.utils
        norms = []
        for norm_type in (2, 1, math.inf):
            trainee.loss(0).backward()
            norms.append(
                full_of(utils.clip_grad_norm_(trainee.model.parameters(), 0.01, norm_type))
            )
        trainee.loss(1).backward()
        utils.clip_grad_value_(trainee.model.parameters(), 0.02)
        assert min(norms) > 0.01
        return norms

    def build():
        return Net(
            lambda net, x, _: net.mlp(x) * net.gain, mlp=mlp(), gain=nn.Parameter(torch.tensor(1.5))
        )

    assert_reference(build, loop)


@pytest.mark.parametrize("package", ["torch", "shardine"])
@pytest.mark.parametrize("where", ["shard", "ignored"])
@on_ranks(3)
def test_an_overflow_on_one_rank_skips_the_step_on_all(package, where):
    trainee = sharded(mlp, lambda model: shard_marked(model, ignored_params={model.head.bias}))
    optimizer = (torch.optim if package == "torch" else shardine.optim).AdamW(
        trainee.model.parameters(),
        # On an accelerator torch would batch the ignored tensor with the DTensors, and fail.
        foreach=False if package == "torch" else None,
    )
    scaler = shardine.GradScaler("cpu", init_scale=1024)
    for overflows in (False, True):
        before = copy.deepcopy(
            [
                [local(t).detach() for t in (p, *state.values())]
                for p, state in optimizer.state.items()
            ]
        )
        optimizer.zero_grad()
        scaler.scale(trainee.loss(0)).backward()
        if overflows and dist.get_rank() == 1:
            local((trainee.model.first if where == "shard" else trainee.model.head).bias.grad)[
                0
            ] = math.inf
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert len(before) == 6
    assert_close(
        [[local(t) for t in (p, *state.values())] for p, state in optimizer.state.items()],
        before,
        rtol=0,
        atol=0,
    )


@on_ranks(2)
def test_two_forwards_give_the_summed_gradient_in_two_backwards_or_one():
    def loop(trainee):
        first, second = trainee.loss(0), trainee.loss(1)
        first.backward(retain_graph=True)
        second.backward()
        (first + trainee.loss(2) + trainee.loss(3)).backward()

    assert_reference(mlp, loop)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_checkpoints_around_and_inside_units(reentrant):
    def recomputed(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    def body(net, x, _):
        x = recomputed(net.a, x.requires_grad_())
        x = recomputed(lambda x: net.a(net.own(net.b(x)).tanh()), x)
        return recomputed(net.c, net.c(x))

    def build():
        inside = Net(lambda net, x, _: recomputed(net.linear, x).tanh(), linear=nn.Linear(5, 5))
        return Net(
            body,
            a=unit(nn.Linear(5, 5)),
            b=unit(nn.Linear(5, 5)),
            c=unit(inside),
            own=nn.Linear(5, 5),
        )

    def around_all(trainee):
        trainee.mean(
            lambda rank: recomputed(trainee.model, batch(0, rank).requires_grad_()).sum()
        ).backward()

    assert_reference(build)
    assert_reference(mlp, around_all)


@on_ranks(2)
def test_two_optimizers_take_turns():
    def loop(trainee):
        parameters = list(trainee.model.parameters())
        halves = parameters[:3], parameters[3:]
        optimizers = [shardine.optim.SGD(halves[0], lr=0.1), torch.optim.SGD(halves[1], lr=0.2)]
        for step in range(4):
            for index, parameter in enumerate(parameters):
                parameter.requires_grad_(index // 3 == step % 2)
            plain_loop(trainee, optimizers[step % 2], 1)

    assert_reference(mlp, loop)


@pytest.mark.parametrize("master_weights", [False, True])
@on_ranks(2)
def test_two_optimizers_over_the_same_parameters_lose_no_write(master_weights):
    def loop(trainee):
        optimizers = [
            shardine.optim.SGD(trainee.model.parameters(), lr=lr, master_weights=master_weights)
            for lr in (0.1, 0.2)
        ]
        optimizers.append(trainee.sgd())
        for step in range(3):
            trainee.model.zero_grad()
            trainee.loss(step).backward()
            for optimizer in optimizers:
                optimizer.step()

    assert_reference(
        lambda: mlp().bfloat16() if master_weights else mlp(),
        loop,
        1e-2 if master_weights else 1e-5,
    )


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, None])
@on_ranks(1, 2)
def test_a_stale_graph_raises_autograds_error_on_every_rank(options):
    def loop(trainee):
        optimizer = (
            shardine.optim.SGD(trainee.model.parameters())
            if options is None
            else torch.optim.SGD(trainee.model.parameters(), **options)
        )
        trainee.loss(0).backward()
        stale = trainee.loss(1)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        plain_loop(trainee)

    assert_reference(mlp, loop)


@on_ranks(2)
def test_a_kept_gradient_holds_its_own_steps_values():
    def loop(trainee):
        optimizer = trainee.sgd()
        kept, copies = [], []
        for step, keep in enumerate(
            [
                lambda g: g,
                torch.detach,
                local,
                lambda g: local(g)[:],
                lambda g: local(g).numpy() if g.is_cpu else g,
                lambda g: g,
            ]
        ):
            plain_loop(trainee, optimizer, 1)
            trainee.loss(step).backward()
            kept.append(keep(trainee.model.first.weight.grad))
            copies.append(local(trainee.model.first.weight.grad).clone())
        assert_close(
            [local(torch.as_tensor(gradient)) for gradient in kept], copies, rtol=0, atol=0
        )

    assert_reference(mlp, loop)


@on_ranks(2, transports=ON_CPU)
def test_a_gradient_that_nothing_keeps_is_used_again():
    trainee = sharded(mlp)
    seen = []
    for _ in range(3):
        plain_loop(trainee, shardine.optim.AdamW(trainee.model.parameters()), 1)
        seen.append(getattr(trainee.model.first.weight.grad, "mark", False))
        trainee.model.first.weight.grad.mark = True
    assert seen == [False, True, True]


@on_ranks(3)
def test_a_deep_copy_serves_as_a_moving_average():
    def loop(trainee):
        trainee.loss(0)
        average = copy.deepcopy(trainee.model).requires_grad_(False)
        swa = torch.optim.swa_utils.AveragedModel(trainee.model)
        outputs = []
        for _ in range(3):
            plain_loop(trainee, steps=1)
            swa.update_parameters(trainee.model)
            for mean, parameter in zip(
                average.parameters(), trainee.model.parameters(), strict=True
            ):
                mean.lerp_(parameter.detach(), 0.3)
            outputs += [average(batch(9, 0)), swa(batch(9, 0))]
        return outputs

    assert_reference(mlp, loop)
    if torch.get_default_device().type != "simulated":  # which has no recurrent kernels
        assert_reference(lambda: Net(lambda net, x, _: net.rnn(x)[0], rnn=unit(nn.GRU(5, 7))), loop)


@on_ranks(2)
def test_master_weights_keep_small_updates_of_a_bfloat16_weight():
    model = shardine.fully_shard(
        Net(
            lambda net, *_: net.weight.sum(),
            weight=nn.Parameter(torch.ones(3, dtype=torch.bfloat16)),
        )
    )
    optimizer = shardine.optim.SGD(model.parameters(), lr=1e-4, master_weights=True)
    model(None).backward()
    for _ in range(1000):
        optimizer.step()
    assert model(None).item() == pytest.approx(3 * 0.9, abs=0.02)


@on_ranks(2)
def test_a_gan_with_a_gradient_penalty_trains():
    def build():
        critic = nn.Sequential(unit(nn.Linear(5, 7)), nn.ReLU(), unit(nn.Linear(7, 1)))
        return nn.ModuleDict({"generator": mlp(), "critic": critic})

    def wrap(pair):
        for model in pair.values():
            shard_marked(model)
        return pair

    def loop(trainee):
        generator, critic = trainee.model.values()

        def penalty(x):
            (slope,) = torch.autograd.grad(critic(x.requires_grad_()).sum(), x, create_graph=True)
            return (slope.norm(dim=1) - 1).square().mean()

        optimizers = [
            shardine.optim.SGD(model.parameters(), lr=0.1) for model in (critic, generator)
        ]
        for step in range(3):
            optimizers[0].zero_grad()
            slopes = trainee.mean(lambda rank, step=step: penalty(batch(step, rank)))
            trainee.mean(
                lambda rank, step=step: critic(generator(batch(step, rank)).detach()).mean()
            ).backward()
            slopes.backward()
            optimizers[0].step()
            optimizers[1].zero_grad()
            trainee.mean(
                lambda rank, step=step: -critic(generator(batch(step, rank))).mean()
            ).backward()
            optimizers[1].step()

    assert_reference(build, loop, wrap=wrap)


@on_ranks(2)
def test_a_forward_may_differentiate_itself():
    def forces(net, x, _):
        return torch.autograd.grad(net.energy(x.requires_grad_()).sum(), x, create_graph=True)[0]

    assert_reference(lambda: Net(forces, energy=mlp()))


@on_ranks(2, transports=ON_CPU)
def test_a_penalty_on_the_shards_adds_to_the_gradient():
    def loop(trainee):
        for step in range(2):
            penalty = sum(full_of(p.square().sum()) for p in trainee.model.parameters())
            (trainee.loss(step) + 0.1 * penalty).backward()

    assert_reference(mlp, loop)


@on_ranks(2)
def test_a_backward_may_select_weights_but_autograd_grad_is_refused():
    def loop(trainee):
        parameters = list(trainee.model.first.parameters())
        if trainee.is_sharded:
            with pytest.raises(RuntimeError, match="autograd.grad cannot .* of unit 'first'"):
                torch.autograd.grad(trainee.loss(0), parameters, allow_unused=True)
        trainee.loss(0).backward(inputs=parameters)
        x = batch(0, 0).requires_grad_()
        return torch.autograd.grad(trainee.model(x).sum(), x)

    assert_reference(mlp, loop)


@on_ranks(2)
def test_an_output_that_the_model_also_uses_keeps_its_place_in_the_graph():
    def body(net, x, _):
        hidden = net.first(x)
        return net.head(hidden), hidden

    def loop(trainee):
        output, hidden = trainee.model(batch(0, 0))
        hidden.retain_grad()
        hidden.register_hook(torch.neg)
        output.square().sum().backward()
        return hidden.grad

    assert_reference(lambda: Net(body, first=unit(nn.Linear(5, 7)), head=nn.Linear(7, 2)), loop)


@on_ranks(2)
def test_a_forward_may_run_its_own_backward():
    def body(net, x, _):
        for part in net.mlp(x).split(2):
            (part.square().sum() * net.share).backward(retain_graph=True)
        return x

    def loop(trainee):
        trainee.model.share = 1 / len(trainee.ranks)
        optimizer = trainee.sgd()
        for step in range(2):
            optimizer.zero_grad()
            trainee.loss(step)
            optimizer.step()

    assert_reference(lambda: Net(body, mlp=mlp()), loop)


@on_ranks(2)
def test_a_loop_may_unshard_instead_of_calling_the_root():
    def loop(trainee):
        model, optimizer = trainee.model, trainee.sgd()
        for step in range(3):
            if trainee.is_sharded:
                model.unshard()
            optimizer.zero_grad()
            trainee.mean(
                lambda rank, step=step: model.head(model.first(batch(step, rank))).sum()
            ).backward()
            optimizer.step()

    assert_reference(mlp, loop)


@pytest.mark.parametrize("transform", ["vmap", "jvp", "jacrev", "dual"])
@on_ranks(2)
def test_trains_through_a_function_transform(transform):
    def dual(model, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent

    apply = {
        "vmap": lambda model, x: torch.vmap(model)(x),
        "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,))[1],
        "jacrev": lambda model, x: torch.func.jacrev(model)(x),
        "dual": dual,
    }[transform]

    def loop(trainee):
        optimizer = trainee.sgd()
        for step in range(2):
            optimizer.zero_grad()
            trainee.mean(
                lambda rank, step=step: apply(trainee.model, batch(step, rank)).square().sum()
            ).backward()
            optimizer.step()

    assert_reference(mlp, loop)


@on_ranks(2)
def test_a_cast_that_changes_nothing_may_come_between_forward_and_backward():
    def loop(trainee):
        loss = trainee.loss(0)
        trainee.model.to(torch.get_default_device())
        loss.backward()

    assert_reference(mlp, loop)


@on_ranks(2)
def test_a_failed_backward_of_one_model_leaves_what_another_has_accumulated():
    def loop(trainee):
        trainee.set_sync(False)
        trainee.loss(0).backward()
        loss = sharded(mlp).loss(0)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        trainee.set_sync(True)
        trainee.loss(1).backward()

    assert_reference(mlp, loop)


@pytest.mark.parametrize("package", ["torch", "shardine"])
@on_ranks(2)
def test_an_optimizer_over_unsharded_weights_is_refused(package):
    model = mlp()
    make = (torch.optim if package == "torch" else shardine.optim).SGD
    shard_marked(model).unshard()
    with pytest.raises(RuntimeError, match="would never update .*Make it from the parameters"):
        plain_loop(Trainee(model), make(model.head.parameters()))


@on_ranks(2)
def test_evaluates_between_steps():
    def loop(trainee):
        outputs = []
        for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
            with mode():
                outputs.append(trainee.model.eval()(batch(9, 0)).clone())
            trainee.model.train()
            plain_loop(trainee)
        return outputs

    assert_reference(mlp, loop)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("when", ["forward", "backward"])
@on_ranks(3)
def test_an_error_on_one_rank_reaches_all_and_training_can_go_on(fault, when):
    def loop(trainee: Trainee):
        def fail(*_):
            raise fault("planted")

        if trainee.is_sharded:
            second = trainee.model.second
            register = (
                second.register_forward_hook
                if when == "forward"
                else second.register_full_backward_hook
            )
            is_culprit = dist.get_rank() == 1
            with (
                register(fail if is_culprit else lambda *_: None),
                pytest.raises(
                    fault if is_culprit else RuntimeError,
                    match="planted" if is_culprit else f"rank 1 failed in .*{when}.*unit 'second'",
                ),
            ):
                trainee.loss(0).backward()
            trainee.model.reset_iter_state()
        plain_loop(trainee)

    assert_reference(mlp, loop)
