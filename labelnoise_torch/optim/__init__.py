"""The optimizer wrapper, its random streams, and its adapter for a Trainer."""

from .gradients import is_sharded
from .nesting import nested, run_in
from .penalty import TracePenalty, check_penalty
from .perturbing import noisy
from .record import describe, is_storable, rebuild
from .run import NoisyRun
from .settings import (
    Preconditioner,
    group_limit,
    is_adaptive,
    is_preconditioned,
    is_sgd,
    momentum_of,
    momentum_rate,
    options_of,
    preconditioner_of,
    second_moment,
    stability_limit,
)
from .streams import is_distributed
from .trainer import noisy_context
from .wrapper import NoisyOptimizer

__all__ = [
    "NoisyOptimizer",
    "NoisyRun",
    "Preconditioner",
    "TracePenalty",
    "check_penalty",
    "describe",
    "group_limit",
    "is_adaptive",
    "is_distributed",
    "is_preconditioned",
    "is_sgd",
    "is_sharded",
    "is_storable",
    "momentum_of",
    "momentum_rate",
    "nested",
    "noisy",
    "noisy_context",
    "options_of",
    "preconditioner_of",
    "rebuild",
    "run_in",
    "second_moment",
    "stability_limit",
]
