"""The accelerator's kernels give the bits of the CPU's."""

import os
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import accelerator
import shardine
from optimizers import NAMES, ours
from ranks import ON_ACCELERATOR, on_ranks

# Nothing, less than a vector, a tail, exactly a block, and three blocks with a tail.
SIZES = [0, 1, 7, 1027, 16384, 2 * 16384 + 5]


def results(name, device, dtype, **options):
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape):
        values = torch.randn(
            shape,
            generator=generator,
            device="cpu",
            dtype=torch.complex128 if dtype.is_complex else torch.float64,
        )
        return values.to(dtype).to(device)

    parameters = [drawn(size) for size in SIZES]
    parameters += [
        drawn(40)[1:],
        drawn(),
        drawn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    ]
    optimizer = ours(name, parameters, lr=0.01, **options)
    for step in range(3):
        for parameter in parameters:
            parameter.grad = drawn(*parameter.shape)
        if step == 2:
            parameters[2].fill_(1)  # behind its master's back
        optimizer.step()
    state = [{key: value.cpu() for key, value in each.items()} for each in optimizer.state.values()]
    return optimizer.implementation, [parameter.cpu() for parameter in parameters], state


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"max_grad_norm": 0.5, "maximize": True}),
        (torch.float64, {}),
        (torch.complex64, {}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.bfloat16, {}),
        (torch.float16, {"master_weights": True}),
        (torch.float16, {}),
    ],
    ids=str,
)
@on_ranks(1, transports=ON_ACCELERATOR)
def test_every_rule_ends_on_the_same_bits_as_on_the_cpu(dtype, options):
    for name in NAMES:
        implementation, *actual = results(name, accelerator.DEVICE, dtype, **options)
        assert implementation == "fused"
        assert_close(
            actual,
            results(name, "cpu", dtype, **options)[1:],
            rtol=0,
            atol=0,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


@on_ranks(1, transports=ON_ACCELERATOR)
def test_each_group_is_clipped_to_its_own_norm():
    limits = [1.0, None, 2.5]
    parameters = [torch.zeros(3) for _ in limits]
    for parameter in parameters:
        parameter.grad = torch.full((3,), 10.0)

    def stepped(parameters):
        groups = [
            {"params": [p], "max_grad_norm": n} for p, n in zip(parameters, limits, strict=True)
        ]
        shardine.optim.SGD(groups, lr=1).step()
        return [parameter.cpu() for parameter in parameters]

    on_host = [parameter.cpu() for parameter in parameters]
    for parameter in on_host:
        parameter.grad = torch.full((3,), 10.0, device="cpu")
    actual = stepped(parameters)
    assert_close(actual, stepped(on_host))
    assert_close(actual[2], 2.5 * actual[0])


@on_ranks(1, transports=ON_ACCELERATOR)
def test_atens_path_clips_on_the_device_and_agrees():
    for name in NAMES:
        implementation, *actual = results(
            name, accelerator.DEVICE, torch.float32, foreach=True, max_grad_norm=0.5
        )
        assert implementation == "foreach"
        assert_close(actual, results(name, "cpu", torch.float32, max_grad_norm=0.5)[1:])


@on_ranks(1, transports=ON_ACCELERATOR)
def test_parameters_that_overlap_or_have_gaps_are_updated_too():
    memory = torch.zeros(3, 4)
    parameters = [memory[0], memory[0, 1:], memory[:, 3]]
    for parameter in parameters:
        parameter.grad = torch.ones(parameter.shape)
    optimizer = shardine.optim.SGD(parameters, lr=1)
    optimizer.step()
    assert memory.tolist() == [[-1, -2, -2, -3], [0, 0, 0, -1], [0, 0, 0, -1]]
    assert optimizer.implementation == "foreach"


@on_ranks(1, transports=ON_ACCELERATOR)
def test_the_norm_kernel_sums_in_double():
    parameters = [
        torch.zeros(size, dtype=dtype)
        for size in SIZES
        for dtype in (torch.float64, torch.float32, torch.bfloat16)
    ]
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape).to(parameter.dtype) * 1e25
    expected = torch.cat([parameter.grad.cpu().double() for parameter in parameters]).norm()
    assert_close(shardine.clip_grad_norm_(parameters, 1.0).cpu(), expected, rtol=1e-13, atol=0)
    assert_close(shardine.clip_grad_norm_(parameters, 2.0).item(), 1.0, rtol=1e-2, atol=0)


@accelerator.only_simulated
@on_ranks(1, transports=ON_ACCELERATOR)
def test_a_device_that_cannot_run_the_kernels_takes_atens_path_and_says_so_once():
    accelerator.library.simulated_refuse_kernels(b"the driver is too old.")
    with Path("errors").open("w") as file:
        os.dup2(file.fileno(), 2)
    implementation, *actual = results("AdamW", accelerator.DEVICE, torch.float32, max_grad_norm=0.5)
    assert implementation == "foreach"
    assert_close(actual, results("AdamW", "cpu", torch.float32, max_grad_norm=0.5)[1:])
    (line,) = Path("errors").read_text().splitlines()
    assert "simulated:1 cannot run Shardine's kernels" in line
    assert line.endswith("the driver is too old.")
