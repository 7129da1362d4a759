"""Training with noise or a penalty: the optimizer wrapper, and all that it needs.

To follow one step of label noise, read these four in turn:

1. ``wrapper.py``: ``NoisyOptimizer.noisy`` and ``step``;
2. ``label_noise.py``, which opens with the whole step in five lines;
3. ``losses/interception.py``, where a call of ``F.cross_entropy`` is caught;
4. ``losses/laws.py``, where ``flip_classes`` flips the label.
"""

from .label_noise import noisy
from .penalty import TracePenalty, check_penalty
from .record import describe, is_storable, rebuild
from .run import NoisyRun, run_in
from .settings import (
    Preconditioner,
    group_limit,
    is_adaptive,
    is_preconditioned,
    is_sgd,
    momentum_of,
    momentum_rate,
    nested,
    options_of,
    preconditioner_of,
    second_moment,
    stability_limit,
)
from .streams import is_distributed
from .trainer import noisy_context
from .wrapper import NoisyOptimizer
