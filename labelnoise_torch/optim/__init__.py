"""Training with noise or a penalty: the optimizer wrapper, and all that it needs.

A step of label noise starts at ``NoisyOptimizer.noisy`` in ``wrapper.py``. ``label_noise.py`` opens
the mode of ``losses/interception.py``, and draws the labels that the loss's family asks for. Back
in ``wrapper.py``, ``step`` confirms that they reached the gradient.
"""

from .gradients import is_sharded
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
