"""The monitors of one run. An integration tells this when a batch comes and a step ends."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..objective.batches import batch_size
from ..objective.model_state import refuse_unmeasurable
from ..objective.ranks import PeerFailedError
from ..support.memory import usable_bytes
from ..support.randomness import global_rewinder
from .dashboard import write_layout
from .moment import Moment, require_room_to_gather
from .monitor import Monitor, Occasion
from .replay import RealStep, check_replay
from .rows import kept
from .run import Run
from .schedule import Schedule
from .subject import Prepared, Subject

# Points that wait for the sample hold copies of the weights, in up to this share of usable memory.
_WAITING_MEMORY = 0.125
# So many steps may pass without a loss before the replay goes unchecked.
_MOST_TRIES = 20

_log = logging.getLogger("labelnoise_torch")


@dataclass(frozen=True)
class _Point:
    """A measurement that is due, with what each monitor noted of the run at that step."""

    moment: Moment
    notes: dict[Monitor, Any]


class Watch:
    """``before_batch`` and ``after_batch`` wait for no other rank. All do the rest together.

    Only the constructor raises. Any later failure becomes one warning, and training goes on.
    """

    def __init__(self, run: Run, monitors: Sequence[Monitor]) -> None:
        refuse_unmeasurable(run.model)
        require_room_to_gather(run.model)
        self.run, self.monitors = run, list(monitors)
        for noisy in run.noisy_runs() if run.is_checkable else ():
            noisy.streams.agree_on_seed()  # now, as a replay of the first step could not
        subjects: dict[Hashable, Subject] = {}
        self._subject: dict[Monitor, Subject] = {}
        for monitor in monitors:
            if (wish := monitor._wish()).key not in subjects:
                subjects[wish.key] = Subject(run, wish)
            self._subject[monitor] = subjects[wish.key]
            monitor._begin(run)
        self._subjects, self._schedule = list(subjects.values()), Schedule(run, monitors)
        self._followers, self._examples = [m for m in monitors if m._follows_steps], 0
        self._modules = list(run.model.modules())
        self._flags = [module.training for module in self._modules]
        self._first_step = self._seen_step = run.step
        self._due_at = {monitor: monitor._measured_at for monitor in monitors}
        self._waiting: list[_Point] = []
        self._start: _Point | None = None
        self._real: RealStep | None = None
        self._tries = _MOST_TRIES if any(s.is_replayed for s in self._subjects) else 0
        self._broken: dict[Subject, Exception] = {}  # for the rest of the run
        self._mishaps: dict[Subject, Exception] = {}  # on this rank, and not yet shared
        self._unsized: set[Subject] = set()
        self._notices: set[str] = set()
        self._has_layout = False

    def _moment(self, keeps: bool) -> Moment:
        return Moment(self.run, self._training(), keeps)

    def _point(self, monitors: Sequence[Monitor], keeps: bool) -> _Point:
        notes = {}
        for monitor in monitors:
            with self._reporting([monitor], self.run.step):
                notes[monitor] = monitor._note(self.run)
        return _Point(self._moment(keeps), notes)

    def mark_start(self) -> None:
        """Keep the weights of now for the first point, which has to wait for a batch."""
        fresh = [monitor for monitor in self.monitors if self._due_at[monitor] != self.run.step]
        is_lazy = any(map(torch.nn.parameter.is_lazy, self.run.model.parameters()))
        if fresh and not is_lazy:
            with self._schedule.shared_work(), self._reporting(fresh, self.run.step):
                self._start = self._point(fresh, keeps=True)

    def before_batch(self, batch: Any, index: int) -> None:
        """With the batch as the step receives it, and as yet unchanged by it."""
        filling = [subject for subject in self._subjects if self._is_filling(subject)]
        is_first = self._start is None and self.run.step == self._first_step
        if is_first and self.run.is_checkable:
            self.mark_start()
        if filling or self._tries:
            with self._schedule.shared_work():
                for subject in filling:
                    with self._surviving([subject]):
                        subject.sample.offer(batch, index)  # type: ignore[union-attr]
                if self._tries and (self._real is None or self._real.loss is None):
                    self._keep_real_step(batch, index)

    def _keep_real_step(self, batch: Any, index: int) -> None:
        self._real = None
        if not any(map(torch.nn.parameter.is_lazy, self.run.model.parameters())):
            # Sampling reports what cannot be copied. With data=, the replay then goes unchecked.
            with suppress(Exception):
                generators = global_rewinder(next(self.run.model.parameters()).device)
                self._real = RealStep(self._moment(keeps=True), kept(batch), index, generators)

    def before_step(self) -> None:
        """While the weights and the optimizer's settings are those that the step starts from."""
        for monitor in self._followers:
            with self._reporting([monitor], self.run.step):
                monitor._before_step(self.run)

    def count_examples(self, batch: Any, times: int = 1) -> None:
        """So many batches like this one go into the step."""
        if self._followers:
            self._examples += times * batch_size(batch) * self.run.ranks.size

    def after_batch(self, loss: Any = None) -> None:
        """With the loss that the real step returned. The modules' modes are those of training."""
        self._flags = [module.training for module in self._modules]
        if self._real is not None and self._real.loss is None and isinstance(loss, Tensor):
            self._real.moment.training = self._training()
            self._real.loss = loss.detach().clone() if loss.isfinite().all() else None
        if self._start is not None:
            self._start.moment.training = self._training()

    def _training(self) -> frozenset[Any]:
        return frozenset(m for m, flag in zip(self._modules, self._flags, strict=True) if flag)

    def after_step(self, ends_epoch: bool = False) -> dict[str, float]:
        """Measure what is due. Returns the metrics of this step."""
        step, before = self.run.step, self._seen_step
        self._seen_step = step
        if step != before:
            examples, self._examples = self._examples, 0
            for monitor in self._followers:
                with self._reporting([monitor], step):
                    monitor._after_step(self.run, examples)
        elif not ends_epoch:
            return {}  # gradients are being accumulated
        if self._start or self._tries or any(map(self._is_filling, self._subjects)):
            with self._schedule.shared_work():
                self._settle(ends_epoch)
                self._catch_up([m for m in self.monitors if self._is_ready(m)])
        due = [monitor for monitor in self.monitors if self._is_due(monitor, before)]
        return self.measure(due, may_wait=self.run.can_wait) if due else {}

    def _is_filling(self, subject: Subject) -> bool:
        return subject.is_filling and subject not in self._broken

    def _is_ready(self, monitor: Monitor) -> bool:
        return not self._is_filling(self._subject[monitor])

    def _is_due(self, monitor: Monitor, before: int) -> bool:
        if monitor._interval is not None:
            return self.run.step // monitor._interval > before // monitor._interval
        is_new = self._due_at[monitor] != self.run.step
        is_new = is_new and self._subject[monitor] not in self._broken
        return is_new and self._is_ready(monitor) and self._schedule.is_affordable(monitor)

    def _settle(self, ends_epoch: bool) -> None:
        """Share what each rank has seen, then size the samples and check the replay."""
        real, self._real, ranks = self._real, None, self.run.ranks
        failed = [subject in self._mishaps for subject in self._subjects]
        has_loss = real is not None and real.loss is not None
        reports = ranks.gather((failed, has_loss, self._start is not None))
        for place, subject in enumerate(self._subjects):
            if any(report[0][place] for report in reports):
                other = PeerFailedError("sampling failed on another rank")
                self._broken.setdefault(subject, self._mishaps.pop(subject, other))
            elif self._is_filling(subject):
                subject.sample.settle(ends_epoch)  # type: ignore[union-attr]
        if self._start is not None and all(report[2] for report in reports):
            self._waiting.append(self._start)
            self._due_at |= dict.fromkeys(self._start.notes, self._start.moment.step)
        self._start, self._first_step = None, -1
        if self._tries:
            self._tries -= 1
            if all(report[1] for report in reports) and real is not None:
                self._tries = 0
                self._check(real)
        for subject in self._subjects:
            if self._is_filling(subject) and not subject.is_sized and subject not in self._unsized:
                self._size_up(subject)

    def _size_up(self, subject: Subject) -> None:
        try:
            with self.run.ranks.together(), self._moment(False).revisited(subject.is_replayed) as s:
                subject.size_up(s)
        except Exception:
            self._unsized.add(subject)  # the measurement will meet the cause again, and name it

    def _check(self, real: RealStep) -> None:
        subjects = [s for s in self._subjects if s.is_replayed and s not in self._broken]
        try:
            with self.run.ranks.together(), real.moment.revisited(is_checked=True) as stage:
                check_replay(self.run, real, stage)
        except Exception as error:
            self._broken |= dict.fromkeys(subjects, error)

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
        with self._schedule.shared_work():
            fresh = [monitor for monitor in monitors if again or self._due_at[monitor] != step]
            if self._start is not None and step == self._start.moment.step:
                self._start = _Point(self._start.moment, _without(self._start.notes, fresh))
            self._due_at |= dict.fromkeys(fresh, step)
            held = sum(point.moment.bytes for point in self._waiting)
            has_room = held < _WAITING_MEMORY * usable_bytes(torch.device("cpu"))
            may_wait = may_wait and (self.run.ranks.first(has_room) if self._waiting else True)
            later = [monitor for monitor in fresh if may_wait and not self._is_ready(monitor)]
            now = [monitor for monitor in monitors if monitor not in later]
            if later:
                with self._reporting(later, step):
                    self._waiting.append(self._point(later, keeps=True))
            self._catch_up(now)
            if fresh := [monitor for monitor in fresh if monitor in now]:
                self._take_now(fresh)
        return {key: value for monitor in now for key, value in monitor._latest.items()}

    def _take_now(self, monitors: Sequence[Monitor]) -> None:
        with self._reporting(monitors, self.run.step):
            self._take(self._point(monitors, keeps=False), monitors)
        for monitor in monitors:
            if monitor._measured_at != self.run.step:
                monitor._latest = {}

    def _catch_up(self, monitors: Sequence[Monitor]) -> None:
        for point in self._waiting:
            if due := [monitor for monitor in point.notes if monitor in monitors]:
                self._take(point, due)
        self._waiting = [point for point in self._waiting if point.notes]

    def _take(self, point: _Point, monitors: Sequence[Monitor]) -> None:
        occasions, step = dict[Monitor, Occasion](), point.moment.step
        notes = {m: point.notes.pop(m) for m in monitors if m in point.notes}
        for subject in self._subjects:
            if group := {m: note for m, note in notes.items() if self._subject[m] is subject}:
                with self._schedule.measuring([*group]), self._reporting([*group], step):
                    occasions |= self._take_on(subject, point.moment, group)
        with self._reporting(monitors, step):
            self._write(point.moment, monitors, occasions)

    def _take_on(
        self, subject: Subject, moment: Moment, notes: dict[Monitor, Any]
    ) -> dict[Monitor, Occasion]:
        if subject in self._broken:
            raise self._broken[subject]
        occasions, ranks = {}, self.run.ranks
        with moment.revisited(subject.is_replayed) as stage:
            with ranks.together():
                prepared = subject.prepare(stage)
            self._announce(subject, prepared)
            for monitor, note in notes.items():
                occasion = Occasion(self.run, moment.step, prepared, note)
                with self._schedule.own_work(monitor), self._reporting([monitor], moment.step):
                    with ranks.together():
                        monitor._take(occasion)
                    occasions[monitor] = occasion
        return occasions

    def _announce(self, subject: Subject, prepared: Prepared) -> None:
        notice = f"Monitoring a fixed sample of {prepared.examples} examples (see examples=)."
        if subject.is_filling:
            notice = "The monitors' sample is not full yet: this point is on the batches so far."
        if not (prepared.is_whole or self.run.ranks.index):
            if notice not in self._notices:
                _log.warning(notice)
            self._notices.add(notice)

    def _write(
        self, moment: Moment, monitors: Sequence[Monitor], occasions: dict[Monitor, Occasion]
    ) -> None:
        metrics: dict[str, float] = {}
        for monitor in monitors:
            found = occasions[monitor].metrics if monitor in occasions else {}
            if moment.slow_time is not None:
                found["noise/slow_time"] = moment.slow_time
            found = {monitor._prefix + key: value for key, value in found.items()}
            if (monitor._measured_at, monitor._latest) != (moment.step, found):
                metrics |= found
            monitor._measured_at, monitor._latest = moment.step, found
        for board, prefix in self.run.boards():
            if not self._has_layout:
                write_layout(
                    board, prefix, [(m._prefix, m._charted(self.run)) for m in self.monitors]
                )
            for monitor, occasion in occasions.items():
                for key, image in occasion.images.items():
                    tag = prefix + monitor._prefix + key
                    board.add_image(tag, image, moment.position, dataformats="HWC")
        self._has_layout = True
        if metrics:
            self.run.write(metrics, moment.position)
        for board, _ in self.run.boards():
            board.flush()

    @contextmanager
    def _surviving(self, subjects: Sequence[Subject]) -> Iterator[None]:
        """For work that this rank does alone. The others learn of a failure after the step."""
        try:
            yield
        except Exception as error:
            error.add_note("Pass data= to the monitor: a DataLoader, a list of batches or a batch.")
            self._mishaps |= dict.fromkeys(subjects, error)

    @contextmanager
    def _reporting(self, monitors: Sequence[Monitor], step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.run.ranks.index or not isinstance(error, PeerFailedError):
                for monitor in monitors:
                    monitor._report(error, step)


def _without(notes: dict[Monitor, Any], monitors: Sequence[Monitor]) -> dict[Monitor, Any]:
    return {monitor: note for monitor, note in notes.items() if monitor not in monitors}
