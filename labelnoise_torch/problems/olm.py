"""The overparametrised linear model, on which label noise recovers a sparse vector.

    L(u, v) = ‖Z (u² − v²) − y‖² / 2n        Z: (n, d) inputs, y: (n,) targets, u and v: (d,)

Where the data is fitted, ``tr H = 4 Σⱼ mean(Zⱼ²) (uⱼ² + vⱼ²)``. For given weights ``w = u² − v²``
its least value is a weighted ℓ1 norm of ``w``, which is why a flat minimiser is sparse.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linprog
from torch import Tensor, nn

from ..objective import Objective
from ..support.randomness import generator_for, normal, resolve_seed, signs
from ..support.validation import count, non_negative


class _Network(nn.Module):
    def __init__(self, dimensions: int, scale: float, linearised: bool) -> None:
        super().__init__()
        self.u = nn.Parameter(torch.full((dimensions,), scale, dtype=torch.float64))
        self.v = nn.Parameter(torch.full((dimensions,), scale, dtype=torch.float64))
        self._scale, self._linearised = scale, linearised

    def weights(self) -> Tensor:
        if self._linearised:
            return 2 * self._scale * (self.u - self.v)
        return self.u.square() - self.v.square()

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weights()


class OLM:
    """``f(z) = z · (u² − v²)`` on ``n < d`` examples of a sparse linear map, with ``x = (u, v)``.

    Label noise recovers a ``truth`` with ``κ`` non-zero entries from about ``κ ln d`` examples. The
    linearised model cannot: its expected squared error stays above ``1 − n/d`` of the truth's.

    Args:
        examples: ``n``.
        dimensions: ``d``.
        sparsity: The number of entries of ``truth`` that are ±1 and not zero.
        distribution: Of the inputs: ``"gaussian"`` or ``"rademacher"``.
        seed: Fixes ``inputs``, ``truth`` and ``targets``.

    >>> problem = OLM(20, 40, 2, seed=0)
    >>> bool((problem.sparse_solution() - problem.truth).norm() < 1e-8)
    True
    """

    def __init__(
        self,
        examples: int,
        dimensions: int,
        sparsity: int,
        *,
        distribution: str = "gaussian",
        seed: int | None = None,
    ) -> None:
        dimensions = count("dimensions", dimensions)
        if count("examples", examples) >= dimensions or count("sparsity", sparsity) > dimensions:
            raise ValueError("The OLM needs examples < dimensions and sparsity <= dimensions.")
        if distribution not in ("gaussian", "rademacher"):
            raise ValueError(
                f"distribution must be 'gaussian' or 'rademacher', got {distribution!r}."
            )
        generator = generator_for(torch.device("cpu"), resolve_seed(seed))
        self.truth = torch.zeros(dimensions, dtype=torch.float64)
        support = torch.randperm(dimensions, generator=generator)[:sparsity]
        self.truth[support] = signs((sparsity,), self.truth, generator)
        draw = normal if distribution == "gaussian" else signs
        self.inputs = draw((examples, dimensions), self.truth, generator)
        self.targets = self.inputs @ self.truth
        self._powers = self.inputs.square().mean(0)

    def model(self, scale: float = 1.0, *, linearised: bool = False) -> _Network:
        """The model at ``u = v = scale``, or its linearisation. ``.weights()`` gives ``w``.

        Args:
            scale: The starting value of every entry of ``u`` and ``v``.
            linearised: Whether to make the model linear in its parameters around that start.
        """
        return _Network(len(self.truth), float(scale), linearised)

    @staticmethod
    def criterion(output: Tensor, target: Tensor) -> Tensor:
        """``mean ½ (f − y)²``, for which label noise has ``c = std² / batch size``.

        Args:
            output: The model's outputs.
            target: The targets, of the same shape.
        """
        return F.mse_loss(output, target) / 2

    def objective(self, model: nn.Module | None = None) -> Objective:
        """The loss on this problem's data.

        Args:
            model: One from ``model()``; by default a new one.
        """
        model = self.model() if model is None else model
        return Objective(model, (self.inputs, self.targets), criterion=self.criterion)

    @staticmethod
    def weights(x: Tensor) -> Tensor:
        """``w = u² − v²``, along the last dimension.

        Args:
            x: The parameters ``(u, v)``, flat.
        """
        u, v = x.chunk(2, -1)
        return u.square() - v.square()

    @staticmethod
    def canonical(weights: Tensor) -> Tensor:
        """The ``x`` of least trace that gives these weights.

        Args:
            weights: The vector ``w``.
        """
        return torch.cat([weights.clamp_min(0), (-weights).clamp_min(0)], -1).sqrt()

    def trace(self, x: Tensor) -> Tensor:
        """``tr H`` at a point on the manifold.

        Args:
            x: The parameters ``(u, v)``, flat.
        """
        return 4 * x.square() @ self._powers.repeat(2).to(x)

    def project(self, x: Tensor) -> Tensor:
        """The exact ``Φ(x)``. No entry of ``x`` may be zero.

        Args:
            x: The parameters ``(u, v)``, flat.
        """
        if not x.all():
            raise ValueError("The closed form of Φ needs every entry of x to be non-zero.")
        logs, inputs, targets = x.abs().log(), self.inputs.to(x), self.targets.to(x)
        return x.sign() * _balance(logs, inputs, targets).exp()

    def label_noise_flow(self, x: Tensor, time: float, c: float = 1.0) -> Tensor:
        """The exact limit for ``Σ = cH``, at a slow ``time``, from ``Φ(x)``.

        It is ``Y(t) = Φ(Y(0) · exp(−2 c a t))``, where ``aⱼ`` is the mean square of input ``j``.

        Args:
            x: The parameters ``(u, v)``, flat.
            time: The slow time.
            c: The size of the label noise: ``std² / batch size``.
        """
        decay = 2 * c * non_negative("time", time) * self._powers.repeat(2).to(x)
        logs, inputs, targets = self.project(x).abs().log(), self.inputs.to(x), self.targets.to(x)
        # In stages, as Newton's method is slow from far away.
        for _ in range(stages := 1 + int(decay.max())):
            logs = _balance(logs - decay / stages, inputs, targets)
        return x.sign() * logs.exp()

    def sparse_solution(self) -> Tensor:
        """The weights at which the label-noise flow ends: least weighted ℓ1 norm that fits."""
        inputs, costs = self.inputs.numpy(), self._powers.repeat(2).numpy()
        result = linprog(costs, A_eq=np.hstack([inputs, -inputs]), b_eq=self.targets.numpy())
        if not result.success:
            raise RuntimeError(f"The linear program failed: {result.message}")
        positive, negative = torch.from_numpy(result.x).chunk(2)
        return positive - negative


def _balance(logs: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    """``log |Φ|``: Newton on the convex ``½ Σ (u² e^2θ + v² e^−2θ) − μ·y``, ``θ = Zᵀμ``."""
    rows = torch.cat([inputs, -inputs], 1)
    eps = torch.finfo(logs.dtype).eps
    for attempt in range(500):
        squares = (2 * logs).exp()
        misfit = rows @ squares - targets
        # Near the edge of the manifold the system is ill-conditioned, and rounding sets in early.
        tolerance = 100 * eps if attempt < 100 else eps**0.65
        if misfit.norm() <= tolerance * (rows.abs() @ squares).norm():
            return logs
        step = (
            torch.linalg.lstsq(2 * rows * squares @ rows.T, misfit[:, None]).solution[:, 0] @ rows
        )
        # No square may change by more than a factor of e, within which the quadratic model holds.
        logs = logs - step / max(1.0, 2 * step.abs().max().item())
    raise RuntimeError(f"The closed form of Φ did not converge: the misfit is {misfit.norm():.3g}.")
