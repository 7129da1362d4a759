"""A user's own loss, made known to the noise, the penalty and the measurements.

    result = mean(fn(output, target)),    where fn gives one value for each of the N examples

Nothing else is known of ``fn``. So ``CustomCall`` finds by checks which values of the target are
padding, which classes are masked, how many evaluations give the mean over the labels, and which
outputs interact in its Hessian.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from ..noise import LabelNoise
from ..support.failures import Attempt, users_code
from ..support.randomness import generator_for, normal, signs
from ..support.rounding import is_rounding
from ..support.validation import one_of
from .autodiff import AutodiffCall, Outcomes, minimiser
from .checks import outcomes_needed, slope
from .laws import (
    PADDING,
    Bits,
    Classes,
    Law,
    Rows,
    is_certain,
    possible_classes,
    real_law,
    widened,
)
from .roots import Blocks, times
from .targets import (
    ONE_HOT,
    Interval,
    axis_of_classes,
    check_values,
    class_axis,
    padding_of,
    within,
)

_LEVEL_NAMES = {"classes": "flip", "binary": "flip", "real": "std"}
# Outputs times outcomes: the size of the graph of the expected loss. Beyond it, labels are sampled.
_LARGEST_AVERAGE = 2**24
# The same, times the size of a block: the work for the Hessian in the outputs.
_LARGEST_HESSIAN = 2**28
# Outputs that interact: each costs one product with the Hessian. With more, the trace takes a far
# slower route, and the penalty does not set negative curvature to zero.
_LARGEST_BLOCK = 512
_MOST_CLASSES_TRIED = 1024  # one by one, for a mask inside the function
_AWAY = 2.0  # how far the outputs move for a second check: past the bend of a hinge


class CustomLoss(nn.Module):
    """Your own loss, which then gets label noise and measurements as torch's losses do.

    Calling it with ``(output, target)`` gives the mean over the examples.

    Args:
        fn: ``fn(output, target)`` returns one loss for each example, of shape ``(N,)``.
        labels: ``"classes"`` for class indices or rows of probabilities, ``"binary"`` for zeros
            and ones, or ``"real"`` for regression. The first two take ``flip``, the last ``std``.

    >>> log_cosh = CustomLoss(lambda z, y: (z - y).cosh().log().mean(1), labels="real")
    >>> log_cosh(torch.zeros(4, 2), torch.ones(4, 2))
    tensor(0.4338)
    """

    def __init__(self, fn: Callable[[Tensor, Tensor], Tensor], *, labels: str) -> None:
        super().__init__()
        if not callable(fn):
            raise TypeError(f"fn must be a function of (output, target), got {type(fn).__name__}.")
        self.fn, self.labels = fn, one_of("labels", labels, _LEVEL_NAMES)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        """The mean of ``fn``.

        Args:
            output: The model's output, with the examples along its first axis.
            target: The clean labels, likewise.
        """
        if not all(isinstance(each, Tensor) and each.dim() for each in (output, target)):
            raise TypeError(
                "A CustomLoss takes two tensors, each with the examples along its first axis. "
                "Join several outputs with torch.cat, or use optimizer.perturb(target)."
            )
        # Compiled code would inline the function, and no mode would see the call.
        call = torch.compiler.disable(custom_loss) if is_dynamo_compiling() else custom_loss
        return call(output, target, loss=self)

    def extra_repr(self) -> str:
        """What ``print(model)`` shows of it."""
        return f"labels={self.labels!r}"


def _losses_by_example(loss: CustomLoss, output: Tensor, target: Tensor) -> Tensor:
    with users_code:
        terms = loss.fn(output, target)
    count = len(output)
    if not isinstance(terms, Tensor) or terms.shape[:1] != (count,) or terms.numel() != count:
        found = f"shape {tuple(terms.shape)}" if isinstance(terms, Tensor) else type(terms).__name__
        raise ValueError(
            f"The function of a CustomLoss must return one value for each example, of shape "
            f'({count},), but returned {found}. Use reduction="none", and average each example\'s '
            "terms with .flatten(1).mean(1). For a loss that only gives the mean of a batch, use "
            "optimizer.perturb(target) instead."
        )
    return terms.reshape(count)


def custom_loss(output: Tensor, target: Tensor, loss: CustomLoss) -> Tensor:
    """The function that a mode intercepts, as it does torch's own loss functions."""
    if has_torch_function((output, target)):
        return handle_torch_function(custom_loss, (output, target), output, target, loss=loss)
    return _losses_by_example(loss, output, target).mean()


