"""The family of a ``CustomLoss``, about which everything has to be found by trial."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..support.memory import raise_if_out_of_memory
from ..support.randomness import generator_for, normal, signs
from .autodiff import AutodiffCall, Outcomes, slope
from .blocks import Blocks, times
from .custom import LEVEL_NAMES, CustomLoss, custom_loss, losses_by_example
from .laws import PADDING, Bits, Classes, Gaussian, Law, Levels, Rows, real_law, widened
from .masks import is_certain, possible_classes
from .minimiser import minimiser
from .padding import Stretch, padding_of, within
from .targets import ONE_HOT, axis_of_classes, check_values, class_axis
from .trials import is_additive, is_rounding, smoothness

_MOST_COMBINATIONS = 256  # of the outcomes of one example's labels, where those interact
# Outputs times outcomes: the size of the graph of the expected loss. Beyond it, labels are sampled.
_LARGEST_AVERAGE = 2**24
# The same, times the size of a block: the work for the Hessian in the outputs.
_LARGEST_HESSIAN = 2**28
_LARGEST_BLOCK = 512
_MOST_CLASSES_TRIED = 1024  # one by one, for a mask inside the function
_AWAY = 2.0  # how far the outputs move for a second trial: past the bend of a hinge


class CustomCall(AutodiffCall):
    functions = (custom_loss,)
    name = "CustomLoss"  # type: ignore[assignment]

    def __init__(self, function: Callable[..., Tensor], args: tuple, kwargs: dict) -> None:
        super().__init__(function, args, kwargs)
        self._loss: CustomLoss = kwargs["loss"]
        self.level_name = LEVEL_NAMES[self._loss.labels]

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
        return getattr(self._loss.fn, "__code__", type(self._loss.fn))

    def _padding(self, classes: int | None = None) -> list[Stretch]:
        find = partial(padding_of, self.terms, widened(self.input.detach()), self.target, classes)
        return self.remembered(("padding", self._code, classes), find)

    def law(self, noise: Levels) -> Law:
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
        """For a function that masks classes itself, or is given probabilities: such a class has
        no gradient, and a huge loss. That takes a run for each class, once it is seen to be so."""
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

    def check(self, noise: Levels) -> None:
        law = self.law(noise)
        if isinstance(law, Bits):
            law = Bits(self.target.masked_fill(within(self._padding(), self.target), 0), law.level)
        check_values(law)

    def terms(self, outputs: Tensor, target: Tensor) -> Tensor:
        with self.context():
            return losses_by_example(self._loss, outputs, target)

    def on_noisy(self, target: Tensor) -> Tensor:
        is_real = self.level_name == "std"
        return self.terms(widened(self.input) if is_real else self.input, target).mean()

    def can_average(self, noise: Levels) -> bool:
        law = self.law(noise)
        shapes = self.input.shape[1:], self.target.shape[1:], len(self.input) > 1
        key = "outcomes", self._code, *shapes, len(law.chances)
        if key not in self.memory and law.can_move:
            counts = [self._count_outcomes(law, point) for point in self._trial_points()]
            self.memory[key] = max(counts) if all(counts) else 0
        count = self.memory.get(key, len(law.chances))
        self._is_joint = count != len(law.chances)
        return bool(count) and count * self.input.numel() <= _LARGEST_AVERAGE

    def _trial_points(self) -> Iterator[Tensor]:
        """At zero, or near it, many a loss looks simpler than it is."""
        yield (outputs := self.input.detach())
        steps = _AWAY * normal(outputs.shape, outputs, generator_for(outputs.device, "away"))
        # Probabilities stay such, as on a GPU a failed check of their range cannot be caught.
        are_chances = ((outputs > 0) & (outputs <= 1)).all()
        away = steps.sigmoid() if are_chances else outputs + steps
        try:
            is_valid = self.terms(away, self.target).isfinite().all()
        except (RuntimeError, ValueError, AssertionError) as error:
            raise_if_out_of_memory(error)
            return  # the outputs have a range of their own
        if is_valid:
            yield away

    def _count_outcomes(self, law: Law, outputs: Tensor) -> int:
        """How many evaluations give the expectation, or 0 if no few do."""
        point, count = outputs.clone().requires_grad_(), len(law.chances)

        def losses(stacks: list[Tensor]) -> Tensor:
            return torch.stack([self.terms(point, target).sum() for target in stacks[0]])

        gradient = partial(slope, point=point)
        if is_additive(losses, gradient, [law]):
            return count if smoothness(losses, [law], count).suits_quadrature else 0
        labels = law.shape[1:].numel()
        is_few = labels * math.log(count) <= math.log(_MOST_COMBINATIONS + 1)
        is_exact = is_few and not isinstance(law, Gaussian)
        return count**labels if is_exact and is_additive(losses, gradient, [law], True) else 0

    _is_joint = False

    def outcomes(self) -> Outcomes:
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
        # The trial waits for the device, so training repeats it only now and then.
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
        axes = [None, *([1, -1] if len(shape) > 2 else []), *([0] if len(shape) > 1 else [])]
        try:
            image = products(vector)
            for blocks in sorted((Blocks(shape, axis) for axis in axes), key=lambda b: b.size):
                work = blocks.size * count * shape.numel()
                if blocks.size > _LARGEST_BLOCK or work > _LARGEST_HESSIAN:
                    break
                found = times(blocks.matrices(products, point), blocks.split(vector))
                if is_rounding(blocks.joined(found) - image, image):
                    return blocks
        except RuntimeError as error:
            # Without a second derivative, the whole loss takes another route.
            raise_if_out_of_memory(error)
        return None

    def take_noise(self, noise: Levels, drawn: Tensor) -> None:
        """The curvature on the drawn labels has the right mean, and costs one evaluation."""
        self.retarget(drawn)

    @property
    def lack_of_root(self) -> str | None:
        if self.target.requires_grad or not self._trains_more():
            return super().lack_of_root
        return "The function of a CustomLoss has trained weights. Move them into the model."

    _is_probed = False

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
