"""The law of a noisy target: one draw for training, and all outcomes for an average.

    Classes, Rows   a label keeps its class with probability 1 − p, and takes each of the other
                    K − 1 with p / (K − 1). Indices are (N, ...), and rows (N, K, ...)
    Bits            y becomes 1 − y with probability p
    Signs           y + std · ε, with ε = ±1
    Gaussian        y + std · N(0, 1)

A ``cross_entropy`` or ``nll_loss`` has ``Classes``, whose draw is ``flip_classes``, or ``Rows`` for
a soft target. A binary cross-entropy has ``Bits``, and a regression ``Signs`` or ``Gaussian``.

Labels are independent, and padding never moves. Where the model masks classes, ``K`` counts only
those that the example can have, and ``p`` is at most ``(K − 1) / K``.
"""

import operator
from abc import ABC, abstractmethod
from array import array
from collections.abc import Hashable
from functools import cached_property

import torch
from torch import Tensor

from ..noise import LabelNoise
from ..support.randomness import generator_for, normal, signs

# For so few labels, a Python loop is quicker than starting eight tensor operations.
_FEW_LABELS = 128
# A mask is worked through in parts of so many entries: it is as large as the logits.
_MASK_AT_ONCE = 2**24
PADDING = -100  # the mark that torch's own losses ignore
# A logit this far below another is masked. Those of CLIP span at most 200, and a mask of -1e4 is
# still 500 below after a temperature of 20.
RULED_OUT = 300.0
# The torch functions, without their underscores, that `Law.keeps` is asked about.
COMPARISONS = frozenset(["eq", "ne", "gt", "ge", "lt", "le"])
_WIDE = torch.float32, torch.float64
# Equal steps, as they suit a loss with poles near the real line, such as log-cosh, far better than
# Gauss-Hermite nodes do. Beyond seven deviations lies less than 1e-11 of the law.
GAUSSIAN_STEP = 0.25
_GAUSSIAN_NODES = (torch.arange(-28, 28, dtype=torch.float64, device="cpu") + 0.5) * GAUSSIAN_STEP


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float32 or better: in half precision, rounding swallows small noise."""
    if tensor.dtype in _WIDE:
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def widest(like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_mps else torch.float64


def possible_classes(logits: Tensor) -> Tensor:
    """A mask like ``logits``, ``(..., K)``. ``-inf``, ``-1e9`` and ``-1e4`` rule a class out."""
    logits = logits.detach()
    return (logits < logits.amax(-1, keepdim=True) - RULED_OUT).logical_not_()


def is_certain(logits: Tensor) -> Tensor:
    """Where the logit of a binary label rules the other value out."""
    return logits.detach().abs() >= RULED_OUT


def may_rule_out(logits: Tensor) -> bool:
    """False if ``possible_classes`` would be true everywhere. Quick, but waits for the device."""
    low, high = torch.aminmax(logits.detach())
    return high.item() - low.item() >= RULED_OUT


def capped(flip: float, classes: int) -> float:
    """At ``(K − 1) / K`` all classes are equally likely, and more would favour the wrong ones."""
    return min(flip, (classes - 1) / classes)


class Choices:
    """Flips among the possible classes of each example, which a ``(*labels, K)`` mask marks."""

    def __init__(self, mask: Tensor, flip: float) -> None:
        self._flip, self._totals = flip, mask.cumsum(-1, dtype=torch.int32).contiguous()
        self.counts = self._totals[..., -1:]

    def flips(self, like: Tensor) -> Tensor:
        """Each example's ``p``, as ``capped`` gives it."""
        return (1 - 1 / self.counts.to(like.dtype)).clamp_max(self._flip)

    def edges(self) -> Tensor:
        """The quantiles at which some example goes on to its next class, from 0 to 1."""
        edges = [0.0, 1.0]
        for count in self.counts.unique().tolist():
            flip = capped(self._flip, count)
            edges += [1 - flip * others / (count - 1) for others in range(1, count)]
        return torch.tensor(edges, dtype=torch.float64, device="cpu").round(decimals=14).unique()

    def shifts(self, quantiles: Tensor) -> Tensor:
        """By how many possible classes each label moves. Quantiles are ``(..., *labels, 1)``."""
        flips = self.flips(quantiles)
        shares = (quantiles - (1 - flips)) / flips.clamp_min(torch.finfo(flips.dtype).tiny)
        steps = (shares * (self.counts - 1)).floor().clamp_min(-1) + 1
        return torch.minimum(steps.long(), self.counts - 1)

    def moved(self, classes: Tensor, shifts: Tensor) -> Tensor:
        """Possible ``classes``, of shape ``(*labels, m)``, moved on by ``shifts``."""
        ranks = (self._totals.gather(-1, classes) - 1 + shifts) % self.counts + 1
        totals = self._totals.view(-1, self._totals.shape[-1])
        rows = ranks.reshape(-1, len(totals), ranks.shape[-1]).transpose(0, 1)
        found = torch.searchsorted(totals, rows.flatten(1).int().contiguous())
        return found.view(rows.shape).transpose(0, 1).reshape(ranks.shape)


