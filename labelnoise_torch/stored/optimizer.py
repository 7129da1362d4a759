"""What earlier releases stored of a ``NoisyOptimizer``, turned into today's plain data.

the record in state_dict()   format 1 has no penalty
a pickled optimizer          format 1 is the run itself, as objects of private classes
"""

from typing import Any

RECORD_FORMAT = 2
PICKLE_FORMAT = 2

# For each part of today's pickle, the fields that format 1 may have, under their names there. One
# that a release lacked, or left at its default, is left out, and so starts as in a new run.
_RUN = "noise penalty initial_noise initial_penalty keeps_seed is_attached elapsed"
_RUN_FLAGS = "_has_added_noise _has_ascended"
_STREAMS = "seed step label_draws probe_draws"
_STREAMS_IN_RUN = "_is_repeating _witness"
_LABELS = (
    "reached has_ever_reached confirmed chosen_by_hand levels primary_levels hand_written "
    "reused_beside other_kind"
)
_PENALISED = "reached has_ever_reached was_off left_out"
_RENAMED = {"chosen_by_hand": "calls_perturb", "_witness": "moved_weight"}


def current_record(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """The fields of a record of this format, as today's format has them."""
    if version < 2:
        return {"probe_draws": 0, "initial_penalty": None, "penalty": None, **fields}
    return fields


def current_pickle(pickled: Any) -> dict[str, Any]:
    """The run of a pickled optimizer, in today's format."""
    if not isinstance(pickled, dict):
        return _from_objects(pickled)
    if pickled["format"] > PICKLE_FORMAT:
        raise ValueError(
            f"This NoisyOptimizer was pickled in format {pickled['format']}, and this release "
            f"reads up to format {PICKLE_FORMAT}. Upgrade labelnoise_torch."
        )
    return pickled


def _fields(owner: Any, names: str) -> dict[str, Any]:
    """Whatever class the object has today, only its attributes count."""
    found = {} if owner is None else vars(owner)
    return {_RENAMED.get(n, n.lstrip("_")): found[n] for n in names.split() if n in found}


def _from_objects(run: Any) -> dict[str, Any]:
    parts = vars(run)
    labels = _fields(parts["labels"], _LABELS)
    if "outers" not in parts:
        # The first release did not tell primary losses from auxiliary ones, as a first step does.
        labels["has_ever_reached"] = False
    return {
        "format": PICKLE_FORMAT,
        "optimizer": parts["inner"],
        "run": _fields(run, f"{_RUN} {_RUN_FLAGS}"),
        "streams": _fields(parts["streams"], _STREAMS) | _fields(run, _STREAMS_IN_RUN),
        "labels": labels,
        "penalised": _fields(parts.get("penalised"), _PENALISED),
    }
