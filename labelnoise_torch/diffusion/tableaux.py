"""Embedded Runge-Kutta pairs whose last stage is the first of the next step."""

from dataclasses import dataclass

from torch import Tensor

from ..linalg.polynomials import combine

Weights = tuple[float, ...]


@dataclass(frozen=True)
class Tableau:
    order: int
    stages: tuple[Weights, ...]
    error: Weights
    dense: Weights  # what its interpolant adds to Hermite's cubic

    @property
    def nodes(self) -> list[float]:
        """The time of each slope, as a share of the step."""
        return [0.0, *map(sum, self.stages)]

    @property
    def stage_errors(self) -> list[float]:
        """For the point of each slope, the coefficient of its error of second order."""
        nodes = self.nodes
        rows = (zip(weights, nodes, strict=False) for weights in ((), *self.stages))
        pairs = zip(rows, nodes, strict=True)
        return [sum(a * c for a, c in row) - node**2 / 2 for row, node in pairs]

    def interpolate(
        self, start: Tensor, end: Tensor, step: float, slopes: list[Tensor], share: float
    ) -> Tensor:
        change = end - start
        first = step * slopes[0] - change
        inner = (
            change - step * slopes[-1] - first + (1 - share) * step * combine(self.dense, slopes)
        )
        return start + share * (change + (1 - share) * (first + share * inner))


BOGACKI_SHAMPINE = Tableau(
    order=3,
    stages=((1 / 2,), (0, 3 / 4), (2 / 9, 1 / 3, 4 / 9)),
    error=(-5 / 72, 1 / 12, 1 / 9, -1 / 8),
    dense=(0, 0, 0, 0),
)

DORMAND_PRINCE = Tableau(
    order=5,
    stages=(
        (1 / 5,),
        (3 / 40, 9 / 40),
        (44 / 45, -56 / 15, 32 / 9),
        (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
        (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
    ),
    error=(71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40),
    dense=(
        -12715105075 / 11282082432,
        0,
        87487479700 / 32700410799,
        -10690763975 / 1880347072,
        701980252875 / 199316789632,
        -1453857185 / 822651844,
        69997945 / 29380423,
    ),
)
