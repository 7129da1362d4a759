"""Two small losses whose minimisers form a circle."""

import math

import torch
from torch import Tensor

from ..noise import CovarianceNoise
from ..objective import Objective
from ..support.validation import count


class Motor:
    """The ``k``-phase motor: under ``noise``, SGD moves around a circle at the ``rate`` ``k / 8``.

    With ``x = (p, q)`` and ``k`` equally spaced unit vectors ``eⱼ``, the loss is
    ``⅛ (‖p‖² − 1)² + ½ Σ (2 + eⱼ·p) qⱼ²``. Its drift is the gradient of nothing.

    Args:
        k: The number of phases, 3 or more.

    >>> from labelnoise_torch import LimitingDiffusion
    >>> motor = Motor(4)
    >>> speed = LimitingDiffusion(motor.objective(), motor.noise).drift().total.norm()
    >>> round(speed.item(), 6), motor.rate
    (0.5, 0.5)
    """

    def __init__(self, k: int = 4) -> None:
        if count("k", k) < 3:
            raise ValueError(f"The motor needs k=3 phases or more, got {k}.")
        angles = torch.arange(k, dtype=torch.float64) * math.tau / k
        self._phases = torch.stack([angles.cos(), angles.sin()], 1)
        self.rate = k / 8
        self.noise = CovarianceNoise(self._factor)

    def loss(self, x: Tensor) -> Tensor:
        """The loss, as a scalar tensor.

        Args:
            x: The point ``(p, q)``, of length ``2 + k``.
        """
        p, q = x[:2], x[2:]
        return (p @ p - 1) ** 2 / 8 + (2 + self._phases.to(x) @ p) @ q.square() / 2

    def _factor(self, x: Tensor) -> Tensor:
        # Off the circle a variance could turn negative, so p is put back on it.
        p, phases = x[:2] / x[:2].norm(), self._phases.to(x)
        variances = (1 + phases @ torch.stack([p[1], -p[0]])) * (2 + phases @ p)
        return torch.nn.functional.pad(variances.clamp_min(0).sqrt().diag_embed(), (0, 0, 2, 0))

    def objective(self) -> Objective:
        """The loss, starting at ``p = (1, 0)`` and ``q = 0``."""
        return Objective.from_function(self.loss, torch.eye(2 + len(self._phases)).double()[0])


class Circle:
    """A circle with uneven walls: ``⅛ (‖x‖² − 1)² (2 + x₁)²``.

    Isotropic noise gathers where the walls are low, and ``x₁`` settles at ``stationary_mean``.

    >>> Circle().loss(torch.tensor([0.0, 1.0]))
    tensor(0.)
    """

    stationary_mean = math.sqrt(3) - 2

    def loss(self, x: Tensor) -> Tensor:
        """The loss, as a scalar tensor.

        Args:
            x: The point, of length 2.
        """
        return ((x @ x - 1) * (2 + x[0])) ** 2 / 8

    def stationary_density(self, angle: Tensor) -> Tensor:
        """Where a run with isotropic noise spends its time, in the long run.

        Args:
            angle: Angles from the first axis, in radians.
        """
        return math.sqrt(3) / (math.tau * (2 + angle.cos()))

    def objective(self) -> Objective:
        """The loss, starting at ``(1, 0)``."""
        return Objective.from_function(self.loss, torch.tensor([1.0, 0.0], dtype=torch.float64))
