"""Several monitors as one argument and one stored state, where no framework keeps them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .monitor import Monitor

_VERSION = 1


def checked_monitors(monitors: Any) -> list[Monitor]:
    found = list(monitors) if isinstance(monitors, Iterable) else [monitors]
    for monitor in found:
        if not isinstance(monitor, Monitor):
            raise TypeError(
                f"monitors must be a list such as [HessianTraceMonitor()], and holds {monitor!r}."
            )
    if len({monitor.state_key for monitor in found}) < len(found):
        raise ValueError("Two monitors would log the same keys. Give one of them a prefix=.")
    return found


def states_of(monitors: Sequence[Monitor], step: int) -> dict[str, Any]:
    states = {monitor.state_key: monitor.state_dict() for monitor in monitors}
    return {"version": _VERSION, "step": step, "monitors": states}


def load_states(monitors: Sequence[Monitor], state: Any) -> int:
    """Returns the step. A monitor that was added since starts afresh."""
    if isinstance(state, Mapping) and state.get("version", 0) > _VERSION:
        raise ValueError(
            f"This state of the monitors has format {state['version']}, and this release reads up "
            f"to format {_VERSION}. Upgrade labelnoise_torch."
        )
    if not (isinstance(state, Mapping) and {"version", "step", "monitors"} <= state.keys()):
        raise ValueError(
            "This is no state of monitors: it needs the keys 'version', 'step' and 'monitors'. "
            "Pass what Tracker.state_dict() returned."
        )
    before = [dict(vars(monitor)) for monitor in monitors]
    try:
        for monitor in monitors:
            monitor._reset()
            if monitor.state_key in state["monitors"]:
                monitor.load_state_dict(state["monitors"][monitor.state_key])
    except Exception:
        for monitor, attributes in zip(monitors, before, strict=True):
            vars(monitor).update(attributes)
        raise
    return state["step"]
