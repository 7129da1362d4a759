"""The step of a checkpoint: the one that is stored in it, or else the one in its name."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iteration", "iter_num", "iter")
# A whole number, with the word before it. A decimal is a loss or a learning rate.
_NUMBER = re.compile(r"([a-z]*)([=_ -]?)(?<![\d.])(?<!\de-)(\d+)(k(?![a-z]))?(?![\d.]*\d|e-\d)")
# The words that mark a step, the surest first, and those that mark something else.
_LABELS = (r".*(step|iter|iteration)s?|it", r".*epochs?|ep", r".*(checkpoint|ckpt)")
_OTHER_LABELS = re.compile(r"seed|rank|fold|run|trial|v|version|lr|bs|.*acc|.*loss|top|fp|bf")


class _Number(NamedTuple):
    word: str
    is_apart: bool  # unlike the 18 of resnet18
    value: int


def stored_step(saved: Any) -> int | None:
    for key in STEP_KEYS if isinstance(saved, Mapping) else ():
        value = saved.get(key)
        value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if type(value) is int:
            return value
    return None


def _numbers_in(name: str) -> list[_Number]:
    stem = re.sub(r"(\.[a-z]+)+$", "", name.lower())
    return [
        _Number(word, bool(gap) or word in ("", "model"), int(digits) * (1000 if thousands else 1))
        for word, gap, digits, thousands in _NUMBER.findall(stem)
        if not _OTHER_LABELS.fullmatch(word)
    ]


def _labelled(numbers: Sequence[_Number]) -> int | None:
    found = (each.value for label in _LABELS for each in numbers if re.fullmatch(label, each.word))
    return next(found, None)


def labelled_step(name: str) -> int | None:
    """As in ``epoch=3-step=700`` or ``checkpoint-700``."""
    return _labelled(_numbers_in(name))


def steps_in(names: Sequence[str]) -> list[int | None]:
    """For the checkpoints of one run. It is among the numbers that they do not all share: the one
    with a label, or else the only one. Where that is not clear, there is none."""
    numbers = [_numbers_in(name) for name in names]
    numbered = [set(own) for own in numbers if own]
    shared = set.intersection(*numbered) if numbered else set()
    some_differ, steps = any(each != shared for each in numbered), []
    for own in numbers:
        telling = [number for number in own if number not in shared] if some_differ else own
        step, plausible = _labelled(telling), [n for n in telling if some_differ or n.is_apart]
        steps.append(plausible[0].value if step is None and len(plausible) == 1 else step)
    return steps
