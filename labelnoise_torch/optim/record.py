"""What a checkpoint holds of the wrapper: one JSON string in the first parameter group.

That place survives the state helpers of FSDP2, which drop unknown top-level keys, and a bare
optimizer loads it without complaint. A state without parameter groups gets it as one more key.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..noise import CovarianceNoise, IsotropicNoise, LabelNoise, Noise, check_noise
from ..stored.optimizer import RECORD_FORMAT, current_record
from ..support.intrusions import flattened_checkpoint
from .penalty import TracePenalty, check_penalty

KEY = "labelnoise"
_INNER = f"{KEY}_inner"  # holds a state that is no dictionary

Description = dict[str, Any] | None
_STORABLE = {kind.__name__: kind for kind in (LabelNoise, IsotropicNoise, TracePenalty)}


def describe(setting: Noise | TracePenalty | None) -> Description:
    """The setting as plain data. Of a ``CovarianceNoise``, which holds code, only the kind."""
    if isinstance(setting, CovarianceNoise):
        return {"kind": "CovarianceNoise"}
    return None if setting is None else {"kind": type(setting).__name__, **asdict(setting)}


def rebuild(description: Description) -> Any:
    """The inverse of ``describe``, for the kinds that hold no code."""
    if description is None:
        return None
    fields = {key: value for key, value in description.items() if key != "kind"}
    return _STORABLE[description["kind"]](**fields)


def is_storable(description: Description) -> bool:
    """Whether ``rebuild`` can make the setting again."""
    return description != {"kind": "CovarianceNoise"}


@dataclass(frozen=True)
class Record:
    """What a run resumes from. The ``initial`` settings are those that it began with."""

    seed: int
    step: int
    label_draws: int
    slow_time: float | None
    initial_noise: Description
    noise: Description
    probe_draws: int
    initial_penalty: Description
    penalty: Description

    def dumps(self) -> str:
        return json.dumps({"version": RECORD_FORMAT, **asdict(self)})

    @classmethod
    def loads(cls, text: Any) -> "Record":
        """The inverse of ``dumps``, also for earlier formats. Raises if the text is damaged."""
        try:
            fields = json.loads(text)
            version = fields.pop("version")
            if version <= RECORD_FORMAT:
                return cls(**current_record(fields, version))._validated()
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise ValueError(
                f"The noise state in this checkpoint is damaged ({error!r}), and nothing was "
                f"loaded. Use another checkpoint, or delete the entry {KEY!r} from the "
                "optimizer's state, where it is in param_groups[0], to go on with fresh noise."
            ) from error
        raise ValueError(
            f"The noise state in this checkpoint has format {version}, and this release reads up "
            f"to format {RECORD_FORMAT}. Nothing was loaded. Upgrade labelnoise_torch."
        )

    def _validated(self) -> "Record":
        counters = self.step, self.label_draws, self.probe_draws
        if not all(type(value) is int for value in (self.seed, *counters)):
            raise ValueError("the seed and the counters must be whole numbers")
        if min(counters) < 0 or not 0 <= (self.slow_time or 0) < math.inf:
            raise ValueError("the counters and the slow time must be finite and not negative")
        for description in filter(is_storable, (self.initial_noise, self.noise)):
            check_noise(rebuild(description))
        for description in (self.initial_penalty, self.penalty):
            check_penalty(rebuild(description))
        return self


def _groups(state: Any) -> list[dict[str, Any]] | None:
    groups = state.get("param_groups") if isinstance(state, Mapping) else None
    is_usual = isinstance(groups, list | tuple) and groups and isinstance(groups[0], Mapping)
    return groups if is_usual else None  # type: ignore[return-value]


def with_record(state: Any, record: Record) -> dict[str, Any]:
    """The inner optimizer's state, of any shape, with the record in it."""
    if groups := _groups(state):
        return {**state, "param_groups": [{**groups[0], KEY: record.dumps()}, *groups[1:]]}
    return {**(state if isinstance(state, Mapping) else {_INNER: state}), KEY: record.dumps()}


def without_record(state: Any) -> tuple[Any, Record | None]:
    """The inverse of ``with_record``. A bare optimizer's state has no record."""
    if groups := _groups(state):
        holder = {**_lost_in_flattening(groups[0]), **groups[0]}
        state = {**state, "param_groups": [holder, *map(dict, groups[1:])]}
    elif isinstance(state, Mapping) and KEY in state:
        holder = dict(state)
        state = holder.get(_INNER, holder)
    else:
        return state, None
    return state, Record.loads(holder.pop(KEY)) if KEY in holder else None


def _lost_in_flattening(group: Mapping[str, Any]) -> dict[str, Any]:
    """The record of a flattened distributed checkpoint, which torch leaves out of the group."""
    flat = flattened_checkpoint()
    names = (f"param_groups.{name}.{KEY}" for name in group.get("params", ())[:1])
    return next(({KEY: flat[name]} for name in names if name in flat), {})