def _blank(like: Tensor) -> Tensor:
    """Room for draws. float32 is too coarse to spread a small flip evenly over a vocabulary."""
    return like.new_empty(like.shape, dtype=widest(like))


def _shifts(blank: Tensor, flip: float, classes: int, generator: torch.Generator) -> Tensor:
    """By how many classes each label moves, once rounded down: one uniform draw for each.

    The interval starts at 1 and has the length ``(K − 1) / flip``. So each shift of ``1 … K − 1``
    has the probability ``flip / (K − 1)``, and a draw of ``K`` or more means no flip.
    """
    return blank.uniform_(1, 1 + (classes - 1) / flip if flip else 1, generator=generator)


def _shifted(target: Tensor, shifts: Tensor, classes: int) -> Tensor:
    """Labels out of range stay as they are: the loss ignores them, or reports them."""
    shifted = (shifts + target).remainder_(classes).to(target.dtype)
    return torch.where(target.clamp(0, classes - 1) == target, shifted, target)


def flip_classes(target: Tensor, flip: float, classes: int, generator: torch.Generator) -> Tensor:
    """Move each class index, with probability ``flip``, to one of the other classes:
    ``(label + shift) % K``. Both branches give the same labels, and the loop is for few of them."""
    is_plain = target.is_cpu and target.dtype == torch.int64 and target.ndim == 1
    count = target.numel()
    if not is_plain or not 0 < count <= _FEW_LABELS:
        draws = _shifts(_blank(target), flip, classes, generator)
        return _shifted(target, draws.clamp_max_(classes).long(), classes)
    labels, shifts = array("q", target.tolist()), array("d", bytes(8 * count))
    _shifts(torch.frombuffer(shifts, dtype=torch.float64), flip, classes, generator)
    for place, shift in enumerate(shifts):
        if shift < classes and 0 <= labels[place] < classes:
            labels[place] = (labels[place] + int(shift)) % classes
    return torch.frombuffer(labels, dtype=torch.int64)


