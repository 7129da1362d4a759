"""What the limit needs to know of a run. A step of the optimizer is

    x ← x − η S (gradient + noise)

``η`` is the largest learning rate, with what momentum adds to it. The *scales* ``S``, of shape
``(D,)``, are each parameter's rate over ``η``, and for Adam also divided by ``√v + ε``.
"""

import math
import warnings
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..manifold import AssumptionError
from ..noise import Noise
from ..optim import (
    group_limit,
    is_adaptive,
    is_sgd,
    momentum_of,
    momentum_rate,
    options_of,
    run_in,
    second_moment,
)
from ..support.rounding import epsilon

PROBES = 16
# 1 − β₂, against 1 − β₁ and on its own. At 0.5 of the first the prediction was 14% off, and it has
# not been checked beyond 0.05.
_AGAINST_MOMENTUM, _SHORTEST_MEMORY = 0.25, 0.1


@dataclass(frozen=True)
class Group:
    """The settings of a parameter group."""

    rate: float  # the learning rate, with what momentum adds to it
    decay: float = 0.0
    is_decoupled: bool = False  # whether the decay passes by the division by √v
    forgetting: float = 0.0  # 1 − β₂, and 0 for SGD
    eps: float = 0.0
    momentum: float = 0.0
    stable_below: float = math.inf  # for an eigenvalue of √S H √S, times the rate

    @property
    def memory(self) -> float:
        """The steps over which momentum spreads a gradient."""
        return 1 / (1 - self.momentum)


@dataclass(frozen=True)
class Training:
    """The run whose limit is wanted."""

    noise: Noise | None
    batch_size: float
    groups: Sequence[Group]  # the settings of each trainable parameter
    moments: Tensor | None = None  # Adam's v, flat, with NaN where it has none yet
    extra_drift: Callable[[Tensor], Tensor] | None = None
    probes: int = PROBES
    warn: Callable[[str], None] = warnings.warn  # is told where the limit may not hold


def stepping_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """The one inside a ``NoisyOptimizer``, or itself."""
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"optimizer must be a torch optimizer, got {optimizer!r}. Pass one such as "
            "torch.optim.AdamW(model.parameters())."
        )
    run = run_in(optimizer)
    if run is None:
        return optimizer
    if run.penalty is not None and run.penalty.strength:
        raise AssumptionError(
            "Only the effect of noise can be predicted, and this optimizer has a TracePenalty. "
            "Pass optimizer.inner to leave it out."
        )
    return run.inner


def read_groups(optimizer: torch.optim.Optimizer) -> list[Group]:
    """One for each parameter group. Raises for an optimizer that the theory does not cover."""
    if not (is_sgd(optimizer) or is_adaptive(optimizer)):
        raise AssumptionError(
            f"The limit is known for SGD, Adam, AdamW and RMSprop, and not for "
            f"{type(optimizer).__name__}."
        )
    return [_read_group(optimizer, group) for group in options_of(optimizer)]


