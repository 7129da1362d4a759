"""The mean gradient that a jittering run meets, from two passes over one batch.

With ``S`` for the learning rates and ``Σ`` for the covariance of the noise in a step's gradient,

    force = ∇ (L + ¼ tr(S Σ))

which for ``Σ = c G`` is the trace penalty at the strength ``η c / 4``. As there, a random probe
``p`` of the outputs' shape is held fixed, and ``u = Jᵀ p`` has the covariance ``Σ``. Then

    ∇ ¼ uᵀ S u = ½ (∂u/∂x) S u ≈ (u(x + ε S u) − u(x)) / 2ε

The difference is not small: ``ε S u`` is about as large as the jitter of the real run. So it flips
some of the gates of a ReLU, and counts the jumps in ``u`` that autograd would miss. That is the
term for the kinks. It holds for any kink, however it is written, and needs no second derivative.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..diffusion import examples_in
from ..objective import BatchLoss, PointLoss
from ..support.randomness import generator_for, mix, signs
from ..support.rounding import epsilon
from .signs import orthogonal_signs

Rates = Sequence[tuple[slice, float]]  # parts of a flat point, each with its share of the top rate
_INDICES = 2**16  # of batches, which seed their dropout. A loss call keeps a note on each
_NEAR = 0.25  # of the reach, for a second look at the response
_FRESH_SHARE = 0.1  # of each vector of the power method, so that a new top direction is found


@dataclass(frozen=True)
class Sample:
    """What one probe has shown. ``s`` is the rates over the largest, and ``G`` is the batch's."""

    energy: float  # uᵀ s u, whose mean is tr(s Σ)
    heat: float  # forceᵀ s force, which is mostly the forecast's own noise
    curvature: float  # along s u, and so no more than the top eigenvalue of √s G √s


@dataclass(frozen=True)
class Response:
    """How the network answers to a probe's move ``δ``."""

    curvature: float
    echo: float  # the squared change of the loss's slope, over the squares of probe and reach
    roughness: float  # ‖u(x + δ) − u(x)‖² / ‖u‖², which is 2 if nothing of u is left
    bending: float  # the part of that which grows as ‖δ‖², less the part which grows as ‖δ‖


@dataclass(frozen=True)
class Probing:
    """The noise that a probe stands for, and how far it moves the weights."""

    batch_size: float
    labels: float  # the factor for the variance of the labels
    examples: float  # and for that from one example's gradient to another's
    rate: float  # the largest
    reach: float  # ε times that rate


@dataclass(frozen=True)
class _Moved:
    """A batch after a probe's move."""

    there: BatchLoss
    reach: float
    probes: list[Tensor]
    size: float  # of a real step's noise, against that of this batch
    shifts: list[Tensor]  # of the loss's slopes in its outputs
    energy: float
    curvature: float


