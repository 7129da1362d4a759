"""The monitors in a plain loop, in Fabric or in Accelerate."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..monitors import (
    Census,
    Length,
    Monitor,
    Run,
    Watch,
    checked_data,
    checked_monitors,
    load_states,
    states_of,
)
from ..objective import Ranks, batch_size, loss_of_a_batch
from ..optim import is_distributed
from ..support.validation import base_named, count, flag
from .unwrapping import bare_model, bare_optimizer


class _Loop(Run):
    """The user computes the loss out of our sight, and expects a due point from the same call."""

    is_checkable = can_wait = False
    taken = 0
    batch_size: int | None = None

    def __init__(
        self, model: nn.Module, ranks: Ranks, optimizers: list, writer: Any, steps: int | None
    ) -> None:
        self.model, self.ranks, self._writer, self._steps = model, ranks, writer, steps
        self._optimizers = [bare_optimizer(each) for each in optimizers]
        self.loss_of: Callable[[Any], Tensor] | None = None

    @property
    def step(self) -> int:
        return self.taken

    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return self._optimizers

    def length(self) -> Length:
        return Length(self._steps)

    def census(self) -> Census:
        return Census(batch_size=self.batch_size)

    def loss(self, batch: Any, index: int) -> Any:
        assert self.loss_of is not None
        return self.loss_of(batch)

    def write(self, metrics: dict[str, float], position: int) -> None:
        self.write_to_boards(metrics, position)
        if callable(self._writer):
            self._writer(dict(metrics), position)

    def boards(self) -> list[tuple[Any, str]]:
        is_board = hasattr(self._writer, "add_scalar") and not self.ranks.index
        return [(self._writer, "")] if is_board else []


class Tracker:
    """Runs monitors in a training loop of your own, also under Fabric or Accelerate.

    The first point is that of the weights before the first step. It is written once there is a
    sample to measure it on. For a last point, call ``measure`` after the loop.

    Args:
        model: The model that is trained. It may be wrapped for DDP, Fabric or ``torch.compile``.
        monitors: Such as ``[HessianTraceMonitor(), SpectrumMonitor()]``.
        data: What to measure on: a ``DataLoader``, a list of batches or one batch. By default,
            copies of the first batches that are given to ``step``.
        criterion: ``criterion(model(input), target)``, for ``(input, target)`` batches.
        loss_fn: ``loss_fn(model, batch)``, for anything else. Give the loss that you train on.
        optimizer: The optimizer, or a list if there are several. It is only read: for the weights
            to measure, for its noise, and for the stability limits.
        writer: A TensorBoard ``SummaryWriter``, which gets the dashboard too, or any function of
            ``(metrics, step)``.
        steps: The planned number of steps, to which the default budgets are sized.
        distributed: Whether all ranks make a ``Tracker``, call it together, and get one result. By
            default they do if there is a process group. Pass ``False`` to track on one rank alone.

    >>> import labelnoise_torch as ln
    >>> model, batch = nn.Linear(1, 1, bias=False), (torch.tensor([[1.0], [3.0]]), torch.ones(2, 1))
    >>> tracker = Tracker(model, [ln.HessianTraceMonitor(1)], criterion=nn.MSELoss())
    >>> tracker.step(batch)["curvature/trace"]
    10.0
    """

    def __init__(
        self,
        model: nn.Module,
        monitors: Sequence[Monitor],
        *,
        data: Any = None,
        criterion: Callable[[Any, Any], Tensor] | None = None,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        writer: Any = None,
        steps: int | None = None,
        distributed: bool | None = None,
    ) -> None:
        model, self._monitors = bare_model(model), checked_monitors(monitors)
        if not self._monitors:
            raise ValueError("monitors is empty. Pass, for instance, [HessianTraceMonitor()].")
        if not (writer is None or callable(writer) or hasattr(writer, "add_scalar")):
            raise TypeError(
                "writer must be a SummaryWriter or a function of (metrics, step), got "
                f"{type(writer).__name__}. For a Lightning logger, pass its log_metrics."
            )
        is_together = is_distributed() if distributed is None else flag("distributed", distributed)
        ranks = Ranks(next(model.parameters()).device if is_together else None)
        steps = None if steps is None else count("steps", steps)
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        optimizers = [each for each in given if each is not None]
        self._loop = loop = _Loop(model, ranks, optimizers, writer, steps)
        wanted = max((monitor._examples or 0 for monitor in self._monitors), default=0)
        loop.data, loop.has_criterion = checked_data(data, wanted or None), criterion is not None
        loop.losses = [each for each in (criterion, loss_fn) if each is not None]
        if any(monitor._loss_fn is None for monitor in self._monitors):
            loop.loss_of = loss_of_a_batch(model, criterion, loss_fn)
        self._accelerated: Any = next(
            (o for o in optimizers if base_named(o, "AcceleratedOptimizer")), None
        )
        self._follows_steps = any(monitor._follows_steps for monitor in self._monitors)
        self._needs_batches = data is None and any(m._data is None for m in self._monitors)
        self._backward_passes, self._batches = Counter[int](), 0
        for monitor in self._monitors:
            monitor._reset()
        self._begin()
        self._hook_into(loop)

    def _begin(self) -> None:
        self._watch = Watch(self._loop, self._monitors)
        self._watch.mark_start()
        self._has_stepped = False

    def _hook_into(self, loop: _Loop) -> None:
        """The hooks only read, and go when the tracker does."""
        own = weakref.proxy(self)
        handles = [
            optimizer.register_step_pre_hook(lambda *_: own._before_step())
            for optimizer in loop.optimizers()
            if hasattr(optimizer, "_optimizer_step_pre_hooks")
        ]
        if self._follows_steps:
            for place, weight in enumerate(loop.weights()):
                count_pass = partial(Tracker._count_pass, own, place)
                handles.append(weight.register_post_accumulate_grad_hook(count_pass))
        for handle in handles:
            weakref.finalize(self, handle.remove)

    def _count_pass(self, place: int, _: Tensor) -> None:
        """For each weight, as a pass need not reach them all."""
        self._backward_passes[place] += 1

    def _before_step(self) -> None:
        if not self._has_stepped:
            self._watch.mark_start()  # weights may have been loaded since the tracker was made
            self._has_stepped = True
        self._watch.before_step()

    def step(self, batch: Any = None) -> dict[str, float]:
        """Call this after ``optimizer.step()``. It measures what is due, and returns those metrics.

        Args:
            batch: The batch of this step. It is needed unless there is ``data``.
        """
        if batch is None and (self._follows_steps or (self._needs_batches and not self._batches)):
            raise ValueError(
                "The monitors take their sample, and LimitMonitor its batch size, from the batches "
                "that you train on. Call tracker.step(batch), or give the Tracker data=."
            )
        watch, self._has_stepped = self._watch, True
        if batch is not None:
            watch.before_batch(batch, self._batches)
            self._batches += 1
            self._loop.batch_size = self._loop.batch_size or batch_size(batch)
        watch.after_batch()
        if self._follows_steps:
            watch.count_examples(batch, max(self._backward_passes.values(), default=0))
            self._backward_passes.clear()
        if self._accelerated is not None and not self._accelerated.gradient_state.sync_gradients:
            return {}  # Accelerate is accumulating, and has taken no step
        self._loop.taken += 1
        return watch.after_step()

    def measure(self) -> dict[str, float]:
        """Measure with every monitor now, and return the metrics."""
        if self._needs_batches and not self._batches:
            raise ValueError(
                "There is nothing to measure on yet. Call tracker.step(batch) first, or give the "
                "Tracker data=."
            )
        if not self._has_stepped:
            self._watch.after_batch()
        return self._watch.measure(self._monitors, again=True)

    def __getstate__(self) -> Any:
        raise TypeError("A Tracker cannot be copied or pickled. Save tracker.state_dict().")

    def state_dict(self) -> dict[str, Any]:
        """The step and the state of each monitor. It holds no training data."""
        return states_of(self._monitors, self._loop.taken)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved step. Load the model first. On an error, nothing changes.

        Args:
            state: What ``state_dict()`` returned.
        """
        self._loop.taken, self._batches = load_states(self._monitors, state), 0
        self._begin()
