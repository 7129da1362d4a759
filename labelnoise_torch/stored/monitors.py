"""The states and the pickles of monitors from earlier releases, in the formats of this one.

A *stretch* is a part of the run that ``LimitMonitor`` has yet to simulate.
"""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

PICKLE_KEY = "_labelnoise_monitor"  # holds the arguments and the state in a pickle

# Up to 0.3.0, a monitor was pickled as its ``__dict__``. There, each argument had an underscore
# before its name, but for these.
_RENAMED = {"every_n_steps": "_interval", "noise": "_pinned", "max_iterations": "_budget"}
# Arguments that the earliest monitors did not have, with their defaults.
_ADDED = {"batch_statistics": True, "root_diagonal": True, "method": "descent"}
# Attributes that served one fit, and which the next sets anew.
_TRANSIENT = (
    *("_source", "_seen_step", "_idle_since", "_warned", "log", "log_dict"),
    *("_examples_in_step", "_layer_noise", "_step_settings", "_sealed", "_training"),
)
_CODE_NOISE = "CovarianceNoise"  # it holds a function, so a state has only its kind


def upgraded_limit_state(state: dict[str, Any]) -> dict[str, Any]:
    """A state of ``LimitMonitor`` in format 3. Format 1 knew only SGD with one rate, and format
    2 no forecast."""
    if state.get("version") == 1:
        state = {**state, "version": 2, "moments": None, "stderr": 0.0}
    if state.get("version") == 2:
        state = {**state, "version": 3, "backlog": None, "pace": None}
    if "stretches" not in state:
        return state  # it is damaged, which the monitor reports
    # Before format 3 a stretch had no phases, and one of such SGD may lack the others too.
    stretches = [{"groups": [], "steps": 0, "phases": [], **each} for each in state["stretches"]]
    return {**state, "stretches": stretches}


def upgraded_distance_state(state: dict[str, Any]) -> dict[str, Any]:
    """A state of ``ManifoldDistanceMonitor`` in format 2. Format 1 lacked its sample's size."""
    return {**state, "version": 2, "examples": None} if state.get("version") == 1 else state


def upgraded_pickle(pickled: dict[str, Any], argument_names: Collection[str]) -> dict[str, Any]:
    """A copy of what a monitor was pickled as, in format 1. A subclass keeps its attributes."""
    if PICKLE_KEY in pickled or "_pinned" not in pickled:
        return dict(pickled)
    rest = {name: value for name, value in pickled.items() if name not in _TRANSIENT}
    arguments = {name: value for name, value in _ADDED.items() if name in argument_names}
    for name in argument_names:
        attribute = _RENAMED.get(name, f"_{name}")
        if attribute in rest:
            arguments[name] = rest.pop(attribute)
    state: dict[str, Any] = {"version": 1}
    for name in ("measured_at", "due", "cost", "latest"):
        state[name] = rest.pop(f"_{name}")
    if "start_step" in arguments:
        lack_noise = set(map(id, rest.pop("_unstorable")))
        state |= {
            "version": 2,
            "points": rest.pop("_points"),
            "stretches": [_plain(each, id(each) in lack_noise) for each in rest.pop("_stretches")],
            "moments": rest.pop("_moments", None),
            "stderr": rest.pop("_stderr", 0.0),
        }
    record = {"version": 1, "arguments": arguments, "state": state, "seconds": rest.pop("seconds")}
    return {**rest, PICKLE_KEY: record}


def _plain(stretch: Any, lacks_noise: bool) -> dict[str, Any]:
    """A pickled stretch, whose class is gone, as a state holds it."""
    fields = dict(vars(stretch))
    kind = type(fields["noise"]).__name__
    if lacks_noise or kind == _CODE_NOISE:
        fields["noise"] = {"kind": _CODE_NOISE}
    elif fields["noise"] is not None:
        fields["noise"] = {"kind": kind, **asdict(fields["noise"])}
    fields["groups"] = [dict(vars(group)) for group in fields.get("groups") or ()]
    return fields
