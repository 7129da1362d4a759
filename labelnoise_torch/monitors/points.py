"""Measure a point that is due, and write what was found."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..objective import PeerFailedError
from .dashboard import write_layout
from .moment import Moment
from .monitor import Monitor, Occasion
from .run import Run
from .schedule import Schedule
from .subject import Prepared, Subject


@dataclass(frozen=True)
class Point:
    """A moment, with what each monitor that is due there noted of the run."""

    moment: Moment
    notes: dict[Monitor, Any]


class Points:
    """All ranks call this together. A failure becomes a warning."""

    def __init__(self, run: Run, subjects: dict[Monitor, Subject], schedule: Schedule) -> None:
        self._run, self._subjects, self._schedule = run, subjects, schedule
        self._has_layout = False

    @contextmanager
    def reporting(self, monitors: Sequence[Monitor], what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._run.ranks.index or not isinstance(error, PeerFailedError):
                for monitor in monitors:
                    monitor._report(error, what)

    def measuring(self, monitors: Sequence[Monitor], step: int) -> Any:
        return self.reporting(monitors, f"nothing was measured at step {step}")

    def take(self, point: Point, monitors: Sequence[Monitor], is_preview: bool = False) -> None:
        """These monitors are then done with the point. A preview is kept, and not written."""
        moment, occasions = point.moment, dict[Monitor, Occasion]()
        notes = {m: point.notes.pop(m) for m in monitors if m in point.notes}
        for subject in dict.fromkeys(self._subjects.values()):
            if group := {m: note for m, note in notes.items() if self._subjects[m] is subject}:
                with self._schedule.measuring([*group]), self.measuring([*group], moment.step):
                    occasions |= self._take_on(subject, moment, group, is_preview)
        metrics: dict[str, float] = {}
        for monitor in monitors:
            found = occasions[monitor].metrics if monitor in occasions else {}
            if moment.slow_time is not None:
                found["noise/slow_time"] = moment.slow_time
            found = {monitor._prefix + key: value for key, value in found.items()}
            if (monitor._measured_at, monitor._latest) != (moment.step, found):
                metrics |= found
            monitor._latest = found
            monitor._measured_at = monitor._measured_at if is_preview else moment.step
        if not is_preview:
            with self.reporting(monitors, f"a logger failed on the point of step {moment.step}"):
                self._write(metrics, occasions, moment.position)

    def _take_on(
        self, subject: Subject, moment: Moment, notes: dict[Monitor, Any], is_preview: bool
    ) -> dict[Monitor, Occasion]:
        if subject.failure is not None:
            raise subject.failure
        occasions, ranks = {}, self._run.ranks
        with moment.revisited(subject.is_replayed) as stage:
            with ranks.together():
                prepared = subject.prepare(stage)
            if not is_preview and not prepared.is_whole:
                self._run.notify(_notice(subject, prepared))
            if left_out := _left_out(self._run, stage.weights):
                self._run.notify(left_out)
            for monitor, note in notes.items():
                occasion = Occasion(self._run, moment.step, prepared, note)
                with self._schedule.own_work(monitor), self.measuring([monitor], moment.step):
                    with ranks.together():
                        monitor._take(occasion)
                    occasions[monitor] = occasion
        return occasions

    def _write(
        self, metrics: dict[str, float], occasions: dict[Monitor, Occasion], position: int
    ) -> None:
        run = self._run
        for board, prefix in run.boards():
            if not self._has_layout:
                write_layout(board, prefix, [(m._prefix, m._charted(run)) for m in self._subjects])
            for monitor, occasion in occasions.items():
                for key, image in occasion.images.items():
                    tag = prefix + monitor._prefix + key
                    board.add_image(tag, image, position, dataformats="HWC")
        self._has_layout = True
        if metrics:
            run.write(metrics, position)
        for board, _ in run.boards():
            board.flush()


def _left_out(run: Run, weights: list[Tensor]) -> str | None:
    measured = set(map(id, weights))
    others = [
        n for n, p in run.model.named_parameters() if p.requires_grad and id(p) not in measured
    ]
    notice = "The monitors leave out {} parameter(s) that no optimizer trains, such as {}."
    return notice.format(len(others), others[0]) if others else None


def _notice(subject: Subject, prepared: Prepared) -> str:
    if subject.takes_batches:
        return "A point is measured on the batches so far, as the monitors' sample may still grow."
    which = "a sample of" if subject.sample is not None and subject.sample.spreads else "the first"
    return f"Monitoring {which} {prepared.examples} examples. See examples= and data=."