class Law(ABC):
    """The labels of ``target`` are independent, and each takes outcome ``j`` with ``chances[j]``.

    Those that are ``held``, such as padding, stay as they are. Two laws with one ``kind`` treat a
    label alike.
    """

    kind: Hashable

    def __init__(self, target: Tensor, level: float, held: Tensor | None = None) -> None:
        self.target, self.level, self.held = target, level, held

    def _unless_held(self, moved: Tensor) -> Tensor:
        return moved if self.held is None else torch.where(self.held, self.target.to(moved), moved)

    def require_signal(self) -> None:  # noqa: B027
        """Raise if the noisy labels would say nothing of the true ones."""

    @property
    def shape(self) -> torch.Size:
        """One entry for each label. It broadcasts against the target."""
        return self.target.shape

    @property
    @abstractmethod
    def chances(self) -> Tensor:
        """The probability of each outcome of one label, in float64 on the CPU."""

    @abstractmethod
    def drawn(self, generator: torch.Generator) -> Tensor:
        """The target of one training step."""

    @abstractmethod
    def outcome(self, index: Tensor) -> Tensor:
        """The target with these outcomes. The index may have leading dimensions of its own."""

    @abstractmethod
    def mean(self) -> Tensor | None:
        """The mean target, where that is a target too."""

    @abstractmethod
    def extreme(self, reach: float = 1.0) -> Tensor:
        """For checks: a target in which all labels have moved the same way. A real one moves the
        further, the larger the ``reach``."""

    @abstractmethod
    def keeps(self, comparison: str, value: float) -> bool:
        """Whether ``target <comparison> value`` only marks valid labels, as ``!= -100`` does."""

    def at(self, quantiles: Tensor) -> Tensor:
        """The target for numbers in (0, 1), which are float64 on the CPU."""
        index = torch.bucketize(quantiles, self.chances.cumsum(0)[:-1])
        return self.outcome(index.to(self.target.device))

    def together(self, index: int) -> Tensor:
        """The target in which every label takes this outcome."""
        return self.outcome(torch.full(self.shape, index, device=self.target.device))

    @property
    def can_move(self) -> bool:
        """False if every label is ignored. Such a target would pass any check."""
        return not self.together(0).equal(self.together(len(self.chances) - 1))

    def scrambled(self) -> Tensor:
        """For checks: a fixed draw, in which every outcome is as likely as any other."""
        index = (self._uniform() * len(self.chances)).long()
        return self.outcome(index.to(self.target.device))

    def _uniform(self) -> Tensor:
        generator = generator_for(torch.device("cpu"), "scrambled")
        return torch.rand(self.shape, generator=generator, dtype=torch.float64, device="cpu")


class _Flips(Law):
    """Outcome ``j`` moves a label on by ``j`` classes.

    With a mask of ``possible`` classes, ``(*labels, K)``, examples differ in their number of
    classes. An outcome is then an interval of quantiles on which no example changes its class.
    """

    classes: int
    possible: Tensor | None = None

    @property
    def flip(self) -> float:
        """The level, capped: the last batch of a contrastive loss may have very few classes."""
        return capped(self.level, self.classes)

    def require_signal(self) -> None:
        is_batch_of_one = self.classes == self.shape.numel() == 1
        if self.level and self.flip == (self.classes - 1) / self.classes and not is_batch_of_one:
            raise ValueError(
                f"flip={self.level} leaves no trace of the true label among {self.classes} "
                f"classes. Pass a flip below (K - 1) / K = {self.flip:.4g}."
            )

    def _own_classes(self) -> Tensor:
        """A mask of each label's own classes, which stay possible whatever the logits say."""
        raise NotImplementedError

    @cached_property
    def _mask(self) -> Tensor:
        assert self.possible is not None
        own = self._own_classes()
        return self.possible.reshape(own.shape) | own

    @cached_property
    def _choices(self) -> Choices:
        return Choices(self._mask, self.level)

    @cached_property
    def _edges(self) -> Tensor:
        return self._choices.edges()

    def _quantiles(self, index: Tensor) -> Tensor:
        middles = (self._edges[1:] + self._edges[:-1]) / 2
        return middles.to(index.device, widest(index))[index]

    @property
    def chances(self) -> Tensor:
        if self.possible is not None:
            return self._edges.diff()
        others = [self.flip / max(self.classes - 1, 1)] * (self.classes - 1)
        return torch.tensor([1 - self.flip, *others], dtype=torch.float64, device="cpu")

    def keeps(self, comparison: str, value: float) -> bool:
        edges = ("ge", 0), ("lt", 0), ("le", 1), ("gt", 1)
        return not 0 <= value <= 1 or (comparison, value) in edges


