"""Raises KeyboardInterrupt at a chosen line of whatever Python code runs, as Ctrl-C would."""

import sys

import torch

from shardine import _groups
from shardine._compat.dispatch import EnableTorchFunction


class Interrupt:
    """Raises at the line, or bytecode, with this number. Without a number it only counts them."""

    def __init__(self, at=None, *, by_opcode=False):
        self.at, self.by_opcode = at, by_opcode
        self.count = 0
        self.place = None

    def _trace(self, frame, event, _):
        frame.f_trace_opcodes = self.by_opcode
        if event == ("opcode" if self.by_opcode else "line"):
            self.count += 1
            if self.count - 1 == self.at:
                self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                raise KeyboardInterrupt
        return self._trace

    def run(self, action):
        """Returns the error that ended it, if any."""
        try:
            # It restores the state that an interrupt at the end of a `with` may leave.
            with EnableTorchFunction():
                try:
                    sys.settrace(self._trace)
                    action()
                finally:
                    sys.settrace(None)
        except (KeyboardInterrupt, Exception) as error:
            return error.with_traceback(None)
        finally:
            # An interrupt at the end of a `with torch.no_grad()` leaves it on, in any program.
            torch.set_grad_enabled(True)
        return None


def await_other_ranks(mesh=None):
    """A rank that is still in a collective call raises there, and then comes here too."""
    group = _groups.world() if mesh is None else _groups.group_of(mesh)
    for _ in range(100):
        try:
            group.agree("test", "the end of an interrupted action", None)
        except RuntimeError as error:
            last_error = error
        else:
            return
    raise last_error
