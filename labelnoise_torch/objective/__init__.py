"""The loss that is measured: over all the data, at one point, and on one batch."""

from .batch_loss import AveragedLoss, BatchLoss
from .batches import BatchIndex, batch_size, joined, leading_shape, map_tensors, prepared, take
from .checks import CheckCache
from .cost import Cost, cost_of_first_batch
from .hessian import (
    DETACHED,
    LEFT_OUT,
    SURROGATE,
    NotFiniteDerivativeError,
    batch_hessian,
    caveats,
    has_second_derivative,
    hessian,
    is_twice_differentiable,
    operator,
)
from .isolation import ASK_FOR_LOSS, LARGEST_COPY, Isolation, Reach, Sink, copied_iterator
from .loaders import EMPTY, as_batches, is_one_share, known_length
from .merging import batches_at_once, is_same_loss, merged
from .model_state import ModelState, Modes, may_follow_training, refuse_unmeasurable, spans_ranks
from .modes import ModeFinder
from .objective import Objective, loss_of_a_batch, objective_of, plain_spec_of, spec_of
from .outcomes import GROUPS
from .own_noise import own_noise
from .pieces import within_memory
from .point_loss import PointLoss
from .ranks import PeerFailedError, Ranks
from .selection import modules_of, named_weights
from .snapshot import Snapshot
from .spec import ObjectiveSpec
from .training_step import call_training_step, loss_in, refuse_unsafe_replay, silence, transfer_hook

__all__ = [
    "ASK_FOR_LOSS",
    "DETACHED",
    "EMPTY",
    "GROUPS",
    "LARGEST_COPY",
    "LEFT_OUT",
    "SURROGATE",
    "AveragedLoss",
    "BatchIndex",
    "BatchLoss",
    "CheckCache",
    "Cost",
    "Isolation",
    "ModeFinder",
    "ModelState",
    "Modes",
    "NotFiniteDerivativeError",
    "Objective",
    "ObjectiveSpec",
    "PeerFailedError",
    "PointLoss",
    "Ranks",
    "Reach",
    "Sink",
    "Snapshot",
    "as_batches",
    "batch_hessian",
    "batch_size",
    "batches_at_once",
    "call_training_step",
    "caveats",
    "copied_iterator",
    "cost_of_first_batch",
    "has_second_derivative",
    "hessian",
    "is_one_share",
    "is_same_loss",
    "is_twice_differentiable",
    "joined",
    "known_length",
    "leading_shape",
    "loss_in",
    "loss_of_a_batch",
    "map_tensors",
    "may_follow_training",
    "merged",
    "modules_of",
    "named_weights",
    "objective_of",
    "operator",
    "own_noise",
    "plain_spec_of",
    "prepared",
    "refuse_unmeasurable",
    "refuse_unsafe_replay",
    "silence",
    "spans_ranks",
    "spec_of",
    "take",
    "transfer_hook",
    "within_memory",
]
