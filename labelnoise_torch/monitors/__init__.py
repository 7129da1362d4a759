"""What to measure during a run, when, and on which sample. No framework is known here."""

from .census import Census, census_of
from .collection import checked_monitors, load_states, states_of
from .distance import ManifoldDistanceMonitor
from .given import checked_data
from .limit import LimitMonitor
from .monitor import Monitor
from .run import Length, Run
from .spectrum import SpectrumMonitor
from .trace import HessianTraceMonitor
from .watch import Watch

__all__ = [
    "Census",
    "HessianTraceMonitor",
    "Length",
    "LimitMonitor",
    "ManifoldDistanceMonitor",
    "Monitor",
    "Run",
    "SpectrumMonitor",
    "Watch",
    "census_of",
    "checked_data",
    "checked_monitors",
    "load_states",
    "states_of",
]
