"""The mean path of SGD under label noise at its own learning rate, for any network.

Start at ``public.py``, and then read ``flow.py``, which walks through the run in strides.

- The run: ``phases.py`` cuts it where the rates change, and ``settings.py`` describes one phase.
- A stride: ``sampling.py`` draws its batch, and ``force.py`` finds the mean gradient on that, with
  a probe from ``signs.py``.
- Its length: ``strides.py``, from the measurements in ``pace.py``.
- Refusals: ``scope.py`` for an optimizer or a loss, and ``validity.py`` for too large a jitter.
"""

from .flow import Course, Position, follow
from .pace import Pace
from .phases import Phase, add_steps
from .public import forecast, trace_at
from .result import Forecast
from .scope import require_followable
from .strides import RTOL
