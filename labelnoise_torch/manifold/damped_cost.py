"""Whether damped Gauss-Newton steps apply, and take fewer flops than L-BFGS:

    steps · (M³ / 3 + the Gram matrix + a backward pass for each direction)  <  passes · one pass

``M`` is the number of rows of the Gram matrix. The clock has no say, so results are repeatable.
"""

from ..linalg.lbfgs import memory_size
from ..objective import BatchLoss, PointLoss, batches_at_once, cost_of_first_batch
from .matrix_free import has_room_for_gram
from .misfit import Misfit, is_modelled

TYPICAL_STEPS = 12
# L-BFGS needs more passes as the outputs grow.
_FEWEST_PASSES, _OUTPUTS_PER_PASS, _MOST_PASSES = 80, 6, 500
# For each node of the graph, starting a whole pass, or one more backward pass, takes as long as:
_STARTING_A_PASS, _STARTING_A_BACKWARD = 5e6, 1.2e6
_MARGIN = 1.5  # as the steps are wasted if they do not arrive
_FLOPS_OF_MEMORY = 40  # for each number that L-BFGS remembers, whose time goes on reading it


def misfit_if_steps_pay(loss: PointLoss) -> Misfit | None:
    """For a loss with a floor. ``None`` if the steps do not apply, or L-BFGS should be quicker."""
    if loss.ranks.size > 1 or (first := loss.first()) is None or not is_modelled(first):
        return None
    entries = list[int]()
    loss.visit(lambda batch: entries.append(_entries(batch)))
    # A softmax has a row less than it has classes, so there are at least half as many rows.
    if sum(entries) > 2 * len(loss.x) or not has_room_for_gram(sum(entries), loss.x):
        return None
    count = len(entries)
    if count > 1 and batches_at_once(cost_of_first_batch(loss), loss.x.device) < count:
        return None
    misfit = Misfit.of(loss)
    # With more rows than weights, the Gram matrix is singular, and larger than the Hessian.
    if misfit is None or misfit.curved_rows > len(loss.x) or not misfit.is_whole:
        return None
    if not (all(each.is_separable for each in misfit.jacobians) and misfit.has_room):
        return None
    return misfit if _pays(misfit, len(loss.x), len(first.output_graph.inputs)) else None


def _pays(misfit: Misfit, parameters: int, nodes: int) -> bool:
    """By the flops of both, where the graph of each batch has about so many ``nodes``."""
    rows = len(misfit.r)
    step, one_pass = rows**3 / 3, float(_FLOPS_OF_MEMORY * memory_size(parameters) * parameters)
    for each in misfit.jacobians:
        plain = 3 * each.forward_flops + _STARTING_A_PASS * nodes
        backward = each.forward_flops + _STARTING_A_BACKWARD * nodes
        step += 2 * plain + each.width * backward + each.gram_flops(rows)
        one_pass += plain
    passes = min(_FEWEST_PASSES + rows / _OUTPUTS_PER_PASS, _MOST_PASSES)
    return _MARGIN * TYPICAL_STEPS * step < passes * one_pass


def _entries(batch: BatchLoss) -> int:
    return sum(outputs.numel() for outputs in batch.outputs)
