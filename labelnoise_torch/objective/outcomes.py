"""The user's own loss on many sets of labels, and the choice of those sets."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..losses import Gradient, Law, is_rounding
from ..support.internals import OperationWatcher
from ..support.memory import raise_if_out_of_memory
from ..support.randomness import generator_for
from .cost import Cost

GROUPS = 8  # of draws, which are independent: their scatter gives the error
# The numbers in the graph of one batch's average, if it is sampled, and if it is enumerated.
_SAMPLED_NUMBERS, _ENUMERATED_NUMBERS = 2**23, 2**26
_FEWEST, _MOST_SAMPLED, _MOST_ENUMERATED = 2 * GROUPS, 1024, 4096
_MOST_ONE_BY_ONE = 128  # each is then a forward pass


@dataclass(frozen=True)
class Pace:
    """Whether ``vmap`` can run the loss, and the numbers that each further set of labels costs."""

    is_vectorised: bool
    numbers: int

    def _affordable(self, budget: int, most: int) -> int:
        most = most if self.is_vectorised else _MOST_ONE_BY_ONE
        return max(min(budget // self.numbers, most), _FEWEST)

    @property
    def draws(self) -> int:
        return self._affordable(_SAMPLED_NUMBERS, _MOST_SAMPLED) // GROUPS * GROUPS

    @property
    def outcomes(self) -> int:
        return self._affordable(_ENUMERATED_NUMBERS, _MOST_ENUMERATED)


class Outcomes:
    """``loss`` takes one target for each of the ``laws``.

    Under ``vmap`` the model runs once, and only what depends on the labels is repeated.
    """

    def __init__(self, loss: Callable[..., Tensor], laws: Sequence[Law], pace: Pace | None) -> None:
        self._loss, self.laws, self.pace = loss, laws, pace or Pace(False, 1)

    def losses(self, stacks: list[Tensor]) -> Tensor:
        """The loss on each set of labels."""
        found = self._vectorised(stacks) if self.pace.is_vectorised else None
        return self._one_by_one(stacks) if found is None else found

    def _one_by_one(self, stacks: list[Tensor]) -> Tensor:
        return torch.stack([self._loss(*targets) for targets in zip(*stacks, strict=True)])

    def _vectorised(self, stacks: list[Tensor]) -> Tensor | None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            try:
                return torch.func.vmap(self._loss, randomness="same")(*stacks)
            except Exception as error:
                raise_if_out_of_memory(error)
                return None  # the loss reads its labels, say, or has a custom backward

    def find_pace(self, gradient: Gradient) -> None:
        """``vmap`` is used only if it gives what plain passes give."""
        stacks = [torch.stack([law.scrambled(), law.extreme()]) for law in self.laws]
        plain, both, one = Cost(), Cost(), Cost()
        with OperationWatcher(plain.add_numbers):
            truth = self._one_by_one(stacks)
        with OperationWatcher(both.add_numbers):
            found = self._vectorised(stacks)
        self.pace = Pace(False, plain.numbers // 2 + 1)
        if found is None or not is_rounding((found - truth).detach(), truth.detach()):
            return
        try:
            slope = gradient(found[0])
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            return
        if is_rounding(slope - gradient(truth[0]), slope):
            with OperationWatcher(one.add_numbers):
                self._vectorised([stack[:1] for stack in stacks])
            self.pace = Pace(True, max(both.numbers - one.numbers, 1))

    @property
    def _edges(self) -> Tensor:
        """The quantiles at which some law goes on to its next outcome."""
        edges = [law.chances.cumsum(0)[:-1] for law in self.laws]
        return torch.cat([*edges, torch.tensor([0.0, 1.0], device="cpu")]).unique()

    @property
    def count(self) -> int:
        return len(self._edges) - 1

    def enumerated(self) -> Tensor:
        """The mean of a sum over labels, which is the same if they all move together."""
        edges, stacks = self._edges, []
        for law in self.laws:
            index = torch.bucketize(edges[:-1], law.chances.cumsum(0)[:-1], right=True)
            index = index.to(law.target.device).view(-1, *[1] * len(law.shape))
            stacks.append(law.outcome(index.expand(-1, *law.shape)))
        values = self.losses(stacks)
        return values @ edges.diff().to(values)

    def sampled(self, batch_index: int, groups: Sequence[int]) -> Tensor:
        """The mean over fixed draws. Within a group, those of each label cover its law evenly."""
        count, stacks = self.pace.draws // GROUPS, []
        for place, law in enumerate(self.laws):
            quantiles = []
            for group in groups:
                generator = generator_for(torch.device("cpu"), "labels", batch_index, place, group)
                shape = 2, count, *law.shape
                ranks, within = torch.rand(
                    shape, generator=generator, dtype=torch.float64, device="cpu"
                )
                quantiles.append((ranks.argsort(0) + within) / count)
            stacks.append(law.at(torch.cat(quantiles)))
        return self.losses(stacks).mean()
