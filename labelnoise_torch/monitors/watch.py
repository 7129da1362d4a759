"""The monitors of one run. An integration tells this when a batch comes and a step ends."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..objective import PeerFailedError, batch_size, refuse_unmeasurable
from ..support.memory import usable_bytes
from ..support.randomness import global_rewinder
from .moment import Moment, require_room_to_gather
from .monitor import Monitor
from .points import Point, Points
from .replay import RealStep, check_replay
from .rows import kept
from .run import Run
from .schedule import Schedule
from .subject import Subject

# Points that wait for the sample hold copies of the weights, in up to this share of usable memory.
_WAITING_MEMORY = 0.125
# So many steps may pass without a loss before the replay goes unchecked.
_MOST_TRIES = 20
_ASK_FOR_DATA = "Pass data= to the monitor: a DataLoader, a list of batches or one batch."


class Watch:
    """``before_batch`` and ``after_batch`` wait for no other rank. All do the rest together.

    Only the constructor raises. Any later failure becomes one warning, and training goes on.
    """

    def __init__(self, run: Run, monitors: Sequence[Monitor]) -> None:
        run.losses = [*run.losses, *(m._loss_fn for m in monitors if m._loss_fn is not None)]
        refuse_unmeasurable(run.model, run.weights())
        require_room_to_gather(run.model)
        self.run, self.monitors = run, list(monitors)
        for noisy in run.noisy_runs() if run.is_checkable else ():
            noisy.agree_on_seed()  # now, as a replay of the first step could not
        subjects: dict[Hashable, Subject] = {}
        self._subject: dict[Monitor, Subject] = {}
        for monitor in monitors:
            if (wish := monitor._wish()).key not in subjects:
                subjects[wish.key] = Subject(run, wish)
            self._subject[monitor] = subjects[wish.key]
            monitor._begin(run)
        self._subjects, self._schedule = list(subjects.values()), Schedule(run, monitors)
        self._points = Points(run, self._subject, self._schedule)
        self._followers, self._examples = [m for m in monitors if m._follows_steps], 0
        self._training = _in_train_mode(run)
        self.seen_step, self._has_begun = run.step, False
        self._due_at = {monitor: monitor._measured_at for monitor in monitors}
        self._waiting: list[Point] = []
        self._start: Point | None = None
        self._real: RealStep | None = None
        self._tries = _MOST_TRIES if any(s.is_replayed for s in self._subjects) else 0
        self._mishaps: dict[Subject, Exception] = {}  # on this rank, and not yet shared
        self._unsized: set[Subject] = set()

    def _point(self, monitors: Sequence[Monitor], keeps: bool) -> Point:
        notes = {}
        for monitor in monitors:
            with self._points.measuring([monitor], self.run.step):
                notes[monitor] = monitor._note(self.run)
        return Point(Moment(self.run, self._training, keeps), notes)

    def mark_start(self) -> None:
        """Keep the weights of now for the first point, which has to wait for a batch."""
        fresh = [monitor for monitor in self.monitors if self._due_at[monitor] != self.run.step]
        if fresh and not _is_lazy(self.run.model):
            with self._schedule.shared_work(), self._points.measuring(fresh, self.run.step):
                self._start = self._point(fresh, keeps=True)

    def begin(self) -> None:
        if not self._has_begun and self.run.is_checkable:
            self.mark_start()
        self._has_begun = True

    def before_batch(self, batch: Any, index: int) -> None:
        """With the batch as the step receives it, and as yet unchanged by it."""
        self.begin()
        for subject in self._subjects:
            subject.companions.before_batch(index)
        if not (filling := self._filling()) and not self._tries:
            return
        with self._schedule.shared_work():
            for subject in filling:
                try:
                    subject.offer(batch, index)
                except Exception as error:
                    error.add_note(_ASK_FOR_DATA)
                    self._mishaps[subject] = error
            is_wanted = self._tries and (self._real is None or self._real.loss is None)
            # Sampling reports what cannot be copied. With data=, the replay then goes unchecked.
            with suppress(Exception):
                if is_wanted and not _is_lazy(self.run.model):
                    self._real, moment = None, Moment(self.run, self._training, keeps=True)
                    generators = global_rewinder(next(self.run.model.parameters()).device)
                    self._real = RealStep(moment, kept(batch), index, generators)

    def before_step(self) -> None:
        """While the weights and the optimizer's settings are those that the step starts from."""
        for monitor in self._followers:
            with self._points.measuring([monitor], self.run.step):
                monitor._before_step(self.run)

    def count_examples(self, batch: Any, times: int = 1) -> None:
        """So many batches like this one go into the step."""
        if self._followers:
            self._examples += times * batch_size(batch) * self.run.ranks.size

    def after_batch(self, loss: Any = None) -> None:
        """With the loss that the real step returned. The modules' modes are those of training."""
        self._training = _in_train_mode(self.run)
        self.between_batches()
        if self._real is not None and self._real.loss is None and isinstance(loss, Tensor):
            self._real.moment.training = self._training
            self._real.loss = loss.detach().clone() if loss.isfinite().all() else None
        if self._start is not None:
            self._start.moment.training = self._training

    def between_batches(self) -> None:
        """As late as possible before any of the user's code sees the next batch."""
        for subject in self._subjects:
            subject.companions.between_batches()

    def after_step(self, ends_epoch: bool = False) -> dict[str, float]:
        """Measure what is due. Returns the metrics of this step."""
        step, before = self.run.step, self.seen_step
        self.seen_step = step
        if step != before:
            examples, self._examples = self._examples, 0
            for monitor in self._followers:
                with self._points.measuring([monitor], step):
                    monitor._after_step(self.run, examples)
        elif not ends_epoch:
            return {}  # gradients are being accumulated
        if self._start or self._tries or self._filling():
            with self._schedule.shared_work():
                self._settle(ends_epoch)
                self._catch_up([m for m in self.monitors if not self._subject[m].is_filling])
        due = [monitor for monitor in self.monitors if self._is_due(monitor, before)]
        return self.measure(due, may_wait=self.run.can_wait) if due else {}

    def _filling(self) -> list[Subject]:
        return [subject for subject in self._subjects if subject.is_filling]

    def _is_due(self, monitor: Monitor, before: int) -> bool:
        subject, interval = self._subject[monitor], monitor._interval
        if interval is None and subject.is_filling and self.run.can_wait:
            # Its cost is not known yet, so it gets no more than its fewest points.
            steps = (self.run.length().steps or 0) // (monitor._fewest_points - 1)
            interval = steps if subject.sample is not None and subject.sample.spreads else 0
        if interval is not None:
            return interval > 0 and self.run.step // interval > before // interval
        is_open = self._due_at[monitor] != self.run.step and subject.failure is None
        return is_open and not subject.is_filling and self._schedule.is_affordable(monitor)

    def _settle(self, ends_epoch: bool) -> None:
        """Share what each rank has seen, then check the replay and size the samples."""
        real, self._real = self._real, None
        own = [subject in self._mishaps for subject in self._subjects]
        has_loss = real is not None and real.loss is not None
        doubts = [subject.companions.is_undecided for subject in self._subjects]
        reports = self.run.ranks.gather((own, has_loss, self._start is not None, doubts))
        failures, losses, starts, undecided = zip(*reports, strict=True)
        for place, subject in enumerate(self._subjects):
            subject.has_doubts = any(each[place] for each in undecided)
            if any(failed[place] for failed in failures):
                other = PeerFailedError("sampling failed on another rank")
                subject.failure = self._mishaps.pop(subject, other)
            elif subject.sample is not None and subject.takes_batches:
                subject.sample.settle(ends_epoch)
        if self._start is not None and all(starts):
            self._waiting.append(self._start)
            self._due_at |= dict.fromkeys(self._start.notes, self._start.moment.step)
        self._start, self._tries = None, max(self._tries - 1, 0)
        if real is not None and all(losses):
            self._tries = 0
            self._check(real)
        for subject in self._filling():
            if not subject.is_sized and subject not in self._unsized:
                self._size_up(subject)

    def _size_up(self, subject: Subject) -> None:
        try:
            moment = Moment(self.run, self._training, keeps=False)
            with self.run.ranks.together(), moment.revisited(subject.is_replayed) as stage:
                subject.size_up(stage)
        except Exception:
            self._unsized.add(subject)  # the measurement will meet the cause again, and name it

    def _check(self, real: RealStep) -> None:
        try:
            with self.run.ranks.together(), real.moment.revisited(is_checked=True) as stage:
                check_replay(self.run, real, stage)
        except Exception as error:
            for subject in self._subjects:
                subject.failure = subject.failure or (error if subject.is_replayed else None)

    def restart_samples(self) -> None:
        """The training data has changed. The points that wait belong to the old."""
        with self._schedule.shared_work():
            self._catch_up(self.monitors)
            for subject in self._subjects:
                subject.start_sample()

    def measure(
        self, monitors: Sequence[Monitor], may_wait: bool = False, again: bool = False
    ) -> dict[str, float]:
        """At this step. Unless it ``may_wait``, on as much of the sample as there is.

        ``again`` is for weights that may have changed without a step.
        """
        step = self.run.step
        monitors = [monitor for monitor in monitors if not self._subject[monitor].is_empty]
        with self._schedule.shared_work():
            fresh = [monitor for monitor in monitors if again or self._due_at[monitor] != step]
            if self._start is not None and step == self._start.moment.step:
                for monitor in fresh:
                    self._start.notes.pop(monitor, None)
            self._due_at |= dict.fromkeys(fresh, step)
            later = [m for m in fresh if may_wait and self._subject[m].is_filling]
            if later := later if later and self._has_room_to_wait() else []:
                with self._points.measuring(later, step):
                    self._waiting.append(self._point(later, keeps=True))
            self._catch_up(now := [monitor for monitor in monitors if monitor not in later])
            self._take_now([monitor for monitor in fresh if monitor in now])
        return {key: value for monitor in now for key, value in monitor._latest.items()}

    def preview(self, ends_epoch: bool) -> None:
        """For code that reads the metrics where it can expect them: at a monitor's interval, and
        after an epoch. A point that waits is measured on the sample so far, and not written."""
        if not self._waiting:
            return
        waiting = {monitor for point in self._waiting for monitor in point.notes}
        monitors = [
            monitor
            for monitor in self.monitors
            if monitor in waiting and not monitor._follows_steps
            if (monitor._interval and self._due_at[monitor] == self.run.step)
            or (ends_epoch and not monitor._latest)
        ]
        with self._schedule.shared_work():
            self._take_now(monitors, is_preview=True)

    def _has_room_to_wait(self) -> bool:
        held = sum(point.moment.bytes for point in self._waiting)
        return self.run.ranks.first(held < _WAITING_MEMORY * usable_bytes(torch.device("cpu")))

    def _take_now(self, monitors: Sequence[Monitor], is_preview: bool = False) -> None:
        with self._points.measuring(monitors, self.run.step):
            if monitors:
                self._points.take(self._point(monitors, keeps=False), monitors, is_preview)
                return
        for monitor in monitors:  # it has failed
            monitor._latest = {}

    def _catch_up(self, monitors: Sequence[Monitor]) -> None:
        for point in self._waiting:
            if due := [monitor for monitor in point.notes if monitor in monitors]:
                self._points.take(point, due)
        self._waiting = [point for point in self._waiting if point.notes]


def _in_train_mode(run: Run) -> frozenset[nn.Module]:
    return frozenset(module for module in run.modules() if module.training)


def _is_lazy(model: nn.Module) -> bool:
    return any(map(torch.nn.parameter.is_lazy, model.parameters()))
