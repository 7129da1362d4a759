"""A stand-in for the clock, which only a loss moves. So no test judges real time."""

import time

import pytest

from ..spy import Spy


class Clock(Spy):
    now = 0.0

    def charged(self, outputs, forward, backward=0.0):
        """The ``outputs``, for which each pass takes so many seconds."""

        def on_backward(_):
            self.now += backward

        self.now += forward
        if outputs.requires_grad:
            outputs.register_hook(on_backward)
        return outputs


Clock.__module__ = Spy.__module__


@pytest.fixture
def clock(monkeypatch):
    own = Clock()

    def read():
        own.now += 1e-7  # nothing takes no time at all
        return own.now

    monkeypatch.setattr(time, "perf_counter", read)
    return own