class Classes(_Flips):
    """Class indices. Those that are ``ignored`` come out as −100, as a flip may land on theirs."""

    def __init__(
        self,
        target: Tensor,
        flip: float,
        classes: int,
        ignored: int = PADDING,
        possible: Tensor | None = None,
        held: Tensor | None = None,
    ) -> None:
        self.ignored = ignored if 0 <= ignored < classes else None
        if self.ignored is not None:
            target = target.long().masked_fill(target == ignored, PADDING)
        super().__init__(target, flip, held)
        self.classes, self.possible = classes, possible
        self.kind = "classes", classes, self.ignored

    def _own_classes(self) -> Tensor:
        return self._valid[..., None] == torch.arange(self.classes, device=self.target.device)

    @cached_property
    def _valid(self) -> Tensor:
        return self.target.long().clamp(0, self.classes - 1)

    def drawn(self, generator: torch.Generator) -> Tensor:
        drawn = flip_classes(self.target, self.flip, self.classes, generator)
        if self.possible is None or not drawn.numel():
            return drawn
        # The model masks classes. An example that lacks some draws again, among those that it has.
        quantiles = _blank(self.target).uniform_(generator=generator)
        size, parts = _MASK_AT_ONCE // self.classes + 1, []
        tensors = self._mask, self._valid, quantiles, drawn
        pieces = [each.reshape(drawn.numel(), -1).split(size) for each in tensors]
        for mask, labels, chosen, plain in zip(*pieces, strict=True):
            choices = Choices(mask, self.level)
            moved = choices.moved(labels, choices.shifts(chosen))
            parts.append(torch.where(choices.counts == self.classes, plain, moved))
        return self._where_valid(torch.cat(parts).view(drawn.shape))

    def _where_valid(self, moved: Tensor) -> Tensor:
        moved = torch.where(self._valid == self.target, moved.to(self.target.dtype), self.target)
        return self._unless_held(moved)

    def outcome(self, index: Tensor) -> Tensor:
        if self.possible is None:
            return _shifted(self.target, index, self.classes)
        shifts = self._choices.shifts(self._quantiles(index)[..., None])
        return self._where_valid(self._choices.moved(self._valid[..., None], shifts)[..., 0])

    def mean(self) -> None:
        return None

    def extreme(self, reach: float = 1.0) -> Tensor:
        if self.possible is not None:
            return self.together(len(self.chances) - 1)
        return self.outcome(self.classes - 1 - self.target.long())

    def keeps(self, comparison: str, value: float) -> bool:
        ends = (0, 1, int(value) if 0 <= value < self.classes else 0, self.classes - 2)
        valid = {*ends, self.classes - 1} - {self.ignored}
        return len({getattr(operator, comparison)(label, value) for label in valid}) == 1


class Rows(_Flips):
    """Rows of class probabilities along ``axis``. Rotating a one-hot row is flipping its class."""

    def __init__(
        self, target: Tensor, flip: float, axis: int, possible: Tensor | None = None
    ) -> None:
        super().__init__(target, flip)
        self.classes, self.axis = target.shape[axis], axis % target.dim() - target.dim()
        self.kind, self.possible = ("rows", self.classes), possible

    @property
    def shape(self) -> torch.Size:
        return self.target.narrow(self.axis, 0, 1).shape

    def _own_classes(self) -> Tensor:
        return self.target.movedim(self.axis, -1) > 0

    def drawn(self, generator: torch.Generator) -> Tensor:
        firsts = self.target.movedim(self.axis, -1)[..., :1]
        shifts = _shifts(_blank(firsts), self.flip, self.classes, generator)
        shifts = shifts.clamp_max_(self.classes).long()
        if self.possible is not None:
            among = self._choices.shifts(_blank(firsts).uniform_(generator=generator))
            shifts = torch.where(self._choices.counts == self.classes, shifts, among)
        return self._rotated(shifts)

    def outcome(self, index: Tensor) -> Tensor:
        index = index.movedim(self.axis, -1)
        is_plain = self.possible is None
        return self._rotated(index if is_plain else self._choices.shifts(self._quantiles(index)))

    def _rotated(self, shifts: Tensor) -> Tensor:
        places = torch.arange(self.classes, device=self.target.device)
        if self.possible is None:
            source = (places - shifts) % self.classes
        else:
            moved = self._choices.moved(places.expand(self._mask.shape), -shifts)
            source = torch.where(self._mask, moved, places)
        rows = self.target.movedim(self.axis, -1).expand(source.shape)
        return rows.gather(-1, source).movedim(-1, self.axis)

    def mean(self) -> Tensor:
        rows = self.target if self.target.is_floating_point() else widened(self.target)
        if self.possible is None:
            share = self.flip / max(self.classes - 1, 1)
            return rows * (1 - self.flip - share) + share * rows.sum(self.axis, keepdim=True)
        rows = rows.movedim(self.axis, -1)
        flips = self._choices.flips(widened(rows))
        shares = flips / (self._choices.counts - 1).clamp_min(1)
        mean = rows * (1 - flips - shares) + shares * (rows * self._mask).sum(-1, keepdim=True)
        return torch.where(self._mask, mean, rows).movedim(-1, self.axis)

    def extreme(self, reach: float = 1.0) -> Tensor:
        if self.possible is not None:
            return self.together(len(self.chances) - 1)
        return self.outcome(self.classes - 1 - widened(self.target).argmax(self.axis, True))