class Forces:
    """Runs batches near a point ``x``. The model is held at ``loss.x``, which is written to, and
    all its gradients are added up in ``total``."""

    def __init__(self, loss: PointLoss, seed: int, is_reentrant: bool) -> None:
        self._loss, self._seed = loss, seed
        self.total = torch.zeros_like(loss.x)
        for leaf, part in zip(loss.leaves, loss.state.split(self.total), strict=True):
            leaf.grad = part
        # Reentrant checkpointing hides its parameters, and refuses to be told which are wanted.
        self._wanted = None if is_reentrant else loss.leaves
        self._top: list[Tensor] = []  # the power method's vector, in the shape of the outputs

    def find(self, x: Tensor, batch: Any, number: int, rates: Rates, probing: Probing) -> Sample:
        """Leaves the force in ``total``. ``number`` counts the probes."""
        moved = self._probed(x, batch, number, rates, probing)
        gain, there = probing.rate / (2 * moved.reach), moved.there
        self.total.mul_(-gain)
        # The loss gets its slope at x. The slope there would bring the jitter's own noise.
        pulls = [
            gain * probe - shift for probe, shift in zip(moved.probes, moved.shifts, strict=True)
        ]
        self._backward([there.value, *there.outputs], [torch.ones_like(there.value), *pulls])
        return Sample(moved.energy, self._square(rates), moved.curvature)

    def draw(self, x: Tensor, batch: Any, number: int, probing: Probing) -> None:
        """Leaves one real step's gradient in ``total``: that of the batch, with the probe as its
        noise."""
        here = self._evaluate(x, batch, number)
        probes, _ = self._probes(here, _slopes(here), mix(number), probing)
        self.total.zero_()
        self._backward([here.value, *here.outputs], [torch.ones_like(here.value), *probes])

    def response(
        self, x: Tensor, batch: Any, number: int, rates: Rates, probing: Probing
    ) -> Response | None:
        """``None`` if there is no noise."""
        near, far = (
            self._response(x, batch, number, rates, replace(probing, reach=share * probing.reach))
            for share in (_NEAR, 1.0)
        )
        if near is None or far is None:
            return None
        # Kinks make a roughness that grows as the reach. Those of several layers add a square
        # term, but a smaller one. So what is left of that term comes from smooth bends.
        square = (far.roughness - near.roughness / _NEAR) / (1 - _NEAR)
        bending = square - (far.roughness - square)
        return Response(max(near.curvature, far.curvature), near.echo, far.roughness, bending)

    def _response(
        self, x: Tensor, batch: Any, number: int, rates: Rates, probing: Probing
    ) -> Response | None:
        """At one reach, which shows no bending."""
        moved = self._probed(x, batch, number, rates, probing)
        if not moved.energy > 0:
            return None
        self.total.neg_()
        self._backward(moved.there.outputs, moved.probes)
        echo = _dot(moved.shifts, moved.shifts) / _dot(moved.probes, moved.probes)
        echo *= (moved.size / moved.reach) ** 2
        return Response(moved.curvature, echo, self._square(rates) / moved.energy, 0.0)

    def top_eigenvalue(self, x: Tensor, batch: Any, rates: Rates, iterations: int) -> float:
        """Of ``√s G √s`` on this batch, by the power method. It goes on from its last call."""
        value, length = 0.0, _small_length(x)
        generator = generator_for(x.device, self._seed, "top", length)
        for _ in range(iterations):
            here = self._evaluate(x, batch, 0)
            outputs, slopes = _outputs(here), _slopes(here)
            vector = _unit([signs(each.shape, each, generator) for each in outputs])
            if self._top:
                vector = [a + _FRESH_SHARE * b for a, b in zip(self._top, vector, strict=True)]
            square = self._pull_back(here, vector, rates)
            del here
            if not square > 0:
                break
            there = self._evaluate_moved(batch, 0, rates, length / math.sqrt(square))
            shifts, rise = _differences(there, outputs, slopes)
            value, self._top = rise / length**2, _unit(shifts)
            del there
        return value

    def _probed(self, x: Tensor, batch: Any, number: int, rates: Rates, probing: Probing) -> _Moved:
        """Leaves ``u`` in ``total``, and the model at ``x + ε S u``."""
        here = self._evaluate(x, batch, number)
        outputs, slopes = _outputs(here), _slopes(here)
        probes, size = self._probes(here, slopes, number, probing)
        energy = self._pull_back(here, probes, rates)
        del here
        reach = max(probing.reach, _small_length(x) / math.sqrt(energy or math.inf))
        there = self._evaluate_moved(batch, number, rates, reach)
        shifts, rise = _differences(there, outputs, slopes)
        curvature = rise / (reach**2 * energy) if energy else 0.0
        return _Moved(there, reach, probes, size, shifts, energy, curvature)

    def _evaluate(self, x: Tensor, batch: Any, number: int) -> BatchLoss:
        self._loss.x.copy_(x)
        return self._evaluate_moved(batch, number, (), 0.0)

    def _evaluate_moved(self, batch: Any, number: int, rates: Rates, reach: float) -> BatchLoss:
        """After a move along ``s · total``. One ``number`` always gets the same dropout."""
        for part, rate in rates:
            self._loss.x[part].add_(self.total[part], alpha=reach * rate)
        return self._loss.evaluate(batch, (self._seed + number) % _INDICES)

    def _pull_back(self, batch: BatchLoss, probes: list[Tensor], rates: Rates) -> float:
        """Sets ``total`` to ``u = Jᵀ probes``, and returns ``uᵀ s u``."""
        self.total.zero_()
        self._backward(batch.outputs, probes)
        return self._square(rates)

    def _backward(self, roots: list[Tensor], cotangents: list[Tensor]) -> None:
        torch.autograd.backward(roots, cotangents, inputs=self._wanted)

    def _square(self, rates: Rates) -> float:
        return sum(rate * self.total[part].dot(self.total[part]).item() for part, rate in rates)

    def _probes(
        self, batch: BatchLoss, slopes: list[Tensor], number: int, probing: Probing
    ) -> tuple[list[Tensor], float]:
        """Their covariance is that of a real step's slopes, over its labels and its examples. Also
        returns how much larger that noise is than this batch's own."""
        size = math.sqrt(examples_in(self._loss, batch) / probing.batch_size)
        draw, probes = orthogonal_signs(self._seed, number, self.total), []
        for call, slope in zip(batch.convex_calls, slopes, strict=True):
            by_example = draw((len(slope),) + (1,) * (slope.dim() - 1))
            probes.append(slope * by_example.mul_(size * math.sqrt(probing.examples)))
            if call.noise is not None:
                probes[-1].add_(call.noise_probe(draw), alpha=size * math.sqrt(probing.labels))
        return probes, size


def _outputs(batch: BatchLoss) -> list[Tensor]:
    return [each.detach().clone() for each in batch.outputs]


def _slopes(batch: BatchLoss) -> list[Tensor]:
    """The gradient of the loss in each of its outputs."""
    return [call.gradient(call.scale) for call in batch.convex_calls]


def _differences(
    there: BatchLoss, outputs: list[Tensor], slopes: list[Tensor]
) -> tuple[list[Tensor], float]:
    """After a move ``δ`` from where these were: the change of the slopes, and ``δᵀ G δ``."""
    shifts = [new - old for new, old in zip(_slopes(there), slopes, strict=True)]
    # A masked logit is −∞ both times.
    pairs = zip(there.outputs, outputs, strict=True)
    return shifts, _dot(shifts, [(new.detach() - old).nan_to_num_(0.0) for new, old in pairs])


def _small_length(x: Tensor) -> float:
    """Of a move that the outputs follow in a straight line, and that rounding does not hide."""
    return epsilon(x, 0.5) * (1 + x.norm().item())


def _dot(first: list[Tensor], second: list[Tensor]) -> float:
    return sum((a * b).sum().item() for a, b in zip(first, second, strict=True))


def _unit(tensors: list[Tensor]) -> list[Tensor]:
    length = math.sqrt(_dot(tensors, tensors)) or 1.0
    return [each / length for each in tensors]
