"""The objective: the user's loss on the data, as a function of the weights.

It appears at four scales. To follow a measurement, read these in turn:

    objective.py    ``Objective``, the public class
    spec.py         ``ObjectiveSpec``, the immutable description behind it
    point_loss.py   ``PointLoss``, that loss while the model is held at one point
    batch_loss.py   ``BatchLoss``, its value and graph on one batch

They call on the checks, which ``checks.py`` lists, and on the files that run the user's code
without changing it: ``recorder.py``, ``model_state.py``, ``isolation.py`` and ``snapshot.py``. Only
a sharded model needs ``shards.py``, ``sketch.py`` and ``sharded_hessian.py``.
"""

from .averaging import GROUPS
from .batch_loss import REENTRANT, AveragedLoss, BatchLoss, Cost, estimating_memory
from .batches import (
    EMPTY,
    BatchIndex,
    Pieces,
    as_batches,
    batch_size,
    is_one_share,
    joined,
    known_length,
    leading_shape,
    on_guessed_batches,
    prepared,
    size_with_rest,
    some_batches,
    take,
)
from .checks import Check, CheckCache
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
from .isolation import LARGEST_COPY, Isolation, Reach, Sink, copied_iterator
from .model_state import (
    ModelState,
    Modes,
    may_follow_training,
    modules_of,
    named_weights,
    refuse_unmeasurable,
    spans_ranks,
)
from .modes import ModeFinder, own_noise
from .objective import (
    Objective,
    checkpoint_for,
    loss_of_a_batch,
    objective_of,
    plain_spec_of,
    spec_of,
)
from .point_loss import PointLoss, cost_of_first_batch
from .ranks import PeerFailedError, Ranks
from .rebatching import (
    UncuttableError,
    batches_at_once,
    in_pieces,
    is_same_loss,
    merged,
    merged_numbers,
    within_memory,
)
from .sharded_hessian import ShardedHessian, sharded_probe
from .shards import Shards, drop_distributed_hooks, reshard
from .snapshot import Snapshot
from .spec import ObjectiveSpec
from .training_step import (
    ASK_FOR_LOSS,
    call_training_step,
    loss_in,
    refuse_unsafe_replay,
    silence,
    transfer_hook,
)
