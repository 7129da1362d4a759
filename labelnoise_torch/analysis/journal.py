"""The measures taken so far, in a file that only grows, so that a second call can go on.

``measures.jsonl`` has a line of JSON for each measure of each checkpoint. A line counts only for
the objective and the settings under which it was taken, and for the checkpoint as it was then.
"""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..objective import ObjectiveSpec
from ..support.randomness import mix
from .fingerprints import examples_of, loss_at_fixed_weights

NAME, _FORMAT = "measures.jsonl", 1
_SAME_LOSS = 1e-5  # on another machine, or with other threads


@dataclass(frozen=True)
class Entry:
    path: str  # resolved
    stamp: int  # of its files
    base: int | None  # a checksum of the frozen base, unless the checkpoint holds that too
    name: str  # the path as the user gave it
    run: str
    step: int | None
    is_stored: bool  # whether the step comes from the checkpoint, and not from its name
    measure: str
    values: dict[str, Any]


Entries = dict[str, dict[str, Entry]]  # by path and measure


def enter(entries: Entries, entry: Entry) -> None:
    """It replaces those of an earlier file at its path."""
    own = entries.get(entry.path, {})
    kept = {m: old for m, old in own.items() if (old.stamp, old.base) == (entry.stamp, entry.base)}
    entries[entry.path] = kept | {entry.measure: entry}


@dataclass(frozen=True)
class Conditions:
    """All but the checkpoint on which a measure depends."""

    settings: int  # a hash of the examples, the measured weights, the modes and the arguments
    loss: float  # at fixed weights, which stands for the code
    seed: int

    @classmethod
    def of(cls, spec: ObjectiveSpec, arguments: tuple[Any, ...], seed: int) -> "Conditions":
        state, ranks = spec.state, spec.ranks
        layout = state.names, state.sizes, len(state.statistics), str(state.dtype)
        settings = mix(ranks.gather(tuple(examples_of(spec))), layout, spec.noise, arguments)
        return cls(settings, ranks.total(loss_at_fixed_weights(spec)), seed)

    def are_those_of(self, other: "Conditions") -> bool:
        """But for the seed."""
        is_same_loss = math.isclose(self.loss, other.loss, rel_tol=_SAME_LOSS)
        are_undefined = math.isnan(self.loss) and math.isnan(other.loss)
        return self.settings == other.settings and (is_same_loss or are_undefined)


class Journal:
    """The latest ``entries`` for these ``conditions``, as the file had them.

    Unless it ``keeps_seed``, it takes that of the earlier entries, so that all get the same probes.
    ``has_others`` says whether the file has entries for other conditions.
    """

    def __init__(
        self, folder: Path, conditions: Conditions, base: Callable[[], int], keeps_seed: bool
    ) -> None:
        self._path = folder / NAME
        text = self._path.read_text("utf-8", "replace")
        lines = list(filter(None, map(self._parsed, text.splitlines())))
        own = [(then, entry) for then, entry in lines if conditions.are_those_of(then)]
        own = [(then, entry) for then, entry in own if entry.base is None or entry.base == base()]
        if own and not keeps_seed:
            conditions = replace(conditions, seed=own[-1][0].seed)
        self.conditions, self.entries = conditions, Entries()
        for then, entry in own:
            if then.seed == conditions.seed:
                enter(self.entries, entry)
        self.has_others = bool(lines) and not self.entries
        self._start = "" if text[-1:] in ("", "\n") else "\n"  # after a line that was cut off

    def _parsed(self, line: str) -> tuple[Conditions, Entry] | None:
        """``None`` for a line that was cut off, whose measure is then taken again."""
        try:
            record = json.loads(line)
            if (version := record["format"]) <= _FORMAT:
                return Conditions(**record["conditions"]), Entry(**record["entry"])
        except (ValueError, KeyError, TypeError):
            return None
        raise ValueError(
            f"{self._path} has format {version}, and this release reads up to format {_FORMAT}. "
            "Upgrade labelnoise_torch, or choose another folder."
        )

    def write(self, entry: Entry) -> None:
        record = {"format": _FORMAT, "conditions": asdict(self.conditions), "entry": asdict(entry)}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"{self._start}{json.dumps(record)}\n")
        self._start = ""