class CustomCall(AutodiffCall):
    """A call of a ``CustomLoss``. What its function is like is found by checks, and remembered."""

    functions = (custom_loss,)
    name = "CustomLoss"  # type: ignore[assignment]

    def __init__(self, function: Callable[..., Tensor], args: tuple, kwargs: dict) -> None:
        super().__init__(function, args, kwargs)
        self._loss: CustomLoss = kwargs["loss"]
        self.level_name = _LEVEL_NAMES[self._loss.labels]
        self._is_joint = False  # the labels of an example interact
        self._is_probed = False  # for the penalty

    @property
    def outputs(self) -> Tensor:
        return self.input

    @property
    def denominator(self) -> int:
        return len(self.input)

    @property
    def class_labels(self) -> int | None:
        if self._loss.labels != "classes":
            return None
        if self.target.is_floating_point():
            return self.target.numel() // self.target.shape[class_axis(self.target)]
        return int((self.target >= 0).sum())

    @property
    def _code(self) -> Any:
        """Tells the functions apart in ``memory``, also a lambda that is made anew at each step."""
        return getattr(self._loss.fn, "__code__", type(self._loss.fn))

    def _padding(self, classes: int | None = None) -> list[Interval]:
        find = partial(padding_of, self.terms, widened(self.input.detach()), self.target, classes)
        return self.remembered(("padding", self._code, classes), find)

    def law(self, noise: LabelNoise) -> Law:
        output, target, flip = self.input.shape, self.target, noise.flip or 0.0
        if self._loss.labels != "classes":
            held = within([(PADDING, PADDING), *self._padding()], target)
            if self.level_name == "std":
                return real_law(target, noise, held)
            return Bits(target, flip, held | (target.shape == output and is_certain(self.input)))
        # One output is one class only in the last batch of a contrastive loss.
        is_lone_row = output == (1, 1) and target.is_floating_point()
        if target.shape == output and len(output) > 1 and (output[1:].numel() > 1 or is_lone_row):
            if not target.is_floating_point():
                raise ValueError(ONE_HOT)
            axis = self.remembered(("axis", len(output)), partial(class_axis, target))
            return Rows(target, flip, axis, self.possible_classes(self.input.movedim(axis, -1)))
        found = None if target.is_floating_point() else axis_of_classes(output, target.shape)
        if found is not None and (output[found] > 1 or len(target) == 1):
            return self._indices(self.input.movedim(found, -1), flip)
        raise ValueError(
            f'labels="classes" needs an output of shape (N, K, ...), with integer labels of shape '
            f"(N, ...) or probabilities of its own shape. Got {tuple(output)}, and {target.dtype} "
            f'of shape {tuple(target.shape)}. For zeros and ones use labels="binary".'
        )

    def _indices(self, logits: Tensor, flip: float) -> Classes:
        """A class that the function ignores is padding: no label leaves it, or lands on it."""
        classes, possible = logits.shape[-1], self.possible_classes(logits)
        if (by_function := self._possible_by_function()) is not None:
            possible = by_function if possible is None else possible & by_function
        if not (padding := self._padding(classes)):
            return Classes(self.target, flip, classes, possible=possible)
        counted = ~within(padding, torch.arange(classes, device=logits.device))
        possible = counted.expand(logits.shape) if possible is None else possible & counted
        held = within(padding, self.target)
        return Classes(self.target, flip, classes, possible=possible, held=held)

    def _possible_by_function(self) -> Tensor | None:
        """The mask of possible classes, if the function masks some itself or takes probabilities.

        A class that is ruled out has no gradient and a huge loss. Finding those takes one run for
        each class, so it is repeated only for a function that has been seen to have some.
        """
        outputs, labels = widened(self.input.detach()), self.target
        if outputs.dim() != 2 or outputs.shape[1] > _MOST_CLASSES_TRIED:
            return None

        @torch.enable_grad()
        def possible() -> Tensor:
            point = outputs.detach().requires_grad_()
            is_felt = slope(self.terms(point, labels), point).nan_to_num() != 0
            if outputs.is_cpu and is_felt.all():
                return is_felt
            each = (torch.full_like(labels, label) for label in range(outputs.shape[1]))
            losses = torch.stack([self.terms(outputs, target).detach() for target in each], 1)
            return is_felt | possible_classes(-losses.nan_to_num(math.inf, math.inf))

        masks = self.remembered(("masks", self._code), lambda: not possible().all())
        return possible() if masks else None

    def check(self, noise: LabelNoise) -> None:
        law = self.law(noise)
        if isinstance(law, Bits):
            law = Bits(self.target.masked_fill(within(self._padding(), self.target), 0), law.level)
        check_values(law)

    def terms(self, outputs: Tensor, target: Tensor) -> Tensor:
        with self.context():
            return _losses_by_example(self._loss, outputs, target)

    def on_noisy(self, target: Tensor) -> Tensor:
        is_real = self.level_name == "std"
        return self.terms(widened(self.input) if is_real else self.input, target).mean()

    def can_average(self, noise: LabelNoise) -> bool:
        law = self.law(noise)
        shapes = self.input.shape[1:], self.target.shape[1:], len(self.input) > 1
        key = "outcomes", self._code, *shapes, len(law.chances)
        count = len(law.chances)
        if key in self.memory or law.can_move:
            count = self.remembered(key, partial(self._outcomes_needed, law))
        self._is_joint = count != len(law.chances)
        return bool(count) and count * self.input.numel() <= _LARGEST_AVERAGE

    def _outcomes_needed(self, law: Law) -> int:
        """At the outputs and away from them, as near zero many a loss looks simpler than it is."""
        outputs = self.input.detach()
        steps = _AWAY * normal(outputs.shape, outputs, generator_for(outputs.device, "away"))
        # Probabilities stay such, as on a GPU a failed check of their range cannot be caught.
        are_chances = ((outputs > 0) & (outputs <= 1)).all()
        away = steps.sigmoid() if are_chances else outputs + steps
        points, counts = [outputs], []
        with Attempt(ValueError):  # the outputs may have a range of their own
            if self.terms(away, self.target).isfinite().all():
                points.append(away)
        for each in points:
            point = each.clone().requires_grad_()
            losses = partial(self._losses, point)
            counts.append(outcomes_needed(losses, partial(slope, point=point), law))
        return max(counts) if all(counts) else 0

    def _losses(self, outputs: Tensor, stacks: list[Tensor]) -> Tensor:
        return torch.stack([self.terms(outputs, target).sum() for target in stacks[0]])

    def outcomes(self) -> Outcomes:
        """Where the labels of an example interact, every combination of their outcomes."""
        if not self._is_joint:
            return super().outcomes()
        law = self._law
        every = itertools.product(range(len(law.chances)), repeat=law.shape[1:].numel())
        return ((law.chances[list(each)].prod().item(), self._with(each)) for each in every)

    @cached_property
    def _law(self) -> Law:
        assert self.noise is not None
        return self.law(self.noise)

    def _with(self, outcomes: Any) -> Tensor:
        """The target in which the labels of every example take these outcomes."""
        law, index = self._law, torch.as_tensor(outcomes, device=self.target.device)
        return law.outcome(index.view(law.shape[1:]).expand(law.shape))

    def noise_sources(self) -> Iterator[Outcomes]:
        if self._is_joint:
            yield self.outcomes()
            return
        chances = self._law.chances.tolist()
        for unit in torch.eye(self._law.shape[1:].numel(), dtype=torch.long, device="cpu"):
            yield [(chance, self._with(j * unit)) for j, chance in enumerate(chances)]

    def grouped(self, whitened: Tensor) -> Tensor:
        return whitened.flatten(1)

    @cached_property
    def has_other_inputs(self) -> bool:  # type: ignore[override]
        """Also true where the outputs interact too widely to form their Hessian."""
        return self._trains_more() or self._blocks is None

    @torch.enable_grad()
    def _trains_more(self) -> bool:
        return self.terms(widened(self.input.detach()), self.target).requires_grad

    @property
    def blocks(self) -> Blocks:
        assert self._blocks is not None
        return self._blocks

    @cached_property
    def _blocks(self) -> Blocks | None:
        if not self.is_training_step:
            return self._smallest_blocks()
        # The check waits for the device, so training repeats it only now and then.
        found = self.remembered(("blocks", self._code, self.input.shape[1:]), self._smallest_blocks)
        return found and Blocks(self.input.shape, found.axis)

    def _smallest_blocks(self) -> Blocks | None:
        """The smallest blocks that give the Hessian's product with a random vector."""
        shape, generator = self.input.shape, generator_for(self.input.device, "blocks")
        outputs = widened(self.input.detach())
        # Off the outputs, as at a minimiser some of the interactions may vanish. Towards zero,
        # so that probabilities stay such.
        point = outputs * torch.empty_like(outputs).uniform_(0.8, 1, generator=generator)
        if not self.input.numel() or not self.derivatives(point)[1].isfinite().all():
            point = outputs
        vector, products = normal(shape, point, generator), self.derivatives(point)[2]
        count = len(self._law.chances) if self.level else 1
        axes: list[int | None] = [None]
        if len(shape) > 2:
            axes += [1, -1]
        if len(shape) > 1:
            axes.append(0)
        with Attempt():  # without a second derivative, the whole loss takes another route
            image = products(vector)
            for blocks in sorted((Blocks(shape, axis) for axis in axes), key=lambda b: b.size):
                work = blocks.size * count * shape.numel()
                if blocks.size > _LARGEST_BLOCK or work > _LARGEST_HESSIAN:
                    break
                found = times(blocks.matrices(products, point), blocks.split(vector))
                if is_rounding(blocks.joined(found) - image, image):
                    return blocks
        return None

    def take_noise(self, noise: LabelNoise, drawn: Tensor) -> None:
        """The curvature on the drawn labels has the right mean, and costs one evaluation."""
        self.retarget(drawn)

    @property
    def lack_of_root(self) -> str | None:
        if self.target.requires_grad or not self._trains_more():
            return super().lack_of_root
        return "The function of a CustomLoss has trained weights. Move them into the model."

    def derivatives(
        self, outputs: Tensor, scale: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
        terms, gradient, product = super().derivatives(outputs, scale)
        if not self._is_probed:
            return terms, gradient, product
        # Autograd meets 0 · ∞ in a saturated or masked power. One such term must not end a run.
        return terms, gradient, lambda vector: product(vector).nan_to_num(0, math.inf, -math.inf)

    def probes(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        self._is_probed = True
        if self._blocks is not None:
            return super().probes(generator)
        outputs = widened(self.input.detach())
        probe = signs(outputs.shape, outputs, generator)
        return probe, self.derivatives(outputs)[2](probe)

    def ideal(self) -> Tensor:
        return self._ideal

    @cached_property
    def _ideal(self) -> Tensor:
        """The search starts where this batch's last one ended, unless the outputs are lower."""
        outputs = start = self.input.detach()
        key = "ideal", self.batch_index, outputs.shape
        if key in self.memory and self.memory[key] is None:
            return torch.full_like(outputs, math.nan)
        if key in self.memory:
            with torch.no_grad():
                earlier = self.memory[key].to(outputs)
                is_lower = self.expected_terms(earlier) <= self.expected_terms(outputs)
            start = torch.where(is_lower.view(-1, *[1] * (outputs.dim() - 1)), earlier, outputs)
        found = self.memory[key] = minimiser(self, start)
        return torch.full_like(outputs, math.nan) if found is None else found

    @property
    def irregularity(self) -> str | None:
        if self.ideal().isfinite().all():
            return None
        return (
            "This CustomLoss has no minimum in the outputs that is finite, smooth and curved. "
            "Use a smooth function, and for classes a flip above 0."
        )
