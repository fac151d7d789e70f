"""Stage 3: does anything depend on timing?"""

import functools

import torch
from torch.testing import assert_close

import card
import shardine
from results_jobs import RULES, edits, stepped
from small_gpt import BFLOAT16, OFFLOAD, RANK, batch, loss_of, sharded, trained


def no_host_sync():
    for options in ({}, BFLOAT16):
        model, tokens = sharded(**options), batch(0, RANK)
        optimizer = shardine.optim.AdamW(model.parameters(), max_grad_norm=1.0)
        step = functools.partial(_step, model, optimizer, tokens)
        step()
        step()
        with card.forbidding_host_syncs():
            step()
        # The first time, the allocators grow for a host that is so far ahead.
        runs_ahead = [_runs_ahead(model, tokens) for _ in range(2)]
        assert runs_ahead[-1], "the host waited for the device in a forward or backward"


def _runs_ahead(model, tokens):
    """Of a device that is busy for a second or two."""
    card.delay_current_stream(3_000_000_000)
    woken = torch.accelerator.current_stream().record_event()
    loss_of(model, tokens).backward()
    is_ahead = not woken.query()
    model.zero_grad()
    card.module.synchronize()
    return is_ahead


def _step(model, optimizer, tokens):
    for is_last in (False, True):
        model.set_requires_gradient_sync(is_last)
        loss_of(model, tokens).backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        model(tokens[0])


def _delay_at_each_block(model, stream_of):
    def delay(*_):
        with stream_of():
            card.delay_current_stream()

    for block in model.blocks:
        block.up.register_forward_pre_hook(delay)
        block.up.register_full_backward_pre_hook(delay)


def _run_on_side_stream(block):
    """As a model does that has streams of its own."""
    side = torch.Stream(card.DEVICE)

    class OnSide(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.up = block, block.up

        def forward(self, x):
            main = torch.accelerator.current_stream()
            side.wait_stream(main)
            x.record_stream(side)
            with side:
                y = self.block(x)
            main.wait_stream(side)
            y.record_stream(main)
            return y

    return OnSide()


def delays():
    """One stream at a time is made to lag. A missing wait would change the result."""
    for options in (BFLOAT16, OFFLOAD):
        expected = list(trained(sharded(**options)).values())
        for role in ("gather", "reduce", "copy", "compute", "a side stream"):
            print(role, options)
            model = sharded(**options)
            if role == "a side stream":
                model.blocks[1] = _run_on_side_stream(model.blocks[1])
            _delay_at_each_block(model, functools.partial(_stream_of, model, role))
            assert_close(list(trained(model).values()), expected, rtol=0, atol=1e-6)


def _stream_of(model, role):
    own = dict(zip(("gather", "reduce", "copy"), model._shardine.core.streams, strict=True))
    return own.get(role, torch.accelerator.current_stream())


def norm_kernel():
    """The only one that uses shared memory."""
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        stepped(shardine.optim, "SGD", card.DEVICE, dtype, max_grad_norm=0.5)


def every_kernel():
    for name in RULES:
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
            for has_masters in {False, dtype.itemsize == 2}:
                stepped(shardine.optim, name, card.DEVICE, dtype, master_weights=has_masters)
    norm_kernel()
    edits()