class Bits(_Flips):
    """Binary labels, of which each ``y`` may become ``1 − y``. One outside [0, 1] is padding."""

    kind, classes = "bits", 2

    def __init__(self, target: Tensor, flip: float, held: Tensor | None = None) -> None:
        if target.dtype != torch.bool:
            is_padding = target.clamp(0, 1) != target
            held = is_padding if held is None else held | is_padding
        super().__init__(target, flip, held)

    def _flipped(self, where: Tensor) -> Tensor:
        target = self.target
        other = ~target if target.dtype == torch.bool else torch.rsub(target, 1)
        return self._unless_held(torch.where(where, other, target))

    def drawn(self, generator: torch.Generator) -> Tensor:
        draws = torch.rand(self.target.shape, generator=generator, device=self.target.device)
        return self._flipped(draws < self.flip)

    def outcome(self, index: Tensor) -> Tensor:
        return self._flipped(index.bool())

    def mean(self) -> Tensor:
        return self._unless_held(widened(self.target) * (1 - 2 * self.flip) + self.flip)

    def extreme(self, reach: float = 1.0) -> Tensor:
        return self._flipped(self.target < 0.5)


class Signs(Law):
    """Real values, each of which moves by ``± level``."""

    kind = "values"
    nodes = torch.tensor([-1.0, 1.0], dtype=torch.float64, device="cpu")
    _draw = staticmethod(signs)

    @property
    def chances(self) -> Tensor:
        return (-self.nodes.square() / 2).softmax(0)

    def _moved(self, deviations: Tensor) -> Tensor:
        target = widened(self.target)
        return self._unless_held(target.add(deviations.to(target), alpha=self.level))

    def drawn(self, generator: torch.Generator) -> Tensor:
        target = widened(self.target)
        return self._moved(self._draw(target.shape, target, generator))

    def outcome(self, index: Tensor) -> Tensor:
        return self._moved(self.nodes.to(widened(self.target))[index])

    def mean(self) -> Tensor:
        return self.target

    def extreme(self, reach: float = 1.0) -> Tensor:
        return self._unless_held(widened(self.target) + 3 * reach * self.level + reach - 1)

    def keeps(self, comparison: str, value: float) -> bool:
        return True


class Gaussian(Signs):
    """Real values with normal noise. Its outcomes are the nodes of a quadrature."""

    nodes = _GAUSSIAN_NODES
    _draw = staticmethod(normal)

    def at(self, quantiles: Tensor) -> Tensor:
        return self._moved(torch.special.ndtri(quantiles))

    def scrambled(self) -> Tensor:
        return self.at(self._uniform())


def real_law(target: Tensor, noise: LabelNoise, held: Tensor | None = None) -> Signs:
    return (Gaussian if noise.distribution == "gaussian" else Signs)(target, noise.std or 0.0, held)
