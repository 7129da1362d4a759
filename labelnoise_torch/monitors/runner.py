"""Drive the monitors of one run: fill their samples, measure the points that are due, log them.

An integration calls, for each batch and each optimizer step:

    between_batches, before_batch, before_step, count_examples, after_batch, after_step

A point that falls due before there are enough batches, as the first always does, waits with a
snapshot of the run. It is measured later, and logged at its own step.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..objective import Modes, PeerFailedError, batch_size, refuse_unmeasurable, reshard
from ..support.failures import Attempt
from ..support.memory import is_out_of_memory, usable_bytes
from .dashboard import write_layout
from .monitor import MeasureContext, Monitor
from .monitored_loss import MonitoredLoss
from .pool import Pool
from .replay import RealStep, TrainingSnapshot, check_replay, require_room_to_gather
from .run import Run
from .schedule import Reason, Schedule

# Points that wait hold copies of the weights, in up to this share of the usable memory.
_WAITING_MEMORY = 0.125
# The replay is checked on the first step that has a finite loss, if one of so many has.
_STEPS_TO_CHECK = 20
_ASK_FOR_DATA = "Pass data= to the monitor: a DataLoader, a list of batches or one batch."
_EARLY_POINT = "A point is measured on the batches so far, which may not be all the data."

Metrics = dict[str, float]


@dataclass(frozen=True)
class _Point:
    """One step at which monitors measure: a point of their curves."""

    snapshot: TrainingSnapshot
    notes: dict[Monitor, Any]  # of each monitor that has yet to measure it


class MonitorRunner:
    """``after_step``, ``measure``, ``preview`` and ``restart_samples`` are called by all ranks
    together. The other methods wait for no other rank.

    Only the constructor raises. A later failure becomes one warning, and training goes on.
    """

    def __init__(self, run: Run, monitors: Sequence[Monitor]) -> None:
        run.losses = [*run.losses, *(m.loss_fn for m in monitors if m.loss_fn is not None)]
        reshard(run.model.modules())
        refuse_unmeasurable(run.model, run.weights())
        # Once a sharded model has been gathered for one monitor, the others are quicker on it too.
        self._gatherer = next((each.name for each in monitors if each.needs_whole_model), None)
        require_room_to_gather(run.model, self._gatherer)
        self.run, self.monitors = run, list(monitors)
        if run.is_checkable:
            for noisy in run.noisy_runs():
                noisy.agree_on_seed()  # here, as a replay of the first step could not
        groups: dict[Hashable, list[Monitor]] = {}
        for monitor in monitors:
            groups.setdefault(monitor.sample_key(run), []).append(monitor)
            monitor.begin(run)
        by_key = {key: MonitoredLoss(run, group) for key, group in groups.items()}
        self._loss_of = {monitor: by_key[monitor.sample_key(run)] for monitor in monitors}
        self._losses = list(by_key.values())
        self._schedule = Schedule(run, [monitor.account for monitor in monitors])
        self._followers = [monitor for monitor in monitors if monitor.follows_steps]
        self._examples = 0  # of the step under way, on all ranks
        self._training = _in_train_mode(run)
        self.seen_step = run.step  # that of the last ``after_step``
        self._has_begun = self._has_layout = False
        # The step of each monitor's last point, also where that still waits.
        self._last_point = {monitor: monitor.measured_at for monitor in monitors}
        self._start: _Point | None = None  # the first point, until the ranks have agreed on it
        self._waiting: list[_Point] = []
        self._real: RealStep | None = None  # the step that the replay is compared with
        self._unchecked: RealStep | None = None  # the same, once all ranks have one
        self._steps_to_check = _STEPS_TO_CHECK if any(e.is_replayed for e in self._losses) else 0
        self._sampling_errors: dict[MonitoredLoss, Exception] = {}  # not yet known to other ranks

    def latest(self) -> Metrics:
        """The metrics of each monitor's last point."""
        return {key: value for each in self.monitors for key, value in each.latest.items()}

    def monitors_of(self, *keys: str) -> list[Monitor]:
        """Those that log any of these keys."""
        return [monitor for monitor in self.monitors if any(map(monitor.logs_key, keys))]

    # Failures

    @contextmanager
    def _reporting(self, monitors: Sequence[Monitor], what: str) -> Iterator[list[Exception]]:
        """The one place that catches any error, ours too. It yields a list that will hold it."""
        errors: list[Exception] = []
        try:
            yield errors
        except Exception as error:
            errors.append(error)
            self._report(error, monitors, what)

    def _report(self, error: Exception, monitors: Sequence[Monitor], what: str) -> None:
        if isinstance(error, PeerFailedError) and self.run.ranks.index > 0:
            return  # rank 0 says so, and the rank that failed says why
        cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        if isinstance(error, MemoryError) or is_out_of_memory(error):
            cause += " Lower examples=, or pass data= in smaller batches."
        for monitor in monitors:
            monitor.warn_once(type(error).__name__, f"{what}, and training goes on. {cause}")

    def _measuring(
        self, monitors: Sequence[Monitor], step: int | None = None
    ) -> AbstractContextManager[list[Exception]]:
        """Surrounds work whose failure costs these monitors a point."""
        step = self.run.step if step is None else step
        return self._reporting(monitors, f"nothing was measured at step {step}")

    def _users_of(self, *losses: MonitoredLoss) -> list[Monitor]:
        return [monitor for monitor in self.monitors if self._loss_of[monitor] in losses]

    # Following the run

    def mark_start(self) -> None:
        """Keep the present weights for the first point, which has to wait for a batch."""
        monitors = [each for each in self.monitors if self._last_point[each] != self.run.step]
        if monitors and not _is_lazy(self.run.model):
            with self._schedule.charging(), self._measuring(monitors):
                self._start = self._point(monitors, is_kept=True)

    def begin(self) -> None:
        """Right before the first step, where that is seen. ``before_batch`` calls this too."""
        if not self._has_begun and self.run.is_checkable:
            self.mark_start()
        self._has_begun = True

    def between_batches(self) -> None:
        """As late as possible before any of the user's code sees the next batch."""
        for loss in self._losses:
            loss.attributes.between_batches()

    def before_batch(self, batch: Any, index: int) -> None:
        """With the batch as the step receives it, and as yet unchanged by it."""
        self.begin()
        for loss in self._losses:
            loss.attributes.before_batch(index)
        takers = [loss for loss in self._losses if loss.wants_next()]
        if not takers and not self._steps_to_check:
            return
        with self._schedule.charging():
            for loss in takers:
                self._offer(loss, batch, index)
            has_real_step = self._real is not None and self._real.loss is not None
            if self._steps_to_check and not has_real_step and not _is_lazy(self.run.model):
                self._real = None
                # Sampling reports a batch that cannot be copied. With data=, that is no failure.
                with (
                    self._reporting(self.monitors, "the replay is unchecked"),
                    Attempt(MemoryError),
                ):
                    self._real = RealStep(self.run, self._training, batch, index)

    def _offer(self, loss: MonitoredLoss, batch: Any, index: int) -> None:
        """Once a sample is complete, a batch that cannot be copied only warns."""
        with self._measuring(self._users_of(loss)) as errors:
            try:
                loss.add(batch, index)
            except Exception as error:
                error.add_note(_ASK_FOR_DATA)
                raise
        if errors and loss.is_collecting:
            self._sampling_errors[loss] = errors[0]

    def before_step(self) -> None:
        """While the weights and the optimizer's settings are those that the step starts from."""
        for monitor in self._followers:
            with self._measuring([monitor]):
                monitor.before_step(self.run)

    def count_examples(self, batch: Any, times: int = 1) -> None:
        """So many batches like this one go into the step."""
        if self._followers:
            self._examples += times * batch_size(batch) * self.run.ranks.size

    def after_batch(self, loss: Any = None) -> None:
        """With the loss that the real step returned. The modules' modes are those of training."""
        self._training = _in_train_mode(self.run)
        self.between_batches()
        if self._real is not None and self._real.loss is None and isinstance(loss, Tensor):
            self._real.snapshot.training = self._training
            self._real.loss = loss.detach().clone() if loss.isfinite().all() else None
        if self._start is not None:
            self._start.snapshot.training = self._training

    def after_step(self, ends_epoch: bool = False) -> Metrics:
        """Measure what is due. Returns the metrics of this step."""
        previous, self.seen_step = self.seen_step, self.run.step
        if self.seen_step != previous:
            self._schedule.count_steps(self.seen_step - previous)
            examples, self._examples = self._examples, 0
            for monitor in self._followers:
                with self._measuring([monitor]):
                    monitor.after_step(self.run, examples)
        elif not ends_epoch:
            return {}  # gradients are being accumulated
        is_collecting = any(loss.is_collecting for loss in self._losses)
        if self._start or self._steps_to_check or is_collecting:
            with self._schedule.charging(), self._measuring(self.monitors):
                self._share_progress(ends_epoch)
        for loss in self._losses:
            if ends_epoch and loss.sample is not None:
                loss.sample.end_epoch()
        if self._waiting:
            with self._schedule.charging(), self._measuring(self.monitors):
                self._catch_up([each for each in self.monitors if not self._is_early(each)])
        due = [monitor for monitor in self.monitors if self._is_due(monitor, previous)]
        if not due:
            return {}
        return self.measure(due, "last" if self.run.step == self.run.length().steps else "due")

    def restart_samples(self, has_same_data: bool) -> None:
        """The loader has been replaced. The points that wait belong to the old one.

        A large sample of the same data sets stays, as it watches for changes by itself.
        """
        stale = [loss for loss in self._losses if not (has_same_data and loss.is_large)]
        with self._schedule.charging():
            self._catch_up(self._users_of(*stale))
            for loss in stale:
                loss.restart_sample()

    def _is_early(self, monitor: Monitor) -> bool:
        """Whether its first point is better measured later."""
        loss, is_automatic = self._loss_of[monitor], monitor.every_n_steps is None
        return loss.is_filling or loss.is_settling or (is_automatic and self._schedule.is_early)

    def _must_wait(self, monitor: Monitor) -> bool:
        """Likewise for a later point. One at the user's interval is measured on what the run has
        seen, unless that would fix a poor sample, or leave out data that it has seen before."""
        loss = self._loss_of[monitor]
        is_restarted = loss.sample is not None and loss.sample.is_restarted
        if monitor.every_n_steps and not (monitor.keeps_its_examples or is_restarted):
            return loss.is_filling
        return self._is_early(monitor)

    def _share_progress(self, ends_epoch: bool) -> None:
        """Tell all ranks what each has seen, and whether all have a real step."""
        real, self._real = self._real, None
        own = (
            [loss in self._sampling_errors for loss in self._losses],
            [loss.attributes.is_undecided for loss in self._losses],
            self._start is not None,
            real is not None and real.loss is not None,
        )
        failed, undecided, have_start, have_real = zip(*self.run.ranks.gather(own), strict=True)
        for place, loss in enumerate(self._losses):
            loss.has_undecided_attributes = any(of_rank[place] for of_rank in undecided)
            if any(of_rank[place] for of_rank in failed):
                elsewhere = PeerFailedError("sampling failed on another rank")
                loss.failure = self._sampling_errors.pop(loss, elsewhere)
            elif loss.sample is not None and loss.is_collecting and not loss.sample.is_complete:
                loss.sample.share_progress(ends_epoch)
        if self._start is not None and all(have_start):
            self._waiting.append(self._start)
            self._last_point |= dict.fromkeys(self._start.notes, self._start.snapshot.step)
        self._start, self._steps_to_check = None, max(self._steps_to_check - 1, 0)
        if real is not None and all(have_real):
            self._steps_to_check = 0
            self._unchecked = real

    def _check_replay(self) -> None:
        """Before the first point, so that a run too short for any does not pay for it."""
        real, self._unchecked = self._unchecked, None
        if real is None:
            return
        losses = [loss for loss in self._losses if loss.is_replayed and loss.failure is None]
        monitors = self._users_of(*losses)
        with self._measuring(monitors, real.snapshot.step) as errors:
            check_replay(real)
        for loss in losses:
            loss.failure = errors[0] if errors else None

    def _is_due(self, monitor: Monitor, previous_step: int) -> bool:
        loss, step, interval = self._loss_of[monitor], self.run.step, monitor.every_n_steps
        if interval is None and self._is_early(monitor):
            # Its cost is not known yet. In a long wait, it gets its fewest points.
            if not self.run.can_wait:
                return False
            interval = self._schedule.longest_interval(monitor.account)
        if interval is not None:
            return interval > 0 and step // interval > previous_step // interval
        if self._last_point[monitor] == step or loss.failure is not None:
            return False
        return self._schedule.is_due(monitor.account)

    # Measuring

    def measure(self, monitors: Sequence[Monitor], reason: Reason, again: bool = False) -> Metrics:
        """Take a point at this step. Only one that is due may wait for more batches.

        ``again`` is for weights that may have changed without a step.
        """
        step, may_wait = self.run.step, reason == "due" and self.run.can_wait
        monitors = [monitor for monitor in monitors if not self._loss_of[monitor].is_empty]
        with self._schedule.charging():
            new = [monitor for monitor in monitors if again or self._last_point[monitor] != step]
            if self._start is not None and self._start.snapshot.step == step:
                for monitor in new:
                    self._start.notes.pop(monitor, None)
            self._last_point |= dict.fromkeys(new, step)
            later = [monitor for monitor in new if may_wait and self._must_wait(monitor)]
            if later and self._has_room_to_wait():
                with self._measuring(later):
                    self._waiting.append(self._point(later, is_kept=True))
                monitors = [monitor for monitor in monitors if monitor not in later]
            self._catch_up(monitors, reason)
            self._measure_now([monitor for monitor in new if monitor in monitors], reason)
        return {key: value for monitor in monitors for key, value in monitor.latest.items()}

    def preview(self, ends_epoch: bool) -> None:
        """Update ``latest`` where code can expect a value: at a monitor's interval, and after an
        epoch. A point that waits is measured on the sample so far, and not logged."""
        waiting = {monitor for point in self._waiting for monitor in point.notes}
        monitors = []
        for monitor in self.monitors:
            if monitor in waiting and not monitor.follows_steps:
                is_at_interval = (
                    monitor.every_n_steps and self._last_point[monitor] == self.run.step
                )
                if is_at_interval or (ends_epoch and not monitor.latest):
                    monitors.append(monitor)
        if monitors:
            with self._schedule.charging():
                self._measure_now(monitors, "asked", is_preview=True)

    def _has_room_to_wait(self) -> bool:
        held = sum(point.snapshot.bytes for point in self._waiting)
        return self.run.ranks.first(held < _WAITING_MEMORY * usable_bytes(torch.device("cpu")))

    def _point(self, monitors: Sequence[Monitor], is_kept: bool) -> _Point:
        notes = {}
        for monitor in monitors:
            with self._measuring([monitor]):
                notes[monitor] = monitor.note(self.run)
        return _Point(TrainingSnapshot(self.run, self._training, is_kept), notes)

    def _measure_now(
        self, monitors: Sequence[Monitor], reason: Reason, is_preview: bool = False
    ) -> None:
        if not monitors:
            return
        with self._measuring(monitors) as errors:
            self._measure_point(self._point(monitors, is_kept=False), monitors, reason, is_preview)
        if errors:
            for monitor in monitors:
                monitor.latest = {}

    def _catch_up(self, monitors: Sequence[Monitor], reason: Reason = "due") -> None:
        """Measure the points that wait for these monitors. ``reason`` is for one of this step."""
        for point in self._waiting:
            if due := [monitor for monitor in point.notes if monitor in monitors]:
                is_present = point.snapshot.step == self.run.step
                self._measure_point(point, due, reason if is_present else "due")
        self._waiting = [point for point in self._waiting if point.notes]

    def _measure_point(
        self, point: _Point, monitors: Sequence[Monitor], reason: Reason, is_preview: bool = False
    ) -> None:
        """These monitors are then done with the point, also where they have failed."""
        snapshot = point.snapshot
        notes = {each: point.notes.pop(each) for each in monitors if each in point.notes}
        affordable = [each for each in notes if self._can_afford(each, reason, snapshot.step)]
        found: dict[Monitor, Metrics] = {}
        images: dict[str, np.ndarray] = {}
        if affordable:
            self._check_replay()
        for loss in self._losses:
            group = [monitor for monitor in affordable if self._loss_of[monitor] is loss]
            if not group:
                continue
            with (
                self._schedule.point([monitor.account for monitor in group], reason),
                self._measuring(group, snapshot.step),
                self._pool(loss, snapshot, is_preview) as pool,
            ):
                for monitor in group:
                    grant = partial(self._schedule.grant, monitor.account, reason)
                    context = MeasureContext(self.run, snapshot.step, pool, grant, notes[monitor])
                    found[monitor] = self._measure_with(monitor, context, images)
        metrics: Metrics = {}
        for monitor in monitors:
            own = found.get(monitor, {})
            if not is_preview:
                monitor.account.points += monitor.is_point(own)
                monitor.account.last_step = snapshot.step
            if snapshot.slow_time is not None:
                own["noise/slow_time"] = snapshot.slow_time
            own = {monitor.prefix + key: value for key, value in own.items()}
            if (monitor.measured_at, monitor.latest) != (snapshot.step, own):
                metrics |= own
            monitor.latest = own
            if not is_preview:
                monitor.measured_at = snapshot.step
        if not is_preview:
            with self._reporting(monitors, f"a logger failed on the point of step {snapshot.step}"):
                self._write(metrics, images, snapshot.logged_step)

    def _can_afford(self, monitor: Monitor, reason: Reason, step: int) -> bool:
        seconds = self._schedule.shortfall(monitor.account, reason)
        if seconds is not None:
            monitor.leave_out(self.run, step, monitor.keys[0], seconds)
        return seconds is None

    @contextmanager
    def _pool(
        self, loss: MonitoredLoss, snapshot: TrainingSnapshot, is_preview: bool
    ) -> Iterator[Pool]:
        """Inside, the run is as it was at the snapshot."""
        if loss.failure is not None:
            raise loss.failure.with_traceback(None)
        with snapshot.restored(loss.is_replayed, gathers=self._gatherer is not None):
            with self.run.ranks.together():
                pool = loss.pool(snapshot, is_preview)
            if loss.is_filling and not (is_preview or pool.has_all_data):
                self.run.notify(_EARLY_POINT)
            if notice := _left_out_notice(self.run.model, snapshot.weights):
                self.run.notify(notice)
            yield pool

    def _measure_with(
        self, monitor: Monitor, context: MeasureContext, images: dict[str, np.ndarray]
    ) -> Metrics:
        """One monitor's metrics, or none if it fails. Its pictures are added to ``images``."""
        with self._schedule.charging(monitor.account), self._measuring([monitor], context.step):
            with self.run.ranks.together():
                pool = context.pool.under(monitor.noise_in(self.run))
                metrics = monitor.measure(replace(context, pool=pool))
            images |= {monitor.prefix + key: image for key, image in context.images.items()}
            return metrics
        return {}

    def _write(self, metrics: Metrics, images: dict[str, np.ndarray], logged_step: int) -> None:
        run = self.run
        for board, prefix in run.boards():
            if not self._has_layout:
                keys = [(monitor.prefix, monitor.charted_keys(run)) for monitor in self.monitors]
                write_layout(board, prefix, keys)
            for key, image in images.items():
                board.add_image(prefix + key, image, logged_step, dataformats="HWC")
        self._has_layout = True
        if metrics:
            run.write(metrics, logged_step)
        for board, _ in run.boards():
            board.flush()


def _left_out_notice(model: nn.Module, weights: list[Tensor]) -> str | None:
    measured = set(map(id, weights))
    names = [n for n, p in model.named_parameters() if p.requires_grad and id(p) not in measured]
    if not names:
        return None
    return (
        f"The monitors leave out {len(names)} parameter(s) that no optimizer trains, such as "
        f"{names[0]}."
    )


def _in_train_mode(run: Run) -> Modes:
    return frozenset(module for module in run.modules() if module.training)


def _is_lazy(model: nn.Module) -> bool:
    return any(map(torch.nn.parameter.is_lazy, model.parameters()))
