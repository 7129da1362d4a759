"""Monitors: what to measure during a run, when, and on which examples. No framework is known here.

An integration describes its framework as a ``Run``, and tells a ``MonitorRunner`` of each batch and
each step. Start reading at ``monitor.py``, and then ``runner.py``.

- What: ``trace.py``, ``distance.py``, ``spectrum.py`` and ``limit.py``.
- When, and for how long: ``schedule.py``. How large a fixed sample can be: ``budget.py``.
- On which examples: ``pool.py`` draws them, from ``sample.py`` or ``given.py``, which use
  ``held.py``. ``monitored_loss.py`` joins them to the loss, with ``batch_attributes.py``.
- Without changing the run: ``replay.py``.
- What a user holds, subclasses and pickles: ``public.py``.
"""

from .distance import ManifoldDistanceMonitor
from .given import checked_data
from .limit import FORECAST_INSTEAD, LimitMonitor
from .monitor import Monitor
from .public import (
    PublicMonitor,
    checked_monitors,
    constructor_of,
    load_states,
    monitor_of,
    states_of,
)
from .run import LoaderInfo, Run, RunLength, bare_model, bare_optimizer, describe_loader
from .runner import MonitorRunner
from .spectrum import SpectrumMonitor
from .trace import HessianTraceMonitor
