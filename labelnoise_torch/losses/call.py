"""A loss call: one call of a known loss, with its outputs, the law of its labels and its curvature.

Every known loss has the form

    result = Σᵢ ℓ(zᵢ, yᵢ) / denominator        (or the terms themselves, with reduction="none")

for the model's ``outputs`` ``z``, of shape ``(N, ...)``, and a ``target`` ``y``. A term has one
output in a regression, and one row of logits in a cross-entropy. The user's total loss holds the
terms with the weights ``scale``.

Training needs only ``law`` and ``on_noisy``: it computes ``on_noisy(law(noise).drawn(generator))``.
The rest is for the penalty and for measurements.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..noise import LabelNoise
from ..support.internals import version
from ..support.randomness import signs
from ..support.validation import validating
from .laws import Law, may_rule_out, possible_classes, widened
from .roots import Root

T = TypeVar("T")


class LossCall(ABC):
    """One call of a known loss. Each family of losses is a subclass.

    A method that takes no noise and no target describes the loss averaged over ``self.noise``,
    which is the clean loss while that is ``None``.
    """

    functions: ClassVar[tuple[Callable[..., Tensor], ...]]  # those that this family handles
    level_name: str  # the argument of LabelNoise that applies to this family: "std" or "flip"
    # Beside a primary loss the others are mostly penalties or distillation, so they stay clean.
    is_primary = True
    ruled_out: Tensor | None = None  # a mask of the outputs that are masked, and so have no misfit
    depends_on_batching = False  # under its noise, no weights make it the loss of one large batch

    # Set by whoever intercepts the call.
    original: tuple[Callable[..., Tensor], tuple, dict]  # the function and arguments, as given
    result: GradientEdge  # where the result lies in the graph
    scale: Tensor  # the weight of each term in the user's total loss
    batch_index = 0
    is_training_step = False  # so it must not wait for an accelerator
    shares_labels = False  # an earlier call has had the same draw
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # around a user's function

    def __init__(self, function: Callable[..., Tensor], args: tuple, kwargs: dict) -> None:
        # torch hands a mode these two by position and the rest by name, however they were given.
        self.input: Tensor = args[0]
        self.target: Tensor = args[1]
        self.function = function
        self.options: dict[str, Any] = kwargs
        self.noise: LabelNoise | None = None
        self.memory: dict[Hashable, Any] = {}  # what checks have shown on earlier batches

    # What was called, and on what.

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def sources(self) -> list[Tensor]:
        """What the model gave to the call."""
        return [self.input]

    @property
    def is_trained_on(self) -> bool:
        return torch.is_grad_enabled() and self.input.requires_grad

    @property
    def has_other_inputs(self) -> bool:
        """Whether something is trained that is not among the ``outputs``."""
        others = self.target, *self.options.values()
        return any(isinstance(value, Tensor) and value.requires_grad for value in others)

    def remembered(self, key: Hashable, find: Callable[[], T]) -> T:
        """The result of a check, which runs only if this call's ``memory`` lacks it."""
        if key not in self.memory:
            self.memory[key] = find()
        return self.memory[key]

    def possible_classes(self, logits: Tensor) -> Tensor | None:
        """A mask like these logits, whose classes are last, or ``None`` if none is ruled out."""
        if not logits.numel():
            return None
        if self.is_training_step:
            return possible_classes(logits) if not logits.is_cpu or may_rule_out(logits) else None
        key = "is_masked", self.batch_index
        # Under vmap no value can be read, and the answer of the plain evaluation stands.
        with suppress(RuntimeError), validating():
            self.memory[key] = may_rule_out(logits)
        return possible_classes(logits) if self.memory.get(key) else None

    def record(self, result: Tensor) -> None:
        """Note the result by its place in the graph, which outlasts ``loss += penalty``."""
        self.result = GradientEdge(result.grad_fn, result.output_nr)  # type: ignore[arg-type]
        self._input_version = version(self.input)

    @property
    def is_intact(self) -> bool:
        """Whether the input is still as it was when the call was recorded."""
        return version(self.input) == self._input_version

    @property
    def level(self) -> float:
        """The ``std`` or the ``flip`` of ``self.noise``, whichever applies, or 0."""
        return getattr(self.noise, self.level_name, None) or 0.0

    @property
    def reduction(self) -> str:
        """``"mean"``, ``"sum"`` or ``"none"``, also where torch's deprecated arguments say it."""
        size_average, reduce = self.options.get("size_average"), self.options.get("reduce")
        if size_average is None and reduce is None:
            return self.options.get("reduction", "mean")
        if reduce is False:
            return "none"
        return "sum" if size_average is False else "mean"

    def reduce(self, terms: Tensor) -> Tensor:
        """The result of the call, if these were its terms."""
        if self.reduction == "none":
            return terms.reshape(self.term_shape)
        return terms.sum() / self.denominator if self.reduction == "mean" else terms.sum()

    def set_scale(self, sensitivity: Tensor) -> None:
        """Set ``scale`` from the derivative of the user's total loss in this call's result."""
        self.scale = sensitivity
        if self.reduction == "mean":
            # A loss in which every label is ignored has no terms to weigh.
            self.scale = (sensitivity / self.denominator).nan_to_num(posinf=0.0)

    def retarget(self, target: Tensor) -> None:
        """Start again on another target, and forget what was worked out for this one."""
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)
        self.target = target

    def with_target(self, target: Tensor) -> Tensor:
        """The same call on another target."""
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
    def term_weights(self) -> Tensor:
        """What each term adds to the ``denominator``, as one number if all add the same."""
        return self.input.new_ones(())

    @property
    def class_labels(self) -> int | None:
        """For a loss on classes, the labels that are not ignored: a language model's tokens."""
        return None

    @property
    def has_no_terms(self) -> bool:
        """Whether it was called on no examples, or on labels that are all ignored."""
        return not self.input.numel()

    @property
    def is_canonical(self) -> bool:
        """Whether ``gradient`` and ``root`` are the derivatives of this very call. Those of
        ``nll_loss``, say, hold only if its input is log-probabilities."""
        return True

    @property
    @abstractmethod
    def outputs(self) -> Tensor:
        """The model's outputs, with at least one dimension, in the coordinates of this family."""

    # Its labels under noise.

    @abstractmethod
    def law(self, noise: LabelNoise) -> Law:
        """What this noise makes of the target."""

    def check(self, noise: LabelNoise) -> None:  # noqa: B027
        """Raise if the values of the target do not suit the noise. Most families need no check:
        torch tells rows from indices by their shape, and a binary target outside [0, 1] marks a
        term that the caller masks."""

    def on_noisy(self, target: Tensor) -> Tensor:
        """The loss on a target from the ``law``."""
        return self.with_target(target)

    def can_average(self, noise: LabelNoise) -> bool:
        """Whether ``expected`` would be right under this noise."""
        return True

    @abstractmethod
    def expected(self) -> Tensor:
        """The loss averaged over the label noise."""

    # Its derivatives in the outputs, for the trace and the penalty.

    @abstractmethod
    def gradient(self, scale: Tensor) -> Tensor:
        """The gradient of ``Σ scale · terms`` in the outputs, and in their shape."""

    @abstractmethod
    def root(self, scale: Tensor, outputs: Tensor) -> Root:
        """The root of the Hessian of ``Σ scale · terms``, at these values of the outputs."""

    def take_noise(self, noise: LabelNoise, drawn: Tensor) -> None:
        """Training has used the target ``drawn``. The penalty's ``probes`` then take the curvature
        of the noisy loss, and not of the clean one."""
        self.noise = noise

    @property
    def lack_of_root(self) -> str | None:
        """Why the ``probes`` would not give this call's Gauss-Newton matrix, or ``None``."""
        if not self.target.requires_grad:
            return None
        if not self.is_trained_on:
            return f"{self.name} has the model's output as its target. Pass the output first."
        return (
            f"The target of {self.name} is trained too. Detach it, or subtract it from the input."
        )

    def probes(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Random ``c`` and ``c'`` like the outputs, for which ``E c' cᵀ`` is the Hessian of the sum
        of the terms. Where a root exists, they are one tensor, ``S ε``."""
        outputs = widened(self.outputs.detach())
        root = self.root(outputs.new_ones(()), outputs)
        probe = root.apply(signs(root.shape, outputs, generator))
        return probe, probe

    # Its minimum, and the noise of its gradient there, for the manifold and the limit.

    @abstractmethod
    def ideal(self) -> Tensor:
        """Outputs that minimise every term. Infinite where none does, and NaN if unknown."""

    @property
    def irregularity(self) -> str | None:
        """Why the minimum at ``ideal`` is not the smooth and curved one that the limit needs."""
        return None

    @abstractmethod
    def excess(self) -> Tensor:
        """Each term less its minimum over the outputs."""

    @abstractmethod
    def noise_ratio(self) -> Tensor | None:
        """For each term at its ideal, ``κ`` with ``Cov(gradient) = κ · Hessian``, if one exists."""

    def noise_blocks(self) -> Tensor:
        """For each term at its ideal, ``W`` with ``Cov(gradient) = S W Wᵀ Sᵀ``, at scale 1.

        Its shape is ``(*terms, columns of S in a term, sources of noise)``.
        """
        ratio = self.noise_ratio()
        assert ratio is not None, "a family without a ratio overrides this method"
        return ratio.sqrt()[..., None, None]

    def noise_probe(self, draw: Callable[[Sequence[int]], Tensor]) -> Tensor:
        """Like the outputs, with the covariance that the labels give to ``gradient(self.scale)``
        at the ideal. ``draw`` gives signs of a shape."""
        root, ratio = self.root(self.scale, self.ideal()), self.noise_ratio()
        if ratio is None:
            blocks = self.noise_blocks() * self.scale.sqrt()[..., None, None]
            sources = draw((*blocks.shape[:-2], blocks.shape[-1], 1))
            return root.apply((blocks @ sources).reshape(root.shape))
        size = (ratio * self.scale).sqrt()
        by_column = size if size.dim() == len(root.shape) else size[..., None]
        return root.apply(draw(root.shape) * by_column)

    def noise_skews(self) -> Tensor | None:
        """Likewise ``V``, where the cubes of the columns of ``S V`` add up to the third moment of
        the gradient. ``None`` for noise that is symmetric."""
        return None
