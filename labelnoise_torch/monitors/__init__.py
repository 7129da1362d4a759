"""Monitors: what to measure during a run, when, and on which examples. No framework is known here.

An integration describes its framework as a ``Run``, and tells a ``MonitorRunner`` of each batch and
each step. Start reading at ``monitor.py``, and then ``runner.py``.

- What: ``measurements.py`` and ``limit.py``, on the loss of ``monitored_loss.py``.
- When, and with how much work: ``budget.py``.
- On which examples: ``sample.py`` and ``batch_attributes.py``.
- Without changing the run: ``replay.py``.
- What a user holds, subclasses and pickles: ``public.py``.
"""

from .limit import LimitMonitor
from .measurements import HessianTraceMonitor, ManifoldDistanceMonitor, SpectrumMonitor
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
from .sample import checked_data
