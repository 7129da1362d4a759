"""A monitor as a user holds, subclasses and stores it: a thin class over a ``Monitor``.

The two are kept apart so that a subclass is free to have a ``data`` or a ``prefix`` of its own, and
so that libraries, which open any dataclass that they meet, leave a monitor and its data alone.
"""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, ClassVar, Concatenate, ParamSpec

from ..stored.monitors import PICKLE_KEY, upgraded_pickle
from .monitor import Monitor

P = ParamSpec("P")

_PICKLE_FORMAT = 1
_GROUP_FORMAT = 1  # of the states of several monitors, with their step
# Lightning puts these methods of the module on each callback, at every fit.
_SET_BY_LIGHTNING = ("log", "log_dict")


class PublicMonitor:
    """Each public class names the kind of ``Monitor`` that it ``holds``, and gets its help."""

    keys: ClassVar[tuple[str, ...]]
    _monitor_class: ClassVar[type[Monitor]]
    _monitor: Monitor

    def __init_subclass__(cls, holds: type[Monitor] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if holds is not None:
            cls._monitor_class, cls.keys = holds, holds.keys
            # Its docstring ends in its own arguments, to which the shared ones are added.
            own, shared = (inspect.cleandoc(each.__doc__ or "") for each in (holds, Monitor))
            cls.__doc__ = own + shared.partition("Args:")[2]
            # Pickles then name the class as users do, and its file is free to move.
            cls.__module__ = __name__.partition(".")[0]

    def __setattr__(self, name: str, value: Any) -> None:
        arguments = self._monitor.arguments() if "_monitor" in vars(self) else {}
        if arguments.get(name, value) is not value:
            warnings.warn(
                f"Setting {type(self).__name__}.{name} does not change what is measured. Pass "
                f"{name}= when you make the monitor, or give your own attribute another name.",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    @property
    def seconds(self) -> float:
        """The wall time spent on measuring, with an equal part of what all monitors share."""
        return self._monitor.account.seconds

    @seconds.setter
    def seconds(self, value: float) -> None:
        self._monitor.account.seconds = value

    @property
    def state_key(self) -> str:
        """The name of its state in a checkpoint."""
        return self._monitor.state_key

    def state_dict(self) -> dict[str, Any]:
        """Its schedule and its last values, as plain data. It holds no training data."""
        return self._monitor.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what ``state_dict`` returned, in this release or an earlier one."""
        self._monitor.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """Its arguments and its state, beside any attributes of a user's subclass."""
        own = {name: value for name, value in vars(self).items() if name not in _SET_BY_LIGHTNING}
        monitor = own.pop("_monitor")
        own[PICKLE_KEY] = {
            "version": _PICKLE_FORMAT,
            "arguments": monitor.arguments(),
            "state": monitor.state_dict(),
            "seconds": monitor.account.seconds,
        }
        return own

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        kind = self._monitor_class
        own = upgraded_pickle(pickled, [each.name for each in fields(kind)])
        record = own.pop(PICKLE_KEY, None)
        vars(self).update(own)
        if record is None:
            return  # a subclass has pickled all of its ``__dict__``
        if record["version"] > _PICKLE_FORMAT:
            raise ValueError(
                f"This pickled {type(self).__name__} has format {record['version']}, and this "
                f"release reads up to format {_PICKLE_FORMAT}. Upgrade labelnoise_torch."
            )
        # The constructor would look at the data, which may not be wholly unpickled yet.
        self._monitor = monitor = kind.__new__(kind)
        vars(monitor).update(record["arguments"], name=type(self).__name__)
        monitor.reset_state()
        monitor.load_state_dict(record["state"])
        monitor.account.seconds = record["seconds"]


def constructor_of(kind: Callable[P, Monitor]) -> Callable[Concatenate[Any, P], None]:
    """The ``__init__`` of a public class. Its signature is that of ``kind``, for ``help``, for
    editors and for LightningCLI."""

    def __init__(self: PublicMonitor, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._monitor = kind(*args, **kwargs)
        self._monitor.name = type(self).__name__

    vars(__init__)["__signature__"] = inspect.signature(vars(kind)["__init__"])
    return __init__


def monitor_of(public: PublicMonitor) -> Monitor:
    return public._monitor


def checked_monitors(monitors: Any) -> list[PublicMonitor]:
    """A user's ``monitors=``, as a list."""
    found = list(monitors) if isinstance(monitors, Iterable) else [monitors]
    for monitor in found:
        if not isinstance(monitor, PublicMonitor):
            raise TypeError(
                f"monitors must be a list such as [HessianTraceMonitor()], and holds {monitor!r}."
            )
    if len({monitor.state_key for monitor in found}) < len(found):
        raise ValueError("Two monitors would log the same keys. Give one of them a prefix=.")
    return found


def states_of(monitors: Sequence[PublicMonitor], step: int) -> dict[str, Any]:
    """One state for several monitors, where no framework keeps them."""
    states = {monitor.state_key: monitor.state_dict() for monitor in monitors}
    return {"version": _GROUP_FORMAT, "step": step, "monitors": states}


def load_states(monitors: Sequence[PublicMonitor], state: Any) -> int:
    """Load what ``states_of`` returned, or on an error nothing, and return its step.

    A monitor that was added since starts afresh.
    """
    if isinstance(state, Mapping) and state.get("version", 0) > _GROUP_FORMAT:
        raise ValueError(
            f"This state of the monitors has format {state['version']}, and this release reads up "
            f"to format {_GROUP_FORMAT}. Upgrade labelnoise_torch."
        )
    if not (isinstance(state, Mapping) and {"version", "step", "monitors"} <= state.keys()):
        raise ValueError(
            "This is no state of monitors: it needs the keys 'version', 'step' and 'monitors'. "
            "Pass what Tracker.state_dict() returned."
        )
    before = [(each, dict(vars(each))) for each in [*monitors, *map(monitor_of, monitors)]]
    try:
        for monitor in monitors:
            monitor_of(monitor).reset_state()
            if monitor.state_key in state["monitors"]:
                monitor.load_state_dict(state["monitors"][monitor.state_key])
    except Exception:
        for each, attributes in before:
            vars(each).update(attributes)
        raise
    return state["step"]
