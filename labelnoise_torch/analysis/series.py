"""Measure many checkpoints of one model, one at a time, on the same examples and probes."""

import logging
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path

from ..checkpoints import (
    CheckpointError,
    Found,
    NoWeightsError,
    find_checkpoints,
    natural_order,
    some_of,
    stamp_of,
)
from ..manifold import AssumptionError
from ..objective import Objective, checkpoint_for, plain_spec_of, spec_of
from ..support.progress import progress
from ..support.randomness import mix
from ..support.validation import one_of, tolerance
from . import journal, report
from .fingerprints import base_of
from .journal import Conditions, Entries, Entry, Journal, enter
from .measures import MEASURES
from .report import Row

_log = logging.getLogger("labelnoise_torch")
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def measure_checkpoints(
    objective: Objective,
    paths: Paths,
    *,
    measures: Sequence[str] | str = ("trace",),
    seed: int | None = None,
    rtol: float = 0.01,
    key: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> list[Row]:
    """Load each checkpoint into the objective's model, measure it, and put the model back.

    Returns a dict for each checkpoint, in the order of the steps. It has the ``"checkpoint"``, its
    ``"run"`` (its folder), its ``"step"``, each measure with its errors, such as ``"trace"`` and
    ``"trace_stderr"``, and ``"error"``. That is ``None``, unless the checkpoint could not be
    measured: then there is a warning, its values are NaN, and the others are still measured.

    Args:
        objective: The loss, on a model that the checkpoints fit.
        paths: Checkpoints of any kind that ``Objective.load`` takes, or folders with some at any
            depth. Other files in those are passed over.
        measures: Any of ``"trace"``, ``"relative_trace"``, ``"top_eigenvalue"``, ``"distance"``
            and ``"loss"``.
        seed: Fixes the probes, which are the same for every checkpoint.
        rtol: The relative error of each measure.
        key: Which weights to take where a checkpoint has several, such as ``"ema"``.
        out: A folder for ``measures.csv``, ``measures.png`` and TensorBoard events. Rows are saved
            as they come, and a second call measures only what is new or has changed.

    >>> import tempfile, torch
    >>> model, data = torch.nn.Linear(1, 1), (torch.ones(4, 1), torch.ones(4, 1))
    >>> objective = Objective(model, data, criterion=torch.nn.MSELoss())
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for step in (9, 10):
    ...         torch.save(model.state_dict(), f"{folder}/model_{step}.pt")
    ...     [(row["step"], row["trace"]) for row in measure_checkpoints(objective, folder)]
    [(9, 4.0), (10, 4.0)]
    """
    series = Series(objective, paths, measures, seed, rtol, key, out)
    if not (rows := series.measure()):
        raise ValueError(min(series.passed_over.values()))
    for row in rows:
        if row["error"]:
            warnings.warn(row["error"], stacklevel=2)
    return rows


class Series:
    """Checks its arguments and finds the checkpoints at once. ``measure`` does the long work."""

    def __init__(
        self,
        objective: Objective,
        paths: Paths,
        measures: Sequence[str] | str,
        seed: int | None,
        rtol: float,
        key: str | None,
        out: str | os.PathLike[str] | None,
    ) -> None:
        plain = plain_spec_of(objective)
        names = [measures] if isinstance(measures, str) else measures
        self._measures = list(dict.fromkeys(one_of("measures", name, MEASURES) for name in names))
        if not self._measures:
            raise ValueError(f"measures is empty. Pass some of {list(MEASURES)}.")
        self._objective, self._key, self._rtol = objective, key, tolerance("rtol", rtol)
        self._seed, self._ranks = plain.shared_seed(seed), plain.ranks
        self._paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        self._found = self._ranks.first(find_checkpoints(self._paths))
        if not self._found:
            raise ValueError(self._none_found())
        self._entries: Entries = {}
        self._base_checksum = cache(partial(base_of, plain))
        self._journal: Journal | None = None
        self._folder = None if out is None else Path(out).expanduser()
        self.passed_over: dict[str, str] = {}  # each sound file that holds something else, and why
        if self._folder is not None:
            self._open(self._folder, keeps_seed=seed is not None)

    def _none_found(self) -> str:
        return (
            f"There is no checkpoint in {', '.join(map(str, self._paths)) or 'paths'}. Files are "
            "found by the endings .pt, .pth, .ckpt and .safetensors. Pass any others by name."
        )

    def _open(self, folder: Path, keeps_seed: bool) -> None:
        """Rank 0 alone reads and writes."""
        conditions = Conditions.of(spec_of(self._objective), (self._rtol, self._key), self._seed)
        with self._ranks.together():
            if self._ranks.index == 0:
                if (folder / report.CSV).exists() and not (folder / journal.NAME).exists():
                    raise FileExistsError(
                        f"{folder / report.CSV} has no {journal.NAME} beside it, so its rows would "
                        "be lost. Move it, or choose another folder."
                    )
                folder.mkdir(parents=True, exist_ok=True)
                (folder / journal.NAME).touch()
                self._journal = own = Journal(folder, conditions, self._base_checksum, keeps_seed)
                self._seed, self._entries = own.conditions.seed, own.entries
                if own.has_others:
                    _log.warning(
                        f"The measures in {folder} were taken with another objective or other "
                        f"settings, so all are taken anew. The old ones stay in {journal.NAME}."
                    )
            self._seed, self._entries = self._ranks.first((self._seed, self._entries))

    def measure(self) -> list[Row]:
        rows: dict[str, Row] = {}
        try:
            with progress("checkpoints", len(self._found), is_logged=True) as bar:
                for found in self._found:
                    path = str(found.path.resolve())
                    before = dict(self._entries.get(path, {}))
                    if (row := self._row(found, path)) is not None:
                        rows[path] = row
                    if self._journal and self._folder and self._entries.get(path, {}) != before:
                        report.write_csv(self._all_rows(rows), self._folder)
                    bar.update()
        finally:
            if self._journal and self._folder and (everything := self._all_rows(rows)):
                for write in (report.write_csv, report.write_events, report.write_figure):
                    write(everything, self._folder)
        if rows and self.passed_over and self._ranks.index == 0:
            names = report.printable(some_of(list(self.passed_over)))
            _log.warning(f"Passed over, with none of the model's weights: {names}.")
        return _in_order(rows.values())

    def _row(self, found: Found, path: str) -> Row | None:
        """``None`` for a file that is passed over."""
        try:
            errors = self._take_missing(found, path)
        except (CheckpointError, FileNotFoundError) as error:  # a run may just have deleted it
            if isinstance(error, NoWeightsError) and not found.is_named:
                self.passed_over[str(found.path)] = str(error)
                return None
            errors = [str(error)]
        known = self._entries.get(path, {})
        step = next((entry.step for entry in known.values() if entry.is_stored), found.step)
        row: Row = {"checkpoint": str(found.path), "run": str(found.run), "step": step}
        for name in self._measures:
            unknown = dict.fromkeys(MEASURES[name].columns, math.nan)
            row |= known[name].values if name in known else unknown
        return row | {"error": " ".join(errors) or None}

    def _take_missing(self, found: Found, path: str) -> list[str]:
        """Enter the measures that this file lacks. Returns why some could not be taken."""
        stamp, errors = mix(stamp_of(found.path)), list[str]()
        if any(entry.stamp != stamp for entry in self._entries.get(path, {}).values()):
            del self._entries[path]
        missing = [name for name in self._measures if name not in self._entries.get(path, {})]
        if not missing:
            return errors
        checkpoint = checkpoint_for(self._objective, found.path, self._key)
        base = self._base_checksum() if self._journal and not checkpoint.is_whole else None
        is_stored = checkpoint.step is not None
        step = checkpoint.step if is_stored else found.step
        entry_of = partial(
            Entry, path, stamp, base, str(found.path), str(found.run), step, is_stored
        )
        with checkpoint.written():
            for name in missing:
                try:
                    taken = MEASURES[name].take(self._objective, self._rtol, self._seed)
                except (FloatingPointError, AssumptionError) as error:
                    errors.append(f"The checkpoint {found.path} has no {name}. {error}")
                    continue
                entry = entry_of(name, dict(zip(MEASURES[name].columns, taken, strict=True)))
                enter(self._entries, entry)
                if self._journal:
                    self._journal.write(entry)
        return errors

    def _all_rows(self, rows: dict[str, Row]) -> list[Row]:
        """These, with all that earlier calls have measured. A run may have deleted those since."""
        earlier: dict[str, Row] = {}
        for path, entries in self._entries.items():
            for entry in entries.values():
                start = {"checkpoint": entry.name, "run": entry.run, "step": entry.step}
                earlier.setdefault(path, start).update(entry.values)
        joined = {path: earlier.get(path, {}) | row for path, row in rows.items()}
        # A folder that has been copied has other paths under the same names.
        names = {row["checkpoint"] for row in rows.values()}
        others = [
            r for path, r in earlier.items() if path not in rows and r["checkpoint"] not in names
        ]
        return _in_order([*others, *joined.values()])


def _in_order(rows: Iterable[Row]) -> list[Row]:
    """Those without a step come last."""

    def place(row: Row) -> tuple:
        return row["step"] is None, row["step"] or 0, natural_order(row["checkpoint"])

    return sorted(rows, key=place)
