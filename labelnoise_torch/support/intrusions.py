"""All code that patches another library or reads stack frames, and why nothing else would do.

A patch lasts for one ``with`` block, and changes only the calls of the thread that is in it. The
functions that read frames return what they found there, and never a frame.
"""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from types import FrameType
from typing import Any

import torch

_lock = threading.Lock()
_originals: dict[tuple[Any, str], Callable[..., Any]] = {}
_users: Counter[tuple[Any, str]] = Counter()
_diverted: ContextVar[frozenset[tuple[Any, str]]] = ContextVar("diverted", default=frozenset())
# Set once the user's code has asked for a lower precision, and has not got it.
has_refused_autocast: ContextVar[bool] = ContextVar("has_refused_autocast", default=False)


@contextmanager
def _diverting(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """This thread's calls go to ``around(original, ...)``, and those of others to the original,
    which is put back when the last thread leaves."""
    key = owner, name
    with _lock:
        if not _users[key]:
            original = _originals[key] = getattr(owner, name)

            @wraps(original)
            def diverted(*args: Any, **kwargs: Any) -> Any:
                if key in _diverted.get():
                    return around(original, *args, **kwargs)
                return original(*args, **kwargs)

            setattr(owner, name, diverted)
        _users[key] += 1
    token = _diverted.set(_diverted.get() | {key})
    try:
        yield
    finally:
        _diverted.reset(token)
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                setattr(owner, name, _originals.pop(key))


def without_autocast() -> AbstractContextManager[None]:
    """The user's own autocast blocks cast nothing. torch has no switch that such a block does not
    override, and a mode would miss the blocks that checkpointing runs again during backward."""
    return _diverting(torch.autocast, "__enter__", _enter_without_casting)


def _enter_without_casting(enter: Callable[[Any], Any], block: torch.autocast) -> Any:
    entered = enter(block)  # on exit it puts back the state that it found, as ever
    if torch.is_autocast_enabled(block.device):
        has_refused_autocast.set(True)
    torch.set_autocast_enabled(block.device, False)
    return entered


def without_barriers() -> AbstractContextManager[None]:
    """Ranks replay a step at different times, so a barrier in it would hang. It takes no tensor,
    so no mode sees it."""
    return _diverting(torch.distributed, "barrier", lambda *_, **__: None)


def patch(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    """Replace an attribute of one Trainer's object, where its framework has no hook. Closing
    ``undo`` leaves ``owner`` as it was, also where the name came from its class."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(vars(owner).pop, name, None)
    setattr(owner, name, value)


class _Around(partial):
    """A copy or a pickle of its owner gets the plain method."""

    def __reduce__(self) -> Any:
        return partial, self.args


def surround(owner: Any, name: str, around: Callable[..., Any], undo: ExitStack) -> None:
    """Have calls of a method go to ``around(method, ...)``."""
    patch(owner, name, _Around(around, getattr(owner, name)), undo)


def _callers() -> Iterator[FrameType]:
    """The running functions of this thread, from the innermost out. No frame leaves this file."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def weight_of_l1_loss() -> torch.Tensor | None:
    """The ``weight`` of the running call of ``l1_loss``. torch leaves it out when it hands that
    call to a mode, so any mode would silently compute the loss without it."""
    for frame in _callers():
        if frame.f_code is torch.nn.functional.l1_loss.__code__:
            return frame.f_locals.get("weight")
    return None


def calling_optimizers(methods: Collection[str]) -> list[torch.optim.Optimizer]:
    """The optimizers that are running one of these methods, from the innermost out.

    An optimizer is not told when another one wraps it, as Accelerate's does, or builds it, as SAM
    and ZeRO do. Yet the first keeps an assignment to ``.noise`` for itself, and the others save
    their state without asking it. Unless they are found, the noise is silently wrong.
    """
    frames = (frame for frame in _callers() if frame.f_code.co_name in methods)
    selves = (frame.f_locals.get("self") for frame in frames)
    return [each for each in selves if isinstance(each, torch.optim.Optimizer)]


def flattened_checkpoint() -> dict[str, Any]:
    """The flat optimizer state that ``torch.distributed.checkpoint`` is loading, if any.

    Of that state, torch hands ``load_state_dict`` only the options that the live parameter groups
    have, and it offers no hook before. If ours were among those, a checkpoint of a bare optimizer
    would fail to load for want of it.
    """
    for frame in _callers():
        if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
            return frame.f_locals.get("state_dict") or {}
    return {}
