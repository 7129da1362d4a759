"""What a checkpoint holds of the wrapper: one JSON string in the first parameter group.

That place survives the state helpers of FSDP2, which drop unknown top-level keys, and a bare
optimizer loads it without complaint.
"""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from ..noise import CovarianceNoise, IsotropicNoise, LabelNoise, Noise

KEY = "labelnoise"
VERSION = 1

Description = dict[str, Any] | None
_STORABLE: dict[str, type] = {"LabelNoise": LabelNoise, "IsotropicNoise": IsotropicNoise}


def describe(noise: Noise | None) -> Description:
    """The noise as plain data. Of a ``CovarianceNoise``, which holds code, only the kind."""
    if isinstance(noise, CovarianceNoise):
        return {"kind": "CovarianceNoise"}
    return None if noise is None else {"kind": type(noise).__name__, **asdict(noise)}


def rebuild(description: Description) -> Noise | None:
    """The inverse of ``describe``, for the kinds that hold no code."""
    if description is None:
        return None
    fields = {key: value for key, value in description.items() if key != "kind"}
    return _STORABLE[description["kind"]](**fields)


def is_storable(description: Description) -> bool:
    return description != {"kind": "CovarianceNoise"}


@dataclass(frozen=True)
class Record:
    seed: int
    step: int
    label_draws: int
    slow_time: float | None
    initial_noise: Description
    noise: Description

    def dumps(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)})

    @classmethod
    def loads(cls, text: Any) -> "Record":
        try:
            fields = json.loads(text)
            version = fields.pop("version")
            if version <= VERSION:
                return cls(**fields)._validated()
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise ValueError(
                f"The noise state in this checkpoint is damaged ({error!r}), and nothing was "
                f"loaded. Use another checkpoint, or delete param_groups[0][{KEY!r}] from the "
                "optimizer's state to go on with fresh noise."
            ) from error
        raise ValueError(
            f"The noise state in this checkpoint has format {version}, and this release reads up "
            f"to format {VERSION}. Nothing was loaded. Upgrade labelnoise_torch."
        )

    def _validated(self) -> "Record":
        if not all(type(value) is int for value in (self.seed, self.step, self.label_draws)):
            raise ValueError("the seed and the counters must be whole numbers")
        if min(self.step, self.label_draws) < 0 or not 0 <= (self.slow_time or 0) < math.inf:
            raise ValueError("the counters and the slow time must be finite and not negative")
        for description in filter(is_storable, (self.initial_noise, self.noise)):
            rebuild(description)
        return self
