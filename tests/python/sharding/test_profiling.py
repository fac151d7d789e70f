"""Seeing where time goes: traces, the summary, and the plan."""

import json
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.profiler import profile

import shardine
from ranks import ON_CPU, on_ranks, run_ranks
from shardine._command import main

WIDTH, LAYERS = 512, 6


def new_step(strategy="full", **options):
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH)) for _ in range(LAYERS))
    model = nn.Sequential(*blocks, nn.Linear(WIDTH, WIDTH))  # the last is the root's
    optimizer = shardine.optim.AdamW(shardine.shard(model, strategy, **options).parameters())

    def step():
        model(torch.ones(2, WIDTH)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step


@on_ranks(2)
def test_a_trace_names_each_unit():
    step = new_step()
    with profile() as trace:
        step()
    names = {event.name for event in trace.events()}
    for unit in range(LAYERS):
        assert {f"shardine::gather {unit}", f"shardine::reduce {unit}"} <= names
    assert {"shardine::step AdamW", "shardine::check backward"} <= names


@on_ranks(2, transports=ON_CPU)
def test_a_trace_and_the_summary_show_a_wait_for_a_late_rank():
    step, before = new_step(), shardine.summary()
    with profile() as trace:
        dist.barrier()
        if dist.get_rank() == 1:
            torch.ones(1000, 1000).matrix_power(16)
        step()
    if dist.get_rank() == 0:
        assert any(event.name.startswith("shardine::wait ") for event in trace.events())
        assert (shardine.summary() - before).wait_seconds > 0


@on_ranks(1, 2)
def test_the_summary_counts_passes_and_steps():
    step, before = new_step(), shardine.summary()
    for _ in range(3):
        step()
    spent = shardine.summary() - before
    assert (spent.forwards, spent.backwards, spent.steps) == (3, 3, 3)
    assert (spent.bytes_sent > 0) == (dist.get_world_size() > 1)
    assert all(word in str(spent) for word in ("gather", "reduce", "step", "wait", "memory"))


@on_ranks(1, transports=["shared"])
def test_the_summary_sees_memory():
    before = shardine.summary().host_bytes
    taken = torch.ones(50_000_000)
    assert shardine.summary().host_bytes - before == pytest.approx(taken.nbytes, rel=0.05)


@on_ranks(2, transports=["shared"])
def test_a_gradient_travels_before_its_units_backward_ends():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    shardine.fully_shard(model)
    model(torch.ones(WIDTH)).sum().backward()
    sent = []

    def watch(_, __, output):
        output.register_hook(lambda _: sent.append(shardine.summary().bytes_sent))

    model[0].register_forward_hook(watch)
    loss = model(torch.ones(WIDTH)).sum()
    before = shardine.summary().bytes_sent
    loss.backward()
    assert sent[0] - before >= WIDTH * WIDTH * 4 / 2


def plan(capsys, *arguments):
    assert main(["plan", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)["strategies"]


def test_the_plan_counts_small_state_and_no_kept_gradient(capsys):
    def bytes_each(*flags):
        return plan(capsys, "1B", "--ranks", 1, *flags)["full"]["shard_bytes"] / 1e9

    small = ("--stochastic-rounding", "--state-dtype", "int8")
    assert (bytes_each(), bytes_each("--state-dtype", "bf16")) == (16, 12)
    assert bytes_each(*small) == pytest.approx(6.03, abs=0.01)
    assert 4.03 <= bytes_each(*small, "--step-in-backward") < 4.2


def check_traffic(planned):
    for strategy, row in planned.items():
        options = {}
        if strategy == "hybrid":
            strategy, options = "full", {"mesh": init_device_mesh("cpu", (2, 2))}
        step = new_step(strategy, **options)
        step()  # without the last model, it learns another schedule
        before = shardine.summary()
        with profile() as trace:
            step()
        sent = (shardine.summary() - before).bytes_sent
        assert sent == pytest.approx(row["sent_bytes"], rel=0.02), (strategy, sent, row)
        if os.environ.get("SHARDINE_COLLECTIVES") == "native":
            calls = [
                event.name
                for event in trace.events()
                if event.name == "gloo:send" or event.name.startswith("c10d::")
            ]
            assert len(calls) == row["messages"], (strategy, calls, row)


@pytest.mark.parametrize(
    ("ranks", "hosts", "transport"),
    [(2, 1, "shared"), (4, 1, "shared"), (2, 1, "gloo"), (4, 2, "gloo"), (4, 2, "native")],
)
def test_the_plan_foretells_the_bytes_of_each_strategy(capsys, ranks, hosts, transport):
    flags = ["--ranks", ranks, "--hosts", hosts, "--units", LAYERS + 1]
    flags += ["--no-shared-memory"] * (transport != "shared")
    planned = plan(capsys, (LAYERS + 1) * WIDTH * (WIDTH + 1), *flags)
    assert len(planned) == 3 + hosts
    run_ranks(check_traffic, {"planned": planned}, ranks, transport)


def test_the_plan_follows_the_zero_papers_arithmetic(capsys):
    """16 bytes a parameter with Adam, and 2 or 3 times the model's size in traffic."""
    rows = plan(capsys, "1B", "--ranks", 100, "--hosts", 100, "--units", 1000, "--bandwidth", 8)
    assert rows["ddp"]["shard_bytes"] == 16e9
    assert rows["full"]["shard_bytes"] == 16e7
    assert rows["ddp"]["link_seconds"] == pytest.approx(2 * 4, rel=0.02)
    assert rows["full"]["link_seconds"] == pytest.approx(3 * 4, rel=0.02)


def test_the_plan_prints_a_table(capsys):
    assert main(["plan", "7B", "--ranks", "16", "--hosts", "2"]) == 0
    first_words = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line}
    assert {"ddp", "zero1", "zero2", "full", "hybrid"} <= first_words


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("many --ranks 2", "expected 124M"),
        ("nan --ranks 2", "parameters must be"),
        ("1B --ranks 3 --hosts 2", "multiple of hosts"),
        ("1B --ranks 0", "multiple of hosts"),
        ("1B --ranks 2 --bandwidth 0", "bandwidth"),
    ],
)
def test_the_plan_refuses_a_job_that_cannot_be(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("recompute", [False, True])
def test_the_plan_counts_what_a_block_saves(recompute, capsys):
    layer = torch.nn.TransformerEncoderLayer(
        128, 2, 512, 0, "gelu", batch_first=True, norm_first=True
    )
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    x = torch.randn(1, 256, 128, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x)
    for parameter in layer.parameters():
        saved.pop(parameter.data_ptr(), None)
    block = sum(storage.nbytes() for storage in saved.values())
    flags = ["--units=11", "--tokens=256", "--width=128", *["--recompute"] * recompute]
    assert main(["plan", "--json", "2M", "--ranks=2", *flags]) == 0
    planned = json.loads(capsys.readouterr().out)["strategies"]["full"]["activation_bytes"]
    assert planned == pytest.approx(10 * x.nbytes + block if recompute else 10 * block, 0.1)
