"""What the theory assumes, how that is checked, and the error for when it does not hold.

The minimisers have to form a smooth manifold. That needs a loss without kinks, and a *spectral
gap*: the eigenvalues of the Hessian split into those of the normal space, which stand clear of
zero, and those of the tangent space, which are only rounding.

At an *edge* of the manifold the Hessian loses rank, as at a matrix of low rank or where units
saturate. Some normal eigenvalues are then on their way to zero, and the others are called *firm*.
"""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor

from ..objective import ObjectiveSpec
from ..support.failures import Attempt
from ..support.randomness import generator_for, normal
from ..support.rounding import epsilon

# The smallest ratio between the last normal eigenvalue and the first tangent one.
MINIMUM_GAP = 1e3
# The same, between the firm eigenvalues and those that vanish at an edge of the manifold.
EDGE_GAP = 1e4
# Against the top eigenvalue: a stable run needs a million steps to feel one that is below this.
_SOFT = 1e-6

# Powers of the machine epsilon, for ``epsilon(like, power)``. The figures are for float64, in
# which the geometry is computed wherever the model allows it.
# 1e-11: the noise in a spectrum, at a point that is itself on the manifold only to rounding.
SPECTRUM_NOISE = 0.7
# 2e-12: a share of a sum that cannot change its trusted digits.
DISPENSABLE = 0.75
# 1e-8: a change that shows in a first derivative, and is lost to rounding in the value.
HALF_THE_DIGITS = 0.5
# 5e-7: a misfit or a singular value whose square is only a thousand roundings.
BARELY_RESOLVED = 0.4

_FOURTH_DIFFERENCE = (1, -4, 6, -4, 1)
# Against the slope itself. A smaller jump, such as softplus has at its threshold, does not matter,
# and nor does one that the rounding of a fourth difference could explain.
_SMALLEST_JUMP, _JUMP_ROUNDINGS = 1e-6, 300
# When the interval is halved, the roughness of a jump stays, and that of a crowd of jumps falls by
# √2. It falls by 2 where only the curvature jumps, by 16 where all is smooth, and grows at a pole.
_HALVINGS, _FALL_OF_A_JUMP = 16, (2**-0.5, 2**0.75)
_MOST_HALVINGS = 40
# The line is cut to these shares of its length, until the loss is defined on all of it.
_LINE_LENGTHS = (1.0, 0.1, 0.01)


class AssumptionError(ValueError):
    """An assumption of the theory does not hold here. The message says which, and what to do.

    >>> import torch
    >>> import labelnoise_torch as ln
    >>> saddle = ln.Objective.from_function(lambda x: x[0] ** 2 - x[1] ** 2, torch.zeros(2))
    >>> try:
    ...     ln.Manifold(saddle).project()
    ... except ln.AssumptionError as error:
    ...     print(str(error).partition(":")[0])
    The point is a saddle, not a minimiser
    """


class NoMinimiserError(AssumptionError):
    """Only infinite outputs would give the least loss."""

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "The loss has no finite minimiser: cross-entropy on hard labels falls for ever as "
            "the logits grow, so there is no manifold. Use objective.under(LabelNoise(flip=...)) "
            "or label smoothing."
        )


class NoGapError(AssumptionError):
    """The rank of the Hessian is unclear. The point may still be at an edge of the manifold."""

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "The Hessian has no spectral gap: its eigenvalues fade into rounding error, so its "
            "rank and the tangent space are not defined. Examples may be nearly equal, or the "
            "minimum flat."
        )


def saddle_error(eigenvalue: float) -> AssumptionError:
    return AssumptionError(
        f"The point is a saddle, not a minimiser: the Hessian has the eigenvalue {eigenvalue:.3g}. "
        "Move the start a little, for example away from all-zero weights."
    )


def is_negligible(part: Tensor, whole: Tensor) -> bool:
    return bool(part.norm() <= epsilon(part, HALF_THE_DIGITS) * whole.norm())


