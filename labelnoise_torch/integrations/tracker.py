"""The monitors in a plain loop, in Fabric or in Accelerate."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..monitors import (
    LoaderInfo,
    MonitorRunner,
    PublicMonitor,
    Run,
    RunLength,
    bare_model,
    bare_optimizer,
    checked_data,
    checked_monitors,
    load_states,
    monitor_of,
    states_of,
)
from ..objective import Ranks, batch_size, loss_of_a_batch
from ..optim import is_distributed
from ..support.validation import base_named, count, flag


class _LoopRun(Run):
    """A loop of the user's. We never see its real loss, so no replay can be checked, and ``step``
    returns a point that is due, so none can wait."""

    is_checkable = can_wait = False
    advice_for_a_minimiser = (
        "give the Tracker a NoisyOptimizer with LabelNoise(flip=0.1) as its optimizer=, or pass "
        "label_smoothing= to the loss"
    )
    steps_taken = 0
    batch_size: int | None = None

    def __init__(
        self, model: nn.Module, ranks: Ranks, optimizers: list, writer: Any, steps: int | None
    ) -> None:
        self.model, self.ranks, self._writer, self._steps = model, ranks, writer, steps
        self._optimizers = [bare_optimizer(each) for each in optimizers]
        self.loss_of: Callable[[Any], Tensor] | None = None

    @property
    def step(self) -> int:
        return self.steps_taken

    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return self._optimizers

    def length(self) -> RunLength:
        return RunLength(self._steps)

    def loader_info(self) -> LoaderInfo:
        return LoaderInfo(batch_size=self.batch_size)

    def loss(self, batch: Any, index: int) -> Any:
        assert self.loss_of is not None
        return self.loss_of(batch)

    def write(self, metrics: dict[str, float], logged_step: int) -> None:
        self.write_to_boards(metrics, logged_step)
        if callable(self._writer):
            self._writer(dict(metrics), logged_step)

    def boards(self) -> list[tuple[Any, str]]:
        is_board = hasattr(self._writer, "add_scalar") and not self.ranks.index
        return [(self._writer, "")] if is_board else []


class Tracker:
    """Runs monitors in a training loop of your own, also under Fabric or Accelerate.

    The first point is that of the weights before the first step. It is written once there is a
    sample to measure it on. For a last point, call ``measure`` after the loop.

    >>> import labelnoise_torch as ln
    >>> model, x, y = nn.Linear(1, 1, bias=False), torch.tensor([[1.0], [3.0]]), torch.ones(2, 1)
    >>> sgd, mse = torch.optim.SGD(model.parameters(), lr=0.01), nn.MSELoss()
    >>> tracker = ln.Tracker(model, [ln.HessianTraceMonitor(2)], criterion=mse, optimizer=sgd)
    >>> for _ in range(2):
    ...     sgd.zero_grad()
    ...     mse(model(x), y).backward()
    ...     sgd.step()
    ...     metrics = tracker.step((x, y))
    >>> round(metrics["curvature/trace"], 3)
    10.0

    Args:
        model: The model that is trained. It may be wrapped for DDP, Fabric or ``torch.compile``.
        monitors: Such as ``[HessianTraceMonitor(), SpectrumMonitor()]``.
        data: What to measure on: a ``DataLoader``, a list of batches or one batch. By default,
            copies of the batches that are given to ``step``.
        criterion: ``criterion(model(input), target)``, for ``(input, target)`` batches.
        loss_fn: ``loss_fn(model, batch)``, for anything else. Give the loss that you train on.
        optimizer: The optimizer, or a list if there are several. It is only read: for the weights
            to measure, for its noise, and for the stability limits.
        writer: A TensorBoard ``SummaryWriter``, which gets the dashboard too, or any function of
            ``(metrics, step)``.
        steps: The planned number of steps, to which the default budgets are sized.
        distributed: Whether all ranks make a ``Tracker``, call it together, and get one result. By
            default they do if there is a process group. Pass ``False`` to track on one rank alone.
    """

    def __init__(
        self,
        model: nn.Module,
        monitors: Sequence[PublicMonitor],
        *,
        data: Any = None,
        criterion: Callable[[Any, Any], Tensor] | None = None,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        writer: Any = None,
        steps: int | None = None,
        distributed: bool | None = None,
    ) -> None:
        model, self._public = bare_model(model), checked_monitors(monitors)
        self._monitors = list(map(monitor_of, self._public))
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
        self._run = run = _LoopRun(model, ranks, optimizers, writer, steps)
        wanted = max((monitor.examples or 0 for monitor in self._monitors), default=0)
        run.data, run.has_criterion = checked_data(data, wanted or None), criterion is not None
        run.losses = [each for each in (criterion, loss_fn) if each is not None]
        if any(monitor.loss_fn is None for monitor in self._monitors):
            run.loss_of = loss_of_a_batch(model, criterion, loss_fn)
        self._accelerated: Any = next(
            (o for o in optimizers if base_named(o, "AcceleratedOptimizer")), None
        )
        self._follows_steps = any(monitor.follows_steps for monitor in self._monitors)
        self._needs_batches = data is None and any(m.data is None for m in self._monitors)
        self._backward_passes, self._batches = Counter[int](), 0
        for monitor in self._monitors:
            monitor.reset_state()
        self._begin()
        self._add_hooks(run)

    def _begin(self) -> None:
        self._runner = MonitorRunner(self._run, self._monitors)
        self._runner.mark_start()
        self._has_stepped, self._measured_at = False, -1

    def _add_hooks(self, run: _LoopRun) -> None:
        """The hooks only read, and go when the tracker does."""
        own = weakref.proxy(self)
        handles = []
        for optimizer in run.optimizers():
            with suppress(AttributeError):  # some wrappers never call Optimizer.__init__
                handles.append(optimizer.register_step_pre_hook(lambda *_: own._before_step()))
        if self._follows_steps:
            for place, weight in enumerate(run.weights()):
                count_pass = partial(Tracker._count_pass, own, place)
                handles.append(weight.register_post_accumulate_grad_hook(count_pass))
        for handle in handles:
            weakref.finalize(self, handle.remove)

    def _count_pass(self, place: int, _: Tensor) -> None:
        """For each weight, as a pass need not reach them all."""
        self._backward_passes[place] += 1

    def _before_step(self) -> None:
        if not self._has_stepped:
            self._runner.mark_start()  # weights may have been loaded since the tracker was made
            self._has_stepped = True
        self._runner.before_step()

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
        runner, self._has_stepped = self._runner, True
        if batch is not None:
            runner.before_batch(batch, self._batches)
            self._batches += 1
            self._run.batch_size = self._run.batch_size or batch_size(batch)
        runner.after_batch()
        if self._follows_steps:
            runner.count_examples(batch, max(self._backward_passes.values(), default=0))
            self._backward_passes.clear()
        if self._accelerated is not None and not self._accelerated.gradient_state.sync_gradients:
            return {}  # Accelerate is accumulating, and has taken no step
        self._run.steps_taken += 1
        return runner.after_step()

    def measure(self) -> dict[str, float]:
        """Measure with every monitor now, and return the metrics."""
        if self._needs_batches and not self._batches:
            raise ValueError(
                "There is nothing to measure on yet. Call tracker.step(batch) first, or give the "
                "Tracker data=."
            )
        if not self._has_stepped:
            self._runner.after_batch()
        is_last = self._run.step == self._run.length().steps != self._measured_at
        self._measured_at = self._run.step
        return self._runner.measure(self._monitors, "last" if is_last else "asked", again=True)

    def __getstate__(self) -> Any:
        raise TypeError("A Tracker cannot be copied or pickled. Save tracker.state_dict().")

    def state_dict(self) -> dict[str, Any]:
        """The step and the state of each monitor. It holds no training data."""
        return states_of(self._public, self._run.steps_taken)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved step. Load the model first. On an error, nothing changes.

        Args:
            state: What ``state_dict()`` returned.
        """
        self._run.steps_taken, self._batches = load_states(self._public, state), 0
        self._begin()
