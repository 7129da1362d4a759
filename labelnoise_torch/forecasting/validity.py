"""How large the jitter of a run may be. Beyond these limits the trace was mostly over 25% off in
``benchmarks/forecast.py``, so the forecast refuses."""

import warnings

from ..manifold import AssumptionError
from .pace import Pace

MOST_FEEDBACK = 0.5  # half of what makes even a linear model diverge
_MOST_JITTER = 0.12  # feedback times roughness
_MOST_ROUGH_STEPS = 500
_MOST_BENDING = 0.12
_MOST_UNSTABLE = 0.05  # share of the steps
_FIRST_STEPS = 50  # up to which a rough point is handed out, with a warning
_ADVICE = "Lower the learning rate, raise the batch size, or train until the trace has fallen."


def is_rough(pace: Pace, feedback: float) -> bool:
    """Whether the jitter is too large to act like a penalty on the trace."""
    return feedback * pace.roughness > _MOST_JITTER or feedback > MOST_FEEDBACK


def require_to_go_on(pace: Pace, horizon: int) -> None:
    """Raise if all later points are spoilt, up to the step ``horizon``."""
    if pace.rough_steps > _MOST_ROUGH_STEPS:
        raise AssumptionError(
            f"The jitter of this run is too large for a forecast in {pace.rough_steps} of its "
            f"next {pace.steps:,} steps. {_ADVICE}"
        )
    if pace.unstable_steps > _MOST_UNSTABLE * horizon:
        raise AssumptionError(
            f"After {pace.steps:,} steps the loss has grown so sharp that SGD is unstable at this "
            "rate, and a forecast cannot follow it there. Lower the learning rate, or forecast "
            "fewer steps."
        )


def require_to_report(pace: Pace, feedback: float) -> None:
    """Raise unless this point may be handed out. A later one may still be, as a run forgets a rough
    start."""
    if pace.steps <= _FIRST_STEPS:
        if pace.rough_steps:
            warnings.warn(
                "The jitter is so large that these first steps were taken with real noise. So the "
                "forecast for them is one possible run, and not the mean of many.",
                stacklevel=1,
            )
    elif is_rough(pace, feedback):
        raise AssumptionError(
            f"At step {pace.steps:,} the jitter of this run is too large for a forecast. If only "
            f"its start is so rough, ask for later steps. {_ADVICE}"
        )
    elif pace.bending > _MOST_BENDING:
        raise AssumptionError(
            f"At step {pace.steps:,} the loss has steep walls within the jitter of this run, which "
            "raise its trace above that of a forecast. Lower the learning rate, or raise the batch "
            "size."
        )
