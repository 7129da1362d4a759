"""The limit of noisy training on the manifold: its drift, and its paths.

``limit.py`` is the public class. It reads the optimizer (``step_rule.py``), asks the noise for its
drift in a frame (``drift.py``, ``label_noise.py``, ``adam.py``), and has ``steppers.py`` follow it.
"""

from .drift import Drift
from .label_noise import examples_in
from .limit import FLOW_STEPS, LimitingDiffusion, Training, simulate
from .step_rule import (
    Group,
    StepRule,
    decaying_if_used,
    places_in,
    read_groups,
    read_moments,
    stepping_optimizer,
)
from .trajectory import Trajectory
