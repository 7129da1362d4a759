"""Classes that a model rules out for an example, and flips among those that are left.

An example with ``A`` possible classes keeps its label with probability ``1 − p``, and takes each of
the other ``A − 1`` with ``p / (A − 1)``.
"""

import torch
from torch import Tensor

# A logit this far below another is masked. Those of CLIP span at most 200, and a mask of -1e4 is
# still 500 below after a temperature of 20.
RULED_OUT = 300.0


def possible_classes(logits: Tensor) -> Tensor:
    """With the classes along the last axis. ``-inf``, ``-1e9`` and ``-1e4`` all rule one out."""
    logits = logits.detach()
    return (logits < logits.amax(-1, keepdim=True) - RULED_OUT).logical_not_()


def is_certain(logits: Tensor) -> Tensor:
    """Where the logit of a binary label rules the other value out."""
    return logits.detach().abs() >= RULED_OUT


def may_rule_out(logits: Tensor) -> bool:
    """A quick look, which waits for the device."""
    low, high = torch.aminmax(logits.detach())
    return high.item() - low.item() >= RULED_OUT


def capped(flip: float, classes: int) -> float:
    """At ``(K − 1) / K`` all classes are equally likely, and more would favour the wrong ones."""
    return min(flip, (classes - 1) / classes)


class Choices:
    """For a ``mask`` of shape ``(*labels, K)`` that is true for the possible classes."""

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
