"""A check tests one inference about the user's code. It runs once, and its *verdict* is kept.

A check that fails leads to a fallback, which is slower and always right, or to a refusal:

    Inference                             Checked in      Fallback
    a kind of module is dropout           modes.py        it stays in train mode
    a count gives each batch's weight     weights.py      measure the weights, or warn
    the loss is linear in its labels      averaging.py    run the loss on many sets of labels
    autograd's second derivative is right hessian.py      finite differences
    other batches give the same loss      rebatching.py   keep the batches as they are

Other floors keep their verdicts here too: on the per-example rules, on whether examples interact,
on the accelerators' closed forms, and on kinks.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Check(Generic[T]):
    """Names a check whose verdict is a ``T``.

    ``lasts`` says whether a verdict still holds after more training, during which a schedule may
    change the loss.
    """

    name: str
    lasts: Callable[[T], bool] = lambda _: True


@dataclass
class CheckCache:
    """What is known about one loss, on its data, under one noise.

    >>> checks, is_even = CheckCache(), Check[bool]("is even")
    >>> checks.verdict(is_even, lambda: 4 % 2 == 0, case=4), checks.known(is_even, case=4)
    (True, True)
    """

    # By the name of the check and its case: the verdict, and whether it lasts.
    verdicts: dict[tuple[str, object], tuple[Any, bool]] = field(default_factory=dict)

    # What evaluations of the loss have shown in passing.
    calls_perturb: bool = False  # so losses on other targets stay clean
    primary_levels: frozenset[str] = frozenset()  # of "std" and "flip", those with a primary loss
    has_checked_level: bool = False  # the rate of flips, against the number of classes
    differentiates: bool = False  # the loss itself takes derivatives
    checkpoints_dropout: bool = False  # dropout runs inside reentrant checkpointing
    writes_weights: bool = False  # as a layer does that clamps its own
    autograd_gives_nan: bool = False  # for a second derivative
    depends_on_batching: bool = False  # no weights make it the loss of one large batch
    weighs_by_index: bool = False  # the weights were measured, so they hold for these batches alone
    draws: int = 0  # of the labels, if the derivatives rest on a sample of them
    piece_size: int | None = None  # the examples that last fitted, if whole batches did not

    # For each loss call, what it has found out about itself.
    memories: dict[Hashable, dict[Hashable, Any]] = field(default_factory=dict)

    def verdict(self, check: Check[T], run: Callable[[], T], case: object = None) -> T:
        """The result of ``run``, which is called only the first time for each ``case``."""
        if (check.name, case) not in self.verdicts:
            self.keep(check, run(), case)
        return self.verdicts[check.name, case][0]

    def known(self, check: Check[T], case: object = None) -> T | None:
        """The verdict, or ``None`` if the check has not run."""
        return self.verdicts.get((check.name, case), (None, False))[0]

    def keep(self, check: Check[T], verdict: T, case: object = None) -> None:
        self.verdicts[check.name, case] = verdict, check.lasts(verdict)

    def forget(self, check: Check[T], case: object = None) -> None:
        self.verdicts.pop((check.name, case), None)

    def scratch(self) -> "CheckCache":
        """A copy for an unusual evaluation, whose verdicts must not be kept."""
        memories = {key: dict(memory) for key, memory in self.memories.items()}
        return replace(self, verdicts=dict(self.verdicts), memories=memories)

    def at_a_later_step(self) -> "CheckCache":
        """A copy with only what more training cannot have made wrong."""
        lasting = {key: entry for key, entry in self.verdicts.items() if entry[1]}
        return replace(self, verdicts=lasting, memories={}, autograd_gives_nan=False)
