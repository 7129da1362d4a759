"""The mean path of SGD under label noise at its own learning rate, for any network.

``public.py`` has the function. It cuts the run into phases of even settings (``phases.py``), and
``flow.py`` walks through them in strides. For each stride, ``sampling.py`` draws a batch,
``force.py`` finds the mean gradient on it, and ``strides.py`` says how long the stride may be,
from the measurements in ``pace.py``.
``scope.py`` refuses what it cannot follow, and ``validity.py`` a jitter that is too large.
"""

from .flow import Course, Position, follow
from .pace import Pace
from .phases import Phase, add_steps
from .public import forecast, trace_at
from .result import Forecast
from .scope import require_followable
from .strides import RTOL