def numerical_rank(values: Tensor, noise: float) -> tuple[int, float]:
    """The rank and the gap of descending ``values``, whose rounding is ``noise`` times the largest.

    The rank counts those that stand clear of the rounding. The gap is the ratio between the last
    of those and the first of the rest, which counts as no less than the rounding.
    """
    floor = noise * values.abs().max().item()
    rank = int((values > MINIMUM_GAP * floor).sum())
    if rank in (0, len(values)):
        return rank, math.inf
    return rank, values[rank - 1].item() / max(values[rank:].abs().max().item(), floor)


def require_gap(eigenvalues: Tensor, noise: float) -> None:
    """For descending ``eigenvalues``, whose rounding is ``noise`` times the largest."""
    rank, gap = numerical_rank(eigenvalues, noise)
    if not (rank and gap >= MINIMUM_GAP):
        raise NoGapError


def firm_rank(eigenvalues: Tensor, noise: float) -> int | None:
    """How many of the descending ``eigenvalues`` are firm, or ``None`` if this is no edge.

    Those that vanish come after a steep fall. Or else they are too small for a run to feel, and
    still stand clear of the rounding, which is ``noise`` times the largest.
    """
    is_firm = eigenvalues > _SOFT * eigenvalues[:1]
    falls = (is_firm[:-1] & (eigenvalues[:-1] > EDGE_GAP * eigenvalues[1:])).nonzero()
    if len(falls):
        return int(falls[0]) + 1
    is_resolved = bool(eigenvalues[-1] > MINIMUM_GAP * noise * eigenvalues[0])
    return int(is_firm.sum()) if is_resolved and not is_firm.all() else None


def has_kink(objective: ObjectiveSpec, x: Tensor, lines: int) -> bool:
    """Whether the gradient on the first batch jumps, along some random lines through ``x``.

    A list of operations cannot tell: ``x * (x > 0)`` has a kink, and the clamp in ``F.normalize``
    is never reached. On each line, the model's activations move by about their own size.
    """
    with objective.alone_at(x) as loss:
        index, batch = next(loss.batches())
        spread, generator = loss.spread(), generator_for(x.device, "kinks")

    def slope(direction: Tensor, position: float) -> float:
        """NaN outside the domain of the loss."""
        with (
            Attempt(ValueError, ArithmeticError),
            objective.alone_at(x + position * direction) as there,
        ):
            return (there.evaluate(batch, index).gradient() @ direction).item()
        return math.nan

    floor = max(_SMALLEST_JUMP, _JUMP_ROUNDINGS * epsilon(x))
    for _ in range(lines):
        direction = spread * normal(x.shape, x, generator)
        for length in _LINE_LENGTHS:
            jumps = _jumps(partial(slope, length * direction), floor)
            if jumps is not None:
                break
        if jumps:
            return True
    return False


def _roughness(values: list[float]) -> float:
    """The size of the fourth difference of five values, which is zero for a cubic."""
    return abs(math.fsum(a * b for a, b in zip(_FOURTH_DIFFERENCE, values, strict=True)))


def _jumps(function: Callable[[float], float], floor: float) -> bool | None:
    """Whether it jumps between −1 and 1, by more than ``floor`` times its size, or ``None`` if it
    is not finite there. The interval is halved again and again, around its roughest place."""
    start, spacing = -1.0, 0.5
    values = [function(start + place * spacing) for place in range(5)]
    size, history = max(map(abs, values)), list[float]()
    for _ in range(_MOST_HALVINGS):
        spacing /= 2
        finer = [
            function(start + place * spacing) if place % 2 else values[place // 2]
            for place in range(9)
        ]
        if not all(map(math.isfinite, finer)):
            return None
        roughness, first = max((_roughness(finer[i : i + 5]), i) for i in range(5))
        start, values = start + first * spacing, finer[first : first + 5]
        history.append(roughness)
        if roughness <= floor * size:
            return False
        if len(history) > _HALVINGS:
            fall = (history[-1 - _HALVINGS] / roughness) ** (1 / _HALVINGS)
            if _FALL_OF_A_JUMP[0] < fall < _FALL_OF_A_JUMP[1]:
                return True
    return False
