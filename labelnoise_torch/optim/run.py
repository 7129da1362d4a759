"""The state of a noisy run, and the step that advances it."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..noise import LabelNoise, Noise, active, check_noise
from .clock import effective_lr
from .gradients import add_gradient_noise, is_sharded, refuse_unservable
from .labels import LabelChannel
from .record import Record, describe, is_storable, rebuild
from .streams import Streams


class NoisyRun:
    """All that the wrapper can change.

    Lightning runs the wrapper's methods on a proxy, where attribute writes are lost, so the
    wrapper itself holds nothing but a reference to this.
    """

    def __init__(self, inner: torch.optim.Optimizer, noise: Noise | None, seed: int) -> None:
        self.inner = inner
        self.streams = Streams(seed)
        self.labels = LabelChannel(self.streams)
        self.is_attached = False
        self.is_recorded = True  # whether state_dict() includes this run
        self.elapsed: float | Tensor = 0.0  # NaN once a step has had no slow time
        self.noise: Noise | None = None
        self.set_noise(noise)
        self.initial_noise = describe(noise)

    def trainable(self) -> list[Tensor]:
        return [p for group in self.inner.param_groups for p in group["params"] if p.requires_grad]

    def set_noise(self, noise: Noise | None) -> None:
        effective = active(check_noise(noise))
        if effective is not None and not isinstance(effective, LabelNoise):
            refuse_unservable(effective, self.inner, self.trainable())
        self.noise = noise

    @property
    def slow_time(self) -> float | None:
        rate, elapsed = effective_lr(self.inner), float(self.elapsed)
        return None if rate is None or math.isnan(elapsed + float(rate)) else elapsed

    def step(self, closure: Callable[[], Any] | None, **kwargs: Any) -> Any:
        if closure is None:
            if self._is_state_probe():
                return self.inner.step(**kwargs)
            self._finish_gradient()
            loss = self.inner.step(**kwargs)
        else:
            draws_before = self.streams.label_draws

            def noisy_closure() -> Any:
                # A line search calls this again, and must see the same labels.
                self.streams.label_draws = draws_before
                loss = closure()
                self._finish_gradient()
                return loss

            loss = self.inner.step(noisy_closure, **kwargs)
        rate = effective_lr(self.inner)
        self.elapsed = self.elapsed + (math.nan if rate is None else rate**2)
        self.streams.advance()
        self.labels.reached = False
        return loss

    def _is_state_probe(self) -> bool:
        """``torch.distributed.checkpoint`` makes an empty state exist by a step at rate zero."""
        groups = self.inner.param_groups
        if self.inner.state or self.labels.reached:
            return False
        rates = [group.get("lr", 1.0) for group in groups]
        would_wait = any(isinstance(rate, Tensor) and not rate.is_cpu for rate in rates)
        return (not would_wait or is_sharded(groups[0]["params"][0])) and not any(rates)

    def _finish_gradient(self) -> None:
        noise = active(self.noise)
        if noise is None:
            return
        groups = self.inner.param_groups
        if all(p.grad is None for group in groups for p in group["params"]):
            return  # a skipped batch
        if isinstance(noise, LabelNoise):
            self.labels.confirm(noise)
        else:
            add_gradient_noise(noise, self.trainable(), self.streams)

    def record(self) -> Record:
        streams, elapsed = self.streams, float(self.elapsed)
        return Record(
            seed=streams.seed,
            step=streams.step,
            label_draws=streams.label_draws,
            slow_time=None if math.isnan(elapsed) else elapsed,
            initial_noise=self.initial_noise,
            noise=describe(self.noise),
        )

    def restore(self, record: Record) -> None:
        """Take up a run. Its noise returns only if this one was set up as that one began."""
        self.streams.seed, self.streams.step = record.seed, record.step
        self.streams.label_draws = record.label_draws
        self.elapsed = math.nan if record.slow_time is None else record.slow_time
        if not describe(self.noise) == record.initial_noise != record.noise:
            return
        if is_storable(record.noise):
            self.noise = rebuild(record.noise)
        else:
            warnings.warn(
                "The saved run had switched to a CovarianceNoise, which a checkpoint cannot hold. "
                "Assign it to optimizer.noise again.",
                stacklevel=3,
            )
