"""The objective as the rest of the package sees it: one immutable description of a loss.

    L(x) = Σ_b w_b ℓ_b(x) / Σ_b w_b

``x``, of shape ``(D,)``, holds the measured weights. ``ℓ_b`` is the user's loss on batch ``b``,
averaged over the label noise, and ``w_b`` is the weight of that batch. The sums span all ranks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..noise import LabelNoise, Noise, check_noise, on_labels
from ..support.failures import Attempt
from ..support.nested import mapped
from ..support.randomness import borrowed_global_state, resolve_seed
from .batch_loss import WEIGHTS
from .checks import CheckCache
from .model_state import ModelState
from .point_loss import PointLoss
from .ranks import Ranks
from .sketch import Shift
from .weights import equal_weights, find_weights


def _no_checks() -> Mapping[LabelNoise | None, CheckCache]:
    return defaultdict(CheckCache)


@dataclass(frozen=True, eq=False)
class ObjectiveSpec:
    """A loss on its data, with each module in a fixed mode.

    ``with spec.at(x) as loss`` evaluates it. ``dataclasses.replace`` derives another, which shares
    its checks; the methods that derive one are named uses of ``replace``.
    """

    state: ModelState
    batches: Iterable[Any]  # the same at every pass
    loss_of: Callable[[Any], Tensor]  # of one batch
    ranks: Ranks = field(default_factory=Ranks)
    weight_fn: Callable[[Any], Any] | None = None
    is_opaque: bool = False  # a plain function: known losses inside it are not looked at
    noise: LabelNoise | None = None
    group: int | None = None  # where labels are sampled, the one group of draws to use
    checks_by_noise: Mapping[LabelNoise | None, CheckCache] = field(default_factory=_no_checks)

    @property
    def checks(self) -> CheckCache:
        return self.checks_by_noise[self.noise]

    @contextmanager
    def at(self, x: Tensor, higher_order: bool = False) -> Iterator[PointLoss]:
        """Hold the model at ``x`` for a measurement. Backward passes belong inside too.

        All ranks enter together, and agree on their buffers and on the weights of the batches.
        ``higher_order`` allows third derivatives and the transforms of ``torch.func``.
        """
        with self.ranks.together(), self.as_on_first_rank().alone_at(x, higher_order) as loss:
            self.checks.verdict(WEIGHTS, partial(find_weights, loss, self.weight_fn))
            loss.release_unaveraged()
            yield loss

    @contextmanager
    def alone_at(
        self, x: Tensor, higher_order: bool = False, shift: Shift | None = None
    ) -> Iterator[PointLoss]:
        """The part of ``at`` that needs no other rank, which is enough for single batches."""
        with torch.inference_mode(False), torch.enable_grad():
            x = x.detach().clone() if x.is_inference() else x.detach()
            with self.holding(x, self.state.leaves_at(x, shift), higher_order) as loss:
                yield loss

    @contextmanager
    def holding(self, x: Tensor, leaves: list[Tensor], higher_order: bool) -> Iterator[PointLoss]:
        """The one place where a model is held. ``leaves`` are the slices of ``x``, one for each
        parameter; inside a transform of ``torch.func`` the caller has to make them."""
        held = self.state.holding(leaves, is_functional=higher_order)
        with held as isolation, borrowed_global_state(x.device) as seed:
            yield PointLoss(
                x=x,
                leaves=leaves,
                state=self.state,
                data=self.batches,
                loss_of=self.loss_of,
                ranks=self.ranks,
                checks=self.checks,
                is_opaque=self.is_opaque,
                noise=self.noise,
                group=self.group,
                higher_order=higher_order,
                isolation=isolation,
                seed=seed,
                moved=self.alone_at,
            )

    def point(self) -> Tensor:
        return self.state.point()

    def loss(self, x: Tensor) -> Tensor:
        """``L(x)``, on the batches as they are. ``within_memory`` can cut them."""
        with self.at(x) as loss:
            return loss.value()

    def gradient(self, x: Tensor) -> Tensor:
        """``∇L(x)``, likewise."""
        with self.at(x) as loss:
            return loss.gradient()

    def is_sum(self) -> bool:
        """Whether the loss has proved to add up its examples. That needs several batches."""
        with self.at(self.point()):
            return self.checks.known(WEIGHTS) is equal_weights

    def widest(self, x: Tensor) -> Tensor:
        """``x`` in float64, if the model and its device allow it on every rank."""
        if x.dtype == torch.float64:
            return x
        with Attempt(RuntimeError, TypeError) as attempt, self.alone_at(x.double()) as loss:
            loss.first()
        return x if self.ranks.total(attempt.error is not None) else x.double()

    def checked_vector(self, name: str, value: Tensor) -> Tensor:
        """A copy of the user's argument ``name``, which has to be flat, and equal on all ranks."""
        with self.ranks.together():
            vector = self.state.flat(name, value)
            self.ranks.require_same(name, vector)
        return vector

    def checked_point(self, x: Tensor | None) -> Tensor:
        """Likewise for the argument ``x``, which by default is the model's own point."""
        if x is not None:
            return self.checked_vector("x", x)
        point = self.state.point()
        self.ranks.require_same("The model", point)
        return point

    def shared_seed(self, seed: int | None) -> int:
        """The user's seed or a fresh one, as rank 0 has it."""
        return self.ranks.first(resolve_seed(seed))

    def under(self, noise: Noise | None) -> "ObjectiveSpec":
        """With the loss averaged over this noise, in place of any earlier one."""
        noise = on_labels(check_noise(noise))
        if noise is not None and self.is_opaque:
            raise ValueError(
                "Label noise needs labels, and a plain function has none. Build the Objective "
                "from a model and data, or describe the noise with CovarianceNoise."
            )
        return replace(self, noise=noise)

    def on(self, batches: Iterable[Any], ranks: Ranks | None = None) -> "ObjectiveSpec":
        """The same loss on other data, on which no check has run yet."""
        ranks = ranks or self.ranks
        return replace(self, batches=batches, ranks=ranks, checks_by_noise=_no_checks())

    def as_on_first_rank(self) -> "ObjectiveSpec":
        """With the buffers of rank 0. Each rank has running statistics of its own, and those of
        rank 0 are the ones that a checkpoint saves. All ranks call this together."""
        if self.ranks.size == 1:
            return self
        return replace(self, state=self.state.with_buffers_of_first(self.ranks))

    def on_draws(self, group: int) -> "ObjectiveSpec":
        """Where labels are sampled, on one group of their draws."""
        return replace(self, group=group)

    def in_memory(self, loss: PointLoss) -> "ObjectiveSpec":
        """With its batches in a list. They are the same, so the checks still hold."""
        return replace(self, batches=[batch for _, batch in loss.batches()])

    def gathered(self) -> "ObjectiveSpec":
        """With the data of all ranks on each, for work that holds its data in memory anyway."""
        if self.ranks.size == 1:
            return self
        with self.ranks.together():
            with self.alone_at(self.point()) as loss:
                own = [mapped(batch, Tensor, Tensor.cpu) for _, batch in loss.batches()]
            everything = [batch for share in self.ranks.gather(own) for batch in share]
            return self.as_on_first_rank().on(everything, Ranks())
