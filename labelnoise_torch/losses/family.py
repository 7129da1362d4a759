"""What every loss family provides. An instance of a family is one intercepted call."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..support.internals import version


class LabelLaw(Protocol):
    """How labels are perturbed: the part of ``LabelNoise`` that the families read."""

    @property
    def std(self) -> float | None: ...
    @property
    def flip(self) -> float | None: ...
    @property
    def distribution(self) -> str: ...


class Root(Protocol):
    """A matrix ``S`` for which ``S Sᵀ`` is the Hessian of a loss in its outputs."""

    @property
    def shape(self) -> torch.Size:
        """The shape of the vectors that ``S`` acts on. Rows match the rows of the outputs."""

    @property
    def weights(self) -> Tensor:
        """The squared length of each column, within a small factor."""

    def concentrated(self) -> "Root":
        """A root of the same Hessian, with as much of it as possible in a few columns."""

    def apply(self, vector: Tensor) -> Tensor: ...
    def transpose(self, outputs: Tensor) -> Tensor: ...


class DiagonalRoot:
    """The root for a loss that treats every output on its own."""

    def __init__(self, curvature: Tensor) -> None:
        self._root = curvature.sqrt()
        self.shape, self.weights = curvature.shape, curvature

    def concentrated(self) -> Root:
        return self

    def apply(self, vector: Tensor) -> Tensor:
        return self._root * vector

    transpose = apply


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float32 or better: in half precision, rounding swallows small noise."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class LossCall(ABC):
    """One call of a loss function: a sum of terms, each convex in the ``outputs``.

    ``scale``, where a method takes it, is the weight of each term in the user's total loss.
    Everything but ``perturbed`` describes the expected loss under ``self.noise``.
    """

    functions: ClassVar[tuple[Callable[..., Tensor], ...]]
    level_name: ClassVar[str]  # the argument of LabelNoise that applies to this family
    # Set in a measurement: where the result lies in the graph, and the total's weight on each term.
    result: GradientEdge
    scale: Tensor

    def __init__(self, function: Callable[..., Tensor], args: tuple, kwargs: dict) -> None:
        # torch hands a mode these two by position and the rest by name, however they were given.
        self.input: Tensor = args[0]
        self.target: Tensor = args[1]
        self.function = function
        self.options: dict[str, Any] = kwargs
        self.noise: LabelLaw | None = None

    def record(self, result: Tensor) -> None:
        """The result is known by its place in the graph, which outlasts ``loss += penalty``."""
        self.result = GradientEdge(result.grad_fn, result.output_nr)  # type: ignore[arg-type]
        self._input_version = version(self.input)

    @property
    def is_intact(self) -> bool:
        """Whether the input is still as it was when the call was recorded."""
        return version(self.input) == self._input_version

    @property
    def level(self) -> float:
        return getattr(self.noise, self.level_name, None) or 0.0

    @cached_property
    def reduction(self) -> str:
        size_average, reduce = self.options.get("size_average"), self.options.get("reduce")
        if size_average is None and reduce is None:
            return self.options.get("reduction", "mean")
        return "none" if reduce is False else "sum" if size_average is False else "mean"

    def reduce(self, terms: Tensor) -> Tensor:
        if self.reduction == "none":
            return terms.reshape(self.term_shape)
        return terms.sum() / self.denominator if self.reduction == "mean" else terms.sum()

    def with_target(self, target: Tensor) -> Tensor:
        return self.function(self.input, target, **self.options)

    @property
    def term_shape(self) -> torch.Size:
        """The shape of the result with ``reduction="none"``."""
        return torch.broadcast_shapes(self.input.shape, self.target.shape)

    @property
    def denominator(self) -> Tensor | int:
        """What ``reduction="mean"`` divides by."""
        return self.outputs.numel()

    @property
    def examples(self) -> int:
        """The examples in this call, counted as a batch size is."""
        return len(self.outputs)

    @property
    def has_no_terms(self) -> bool:
        """Whether it was called on no examples, or on labels that are all ignored."""
        return not self.input.numel()

    @property
    def is_canonical(self) -> bool:
        """Whether ``gradient`` and ``root`` are the derivatives of this very call."""
        return True

    @property
    @abstractmethod
    def outputs(self) -> Tensor:
        """The model's outputs, with at least one dimension, in the coordinates of this family."""

    @abstractmethod
    def perturbed(self, noise: LabelLaw, generator: torch.Generator) -> Tensor:
        """The loss on freshly perturbed labels."""

    @abstractmethod
    def expected(self) -> Tensor:
        """The loss averaged over the label noise."""

    @abstractmethod
    def gradient(self, scale: Tensor) -> Tensor:
        """The gradient in the outputs."""

    @abstractmethod
    def root(self, scale: Tensor, outputs: Tensor) -> Root:
        """The root of the Hessian in the outputs, were the outputs as given."""

    @abstractmethod
    def ideal(self) -> Tensor:
        """Outputs that minimise every term. Infinite where no finite output does."""

    @abstractmethod
    def excess(self) -> Tensor:
        """Each term less its floor."""

    @abstractmethod
    def noise_ratio(self) -> Tensor | None:
        """For each term at its ideal, ``κ`` with ``Cov(gradient) = κ · Hessian``, if one exists."""

    def noise_blocks(self) -> Tensor:
        """For each term at its ideal, ``W`` with ``Cov(gradient) = S W Wᵀ Sᵀ``, at scale 1."""
        ratio = self.noise_ratio()
        assert ratio is not None, "a family without a ratio overrides this method"
        return ratio.sqrt()[..., None, None]
