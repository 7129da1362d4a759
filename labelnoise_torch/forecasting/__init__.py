"""The mean path of SGD under label noise at its own learning rate, for any network.

``public.py`` has the function. It cuts the run into phases of even settings (``phases.py``), and
``flow.py`` walks through them in strides. For each stride, ``sampling.py`` draws a batch,
``force.py`` finds the mean gradient on it, and ``strides.py`` says how long the stride may be.
``scope.py`` has all that is refused.
"""

from .flow import Course, Position, follow
from .phases import Phase, add_steps
from .public import forecast
from .result import Forecast
from .scope import require_followable
from .strides import RTOL, Pace
