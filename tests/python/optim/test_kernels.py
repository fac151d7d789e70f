"""What runs in a step, and how it scales."""

import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.profiler import profile
from torch.testing import assert_close

import shardine
from optimizers import every_optimizer, new_parameters, ours, set_gradients, take_steps, theirs
from programs import run


def profiled_step(optimizer):
    take_steps(optimizer, [0, 1])
    with profile(profile_memory=True, record_shapes=True) as recording:
        optimizer.step()
    return recording.events()


def operations(events):
    return {event.name for event in events if event.name.startswith("aten::")} - {"aten::from_blob"}


@every_optimizer
def test_the_default_on_a_real_module_runs_no_tensor_operation(name):
    def model():
        return torch.nn.TransformerEncoderLayer(64, 4, 256)

    optimizer = ours(name, model().parameters())
    events = profiled_step(optimizer)
    assert optimizer.implementation == "fused"
    assert not operations(events)
    assert sum(abs(event.cpu_memory_usage) for event in events) == 0

    # The norm is a scalar tensor, since on an accelerator it must stay there.
    clipped = profiled_step(ours(name, model().parameters(), max_grad_norm=1.0))
    assert not any(shape for event in clipped for shape in event.input_shapes)
    assert max(event.cpu_memory_usage for event in clipped) <= 64

    assert "aten::_foreach_sub" in operations(
        profiled_step(ours(name, model().parameters(), foreach=True))
    )
    looped = operations(profiled_step(ours(name, model().parameters(), foreach=False)))
    assert "aten::sub" in looped
    assert not any("foreach" in operation for operation in looped)


@every_optimizer
def test_the_number_of_threads_changes_no_bit(name):
    results = []
    threads = torch.get_num_threads()
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(new_parameters(shapes=[(100_003,), (7,), (301, 211)]))
        take_steps(ours(name, results[-1]), range(2))
    torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


def test_every_instruction_set_ends_on_the_same_bits():
    program = """
import hashlib, torch, shardine
from optimizers import NAMES, ours, take_steps
digest = hashlib.sha256()
for name in NAMES:
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        weight = (torch.arange(1043) / 512 - 1).to(dtype)
        optimizer = ours(name, [weight], lr=0.1, max_grad_norm=3.0)
        for step in range(7):
            weight.grad = ((torch.arange(1043) * (step + 5) % 17 - 8.5) / 4).to(dtype)
            optimizer.step()
        digest.update(bytes(weight.view(torch.uint8).tolist()))
print(shardine._C.instruction_set(), digest.hexdigest())
"""
    best = shardine._C.instruction_set()
    capabilities = ["DEFAULT", "AVX2", "AVX512"]
    digests = set()
    for capability in capabilities[: capabilities.index(best) + 1]:
        status, out, err = run(
            sys.executable, "-c", program, ATEN_CPU_CAPABILITY=capability.lower()
        )
        assert status == 0, err
        assert out.split()[0] == capability
        digests.add(out.split()[1])
    assert len(digests) == 1


def test_parameters_that_share_memory_lose_no_update():
    memory = torch.zeros(1_000_000)
    parameters = [memory[:], memory[:]]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = shardine.optim.SGD(parameters, lr=1)
    for _ in range(50):
        optimizer.step()
    assert torch.equal(memory, torch.full_like(memory, -100))


def test_reads_expanded_conjugate_and_wider_gradients():
    actual, expected = (
        new_parameters(torch.complex64, [(3, 4)]) + new_parameters(torch.bfloat16, [(5,)])
        for _ in range(2)
    )
    actual[0].grad = torch.tensor([1 + 2j]).expand(3, 4).conj()
    actual[1].grad_dtype = None
    actual[1].grad = torch.full((5,), 0.5, dtype=torch.float64)
    expected[0].grad, expected[1].grad = (
        torch.full((3, 4), 1 - 2j),
        torch.full((5,), 0.5).bfloat16(),
    )
    ours("SGD", actual, lr=0.5).step()
    theirs("SGD", expected, lr=0.5).step()
    assert_close(actual, expected)


def test_reads_a_gradient_that_has_no_memory_or_an_odd_dtype():
    zeros, narrow = new_parameters(shapes=[(3000,), (3000,)])
    zeros.sgn().sum().backward()
    narrow.grad_dtype = None
    narrow.grad = torch.ones(3000).to(torch.float8_e5m2)
    expected = [zeros.detach().clone(), narrow.detach() - 0.5]
    assert shardine.clip_grad_norm_(zeros, 1) == 0
    ours("SGD", [zeros, narrow], lr=0.5).step()
    assert_close([zeros, narrow], expected)


def test_steps_fake_tensors():
    with torch._subclasses.FakeTensorMode():
        weight = torch.ones(3, requires_grad=True)
        weight.grad = torch.ones(3)
        optimizer = shardine.optim.Adam([weight])
        optimizer.step()
    assert optimizer.state[weight]["exp_avg"].shape == (3,)


def test_another_thread_may_drop_the_gradients_during_a_step():
    weight = torch.zeros(10_000_000, requires_grad=True)
    optimizer = shardine.optim.SGD([weight], lr=1)

    def drop():
        # torch lets go of the GIL as it frees a tensor. That must not happen inside the assignment,
        # or any reader of .grad finds one that is half gone.
        held, weight.grad = weight.grad, None
        del held

    for _ in range(10):
        weight.grad = torch.ones_like(weight)
        dropper = threading.Timer(0.001, drop)
        dropper.start()
        optimizer.step()
        dropper.join()
    assert weight.min() == weight.max()


def test_a_step_makes_an_older_graph_stale():
    (weight,) = new_parameters(shapes=[(3,)])
    loss = weight.square().sum()
    set_gradients([weight], 0)
    shardine.optim.Adam([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def available_gigabytes():
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) / 1e6


@pytest.mark.skipif(available_gigabytes() < 8, reason="it needs 8 GB of memory")
def test_steps_more_than_two_to_the_31_elements():
    size = 2**31 + 21
    weight = torch.ones(size, dtype=torch.bfloat16)
    # The weight is its own gradient, which halves the memory that this test takes.
    weight.grad = weight.detach()
    weight[-1] = 4
    optimizer = shardine.optim.SGD([weight], lr=0.5, max_grad_norm=1e9)
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(size**0.5)
    assert [value.item() for value in weight[:-1].aminmax()] == [0.5, 0.5]
    assert weight[-1] == 2