def _read_group(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Group:
    for option in ("amsgrad", "maximize"):
        if group.get(option):
            raise AssumptionError(f"No prediction covers {option}=True. Turn it off.")
    is_adam = isinstance(optimizer, torch.optim.Adam)
    momentum = momentum_of(group)
    memory = float(group["betas"][1] if is_adam else group.get("alpha", 1))
    if momentum >= 1 or (memory >= 1 and not is_sgd(optimizer)):
        raise AssumptionError("A prediction needs momentum and alpha to be below 1.")
    rate = float(group["lr"] if is_adam else momentum_rate(group))
    return Group(
        rate,
        float(group["weight_decay"]),
        bool(group.get("decoupled_weight_decay")),
        1 - memory,
        float(group.get("eps", 0)),
        momentum,
        rate * group_limit(optimizer, group) if rate else math.inf,
    )


def places_in(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> list[int]:
    """The number of each parameter's group."""
    places = {id(p): n for n, group in enumerate(optimizer.param_groups) for p in group["params"]}
    if missing := sum(id(p) not in places for p in parameters):
        raise AssumptionError(
            f"{missing} of the model's {len(parameters)} trainable parameters are not in the "
            "optimizer. Pass the optimizer of this very model, and freeze what it leaves out with "
            "requires_grad_(False)."
        )
    return [places[id(p)] for p in parameters]


def decaying_if_used(groups: Iterable[Group], used: Container[int]) -> list[Group]:
    """From the settings of each parameter. An optimizer skips one without a gradient, and with it
    its decay."""
    return [
        group if place in used else replace(group, decay=0) for place, group in enumerate(groups)
    ]


def read_moments(
    optimizer: torch.optim.Optimizer,
    parameters: Sequence[Tensor],
    whole: Callable[[Tensor], Tensor] = lambda v: v,
) -> Tensor | None:
    """The flat ``v``, with NaN for a parameter that has none yet, and ``None`` if none has.
    ``whole`` gathers a sharded tensor."""
    groups = [optimizer.param_groups[place] for place in places_in(optimizer, parameters)]
    pairs = zip(parameters, groups, strict=True)
    found = [
        None if is_sgd(optimizer) else second_moment(optimizer.state.get(p), g) for p, g in pairs
    ]
    like = next((v for v in found if v is not None), None)
    if like is None:
        return None
    pieces = (
        torch.full((p.numel(),), torch.nan, device=like.device) if v is None else whole(v)
        for p, v in zip(parameters, found, strict=True)
    )
    return torch.cat([piece.reshape(-1) for piece in pieces])


class StepRule:
    """The settings, spread over the entries of a flat point. ``rate`` is ``η``.

    ``groups`` has the settings of each parameter, and ``sizes`` the number of its entries.
    """

    def __init__(self, groups: Sequence[Group], sizes: Sequence[int], like: Tensor) -> None:
        if not all(group.rate > 0 for group in groups):
            raise AssumptionError(
                "A learning rate is zero, as it is at the start of a warm-up. Set the rate to "
                "predict for, or freeze those parameters with requires_grad_(False)."
            )
        self.groups, self._sizes, self._like = groups, sizes, like
        self.rate = max(group.rate for group in groups)
        self.is_adaptive = any(group.forgetting for group in groups)

    def flat(self, of: Callable[[Group], float]) -> Tensor:
        """A value for each entry of a point, or a single one if they are all the same."""
        values = [of(group) for group in self.groups]
        if len(set(values)) == 1:
            return self._like.new_tensor(values[0])
        pairs = zip(self._sizes, values, strict=True)
        return torch.cat([self._like.new_full((size,), value) for size, value in pairs])

    @cached_property
    def _ratios(self) -> Tensor:
        return self.flat(lambda group: group.rate / self.rate)

    @cached_property
    def eps(self) -> Tensor:
        """An entry without any gradient never moves, but its scale has to be finite."""
        return self.flat(lambda group: max(group.eps, epsilon(self._like)))

    def scales(self, moments: Tensor | None = None) -> Tensor | None:
        """``S``, or ``None`` for the identity. An adaptive rule needs its ``v``."""
        if moments is not None:
            return self._ratios / (moments.sqrt() + self.eps)
        is_plain = all(math.isclose(group.rate, self.rate) for group in self.groups)
        return None if is_plain else self._ratios

    @property
    def has_decay(self) -> bool:
        return any(group.decay for group in self.groups)

    @cached_property
    def _decays(self) -> tuple[Tensor, Tensor]:
        """``λ / η``, for the decay that is added to the gradient and for that which is not."""
        coupled = self.flat(lambda group: 0.0 if group.is_decoupled else group.decay)
        decoupled = self.flat(lambda group: group.decay if group.is_decoupled else 0.0)
        return coupled / self.rate, decoupled * self._ratios / self.rate

    def decay(self, x: Tensor, scales: Tensor | None) -> Tensor:
        """The drift of weight decay, before the projection."""
        coupled, decoupled = self._decays
        return -x * (decoupled + (coupled if scales is None else coupled * scales))

    def caveats(self, top_eigenvalue: Callable[[], float], scales: Tensor | None) -> list[str]:
        """Why the limit may not describe these settings. The eigenvalue is that of ``√S H √S``."""
        found = []
        for group in dict.fromkeys(self.groups):
            most = min(_AGAINST_MOMENTUM * (1 - group.momentum), _SHORTEST_MEMORY)
            if group.forgetting > most and not math.isclose(group.forgetting, most):
                found.append(
                    f"The limit needs 1 − β₂ to be small, and well below 1 − β₁, but β₁ is "
                    f"{group.momentum:g} and β₂ is {1 - group.forgetting:g}. Expect an error of "
                    f"10% or more. It holds for a β₂ of {1 - most:g} and above."
                )
        limit = max(group.stable_below for group in self.groups) / self.rate
        decays = self._decays[0] * self.rate * (1 if scales is None else scales)
        top = top_eigenvalue() + decays.min().item() if limit < math.inf else 0.0
        if top > limit:
            other_fix = ", or pass an optimizer that has not stepped" if self.is_adaptive else ""
            found.append(
                f"The optimizer is unstable here, so it will not follow the limit: the top "
                f"eigenvalue that it meets is {top:.3g}, and it allows {limit:.3g}. Lower the "
                f"learning rate{other_fix}."
            )
        return list(dict.fromkeys(found))
