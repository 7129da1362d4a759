"""The loss on the data, as the rest of the package sees it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..noise import LabelNoise, Noise, check_noise, on_labels
from ..support.memory import raise_if_out_of_memory
from ..support.randomness import borrowed_global_state, resolve_seed
from .batches import map_tensors
from .checks import CheckCache
from .model_state import ModelState
from .pieces import within_memory
from .point_loss import PointLoss
from .ranks import Ranks
from .weights import find_weights, given_weights


@dataclass(frozen=True, eq=False)
class ObjectiveSpec:
    """What an ``Objective`` describes, in one set of modes. ``replace`` derives another."""

    state: ModelState
    batches: Iterable[Any]
    loss_of: Callable[[Any], Tensor]
    ranks: Ranks = field(default_factory=Ranks)
    weight_fn: Callable[[Any], Any] | None = None
    is_opaque: bool = False  # known losses inside it are not looked at
    noise: LabelNoise | None = None
    group: int | None = None  # of the draws of the labels
    checks_by_noise: Mapping[LabelNoise | None, CheckCache] = field(
        default_factory=lambda: defaultdict(CheckCache)
    )

    @property
    def checks(self) -> CheckCache:
        return self.checks_by_noise[self.noise]

    def point(self) -> Tensor:
        return self.state.point()

    def loss(self, x: Tensor) -> Tensor:
        return self.measured(x, 0, PointLoss.value)

    def gradient(self, x: Tensor) -> Tensor:
        return self.measured(x, 1, PointLoss.gradient)

    def measured(self, x: Tensor, order: int, of: Callable[[PointLoss], Tensor]) -> Tensor:
        """``of`` the loss at ``x``, which takes derivatives up to this ``order``."""

        def work(objective: ObjectiveSpec) -> Tensor:
            with objective.at(x) as loss:
                return of(loss)

        return within_memory(self, work, x, order)

    def under(self, noise: Noise | None) -> "ObjectiveSpec":
        """With the loss averaged over this noise, in place of any earlier one."""
        noise = on_labels(check_noise(noise))
        if noise is not None and self.is_opaque:
            raise ValueError(
                "Label noise needs labels, and a plain function has none. Build the Objective "
                "from a model and data, or describe the noise with CovarianceNoise."
            )
        return replace(self, noise=noise)

    def checked_vector(self, name: str, value: Tensor) -> Tensor:
        """A user's flat tensor, checked and copied."""
        with self.ranks.together():
            vector = self.state.flat(name, value)
            self.ranks.require_same(name, vector)
        return vector

    def checked_point(self, x: Tensor | None) -> Tensor:
        """The point that a user has asked for, which all ranks have to agree on."""
        if x is not None:
            return self.checked_vector("x", x)
        self.ranks.require_same("The model", point := self.state.point())
        return point

    def shared_seed(self, seed: int | None) -> int:
        return self.ranks.first(resolve_seed(seed))

    def on(self, batches: Iterable[Any], ranks: Ranks | None = None) -> "ObjectiveSpec":
        """The same loss on other data, about which nothing has been found yet."""
        fresh = defaultdict[LabelNoise | None, CheckCache](CheckCache)
        return replace(self, batches=batches, ranks=ranks or self.ranks, checks_by_noise=fresh)

    def on_draws(self, group: int) -> "ObjectiveSpec":
        """Where labels are sampled, on one group of their draws."""
        return replace(self, group=group)

    def in_memory(self, loss: PointLoss) -> "ObjectiveSpec":
        """With its batches in a list. They are the same, so what was found still holds."""
        return replace(self, batches=[batch for _, batch in loss.batches()])

    def gathered(self) -> "ObjectiveSpec":
        """With the data of all ranks on each, for work that holds its data in memory anyway."""
        if self.ranks.size == 1:
            return self
        with self.ranks.together():
            with self.alone_at(self.state.point()) as loss:
                own = [map_tensors(batch, Tensor.cpu) for _, batch in loss.batches()]
            whole = self.on([b for share in self.ranks.gather(own) for b in share], Ranks())
            return replace(whole, state=self.state.as_on_first_rank(self.ranks))

    def widest(self, x: Tensor) -> Tensor:
        """``x`` in float64, if the model and its device allow it."""
        if x.dtype == torch.float64:
            return x
        try:
            with self.alone_at(x.double()) as loss:
                loss.first()
            failed = False
        except (RuntimeError, TypeError) as error:
            raise_if_out_of_memory(error)
            failed = True
        return x if self.ranks.total(failed) else x.double()

    @contextmanager
    def at(self, x: Tensor, higher_order: bool = False) -> Iterator[PointLoss]:
        """Hold the model at ``x``, on all ranks together. Backward passes belong inside too."""
        with self.ranks.together():
            agreed = replace(self, state=self.state.as_on_first_rank(self.ranks))
            checks = self.checks
            with agreed.alone_at(x, higher_order) as loss:
                if checks.weigh is None:
                    given = self.weight_fn
                    checks.weigh = find_weights(loss) if given is None else given_weights(given)
                    loss.release_unaveraged()
                yield loss

    @contextmanager
    def alone_at(self, x: Tensor, higher_order: bool = False) -> Iterator[PointLoss]:
        with torch.inference_mode(False), torch.enable_grad():
            x = x.detach().clone() if x.is_inference() else x.detach()
            leaves = [piece.data.requires_grad_() for piece in self.state.split(x)]
            with self.holding(x, leaves, higher_order) as loss:
                yield loss

    @contextmanager
    def holding(self, x: Tensor, leaves: list[Tensor], higher_order: bool) -> Iterator[PointLoss]:
        """As ``_alone_at``, with pieces of ``x`` that may belong to a ``torch.func`` transform."""
        holding = self.state.holding(leaves, is_functional=higher_order)
        with holding as isolation, borrowed_global_state(x.device) as seed:
            yield PointLoss(self, x, leaves, isolation, seed, higher_order)
