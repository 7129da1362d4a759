"""The one mode that intercepts known losses, and the policy that says what becomes of their labels.

Inside ``with LossInterceptor(policy):`` each call of a known loss, wherever in the user's code it
is made, becomes a ``LossCall``, and the user gets ``policy.loss(call)`` in place of its result.
Training and measuring differ only in the policy: one draws the labels, the other averages over
them. Which calls get noise is decided here for both, so that a measurement is of the loss that
is trained. A call gets noise if

1. it is trained on, and the noise has a level for its family (``std`` or ``flip``);
2. the user has not chosen the noisy labels by calling ``optimizer.perturb``; and
3. it is no auxiliary term. ``mse_loss``, the cross-entropies and a ``CustomLoss`` are *primary*.
   Any other loss, such as ``l1_loss``, is auxiliary if a primary one takes the same level.

**Writing a policy.** Subclass ``LabelPolicy``, and give it a noise and a ``LossHistory``.

- ``noisy_loss(call, noise)`` returns the result of a call that gets noise. ``call.law(noise)`` is
  the law of its labels, ``call.on_noisy(target)`` its value on one draw, and ``call.expected()``
  its mean once ``call.noise`` is set. Early in a run, ``call.check(noise)`` and
  ``law.require_signal()`` refuse labels that do not suit the noise.
- ``clean_loss(call)`` returns that of any other call. Override ``loss`` to see both kinds.
- Rules 2 and 3 depend on calls that may come later. So set ``history.calls_perturb`` in
  ``perturb``, and hand the calls to ``rank_losses``, which returns those that should have stayed
  clean. Then repeat the evaluation, or take their noise back.
- To find a target that is also used outside its call, set ``uses`` to a ``TargetUses``, and report
  each noisy call to ``uses.perturbed``. The mode reports all other torch calls to it.
- While a loss is measured, ``perturb_stand_in`` has to hold the policy's ``perturb``.

A mode that also changes other torch calls subclasses ``LossInterceptor``, since a second mode would
double the cost of each call. Its ``__torch_function__`` prepares the arguments and hands them to
``dispatch``, and its ``run`` computes whatever is no known loss.
"""

import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ..noise import LabelNoise
from ..support.internals import is_checkpointed
from ..support.intrusions import weight_of_l1_loss
from .call import LossCall
from .classification import BinaryCrossEntropy, CrossEntropy, KlDivergence, LinearCrossEntropy
from .custom import CustomCall, custom_loss
from .regression import GaussianNll, Huber, SquaredError
from .reuse import TargetUses

# A new family of losses is listed here.
_FAMILIES: list[type[LossCall]] = [
    SquaredError,
    Huber,
    GaussianNll,
    CrossEntropy,
    LinearCrossEntropy,
    KlDivergence,
    BinaryCrossEntropy,
    CustomCall,
]
FAMILY_OF = {function: family for family in _FAMILIES for function in family.functions}
KNOWN_LOSSES = ", ".join("CustomLoss" if f is custom_loss else f.__name__ for f in FAMILY_OF)

STAYS_CLEAN = (
    "{} is taken for an auxiliary term, and gets no label noise, as the loss also has an mse_loss, "
    "a cross-entropy or a CustomLoss that does. To choose, use optimizer.perturb(target)."
)

# Set while a loss is being measured: `NoisyOptimizer.perturb` then hands its arguments to this
# function, and draws nothing.
perturb_stand_in: ContextVar[Callable[..., Tensor] | None] = ContextVar(
    "perturb_stand_in", default=None
)


def all_options(function: Any, kwargs: dict | None) -> dict:
    """The keyword arguments that a mode was given, and the one that torch leaves out."""
    if function is F.l1_loss and (weight := weight_of_l1_loss()) is not None:
        return {"weight": weight, **(kwargs or {})}
    return kwargs or {}


def as_call(function: Callable[..., Tensor], args: tuple, kwargs: dict) -> LossCall:
    """The ``LossCall`` for a known loss function, with its arguments as a mode receives them.
    It holds the ``input`` and the ``target``, and computes nothing yet."""
    call = FAMILY_OF[function](function, args, kwargs)
    call.original = function, args, kwargs
    return call


class LossHistory(Protocol):
    """What earlier evaluations have shown of the user's loss. Any object with these will do."""

    calls_perturb: bool  # the user chooses the noisy labels, so all others stay clean
    primary_levels: frozenset[str]  # of "std" and "flip", those that go to a primary loss


def gets_noise(call: LossCall, noise: LabelNoise, history: LossHistory) -> bool:
    """The three rules above, for a call that is trained on."""
    if history.calls_perturb or not getattr(noise, call.level_name):
        return False
    return call.is_primary or call.level_name not in history.primary_levels


def rank_losses(calls: Sequence[LossCall], history: LossHistory) -> list[LossCall]:
    """Note the primary losses among these noisy calls. Returns the calls that turn out to be
    auxiliary by that, with a warning for each."""
    levels = {call.level_name for call in calls if call.is_primary} - history.primary_levels
    history.primary_levels |= levels
    auxiliary = [call for call in calls if not call.is_primary and call.level_name in levels]
    for call in auxiliary:
        warnings.warn(STAYS_CLEAN.format(call.name), stacklevel=1)
    return auxiliary


class LabelPolicy:
    """What becomes of the labels of the known losses. Without a noise, they all stay clean."""

    # How the user gets a noisy loss out of activation checkpointing.
    checkpointing_advice = "Compute the loss outside the checkpointed part."

    def __init__(self, noise: LabelNoise | None = None, history: LossHistory | None = None) -> None:
        self.noise, self.history = noise, history
        self.uses: TargetUses | None = None

    def loss(self, call: LossCall) -> Tensor:
        """What the user's code gets for this call."""
        noise = self.noise_for(call) if call.is_trained_on else None
        if noise is None:
            return self.clean_loss(call)
        self.refuse_checkpointing()
        return self.noisy_loss(call, noise)

    def noise_for(self, call: LossCall) -> LabelNoise | None:
        """The noise for this call, or ``None``. Only a call that is trained on is asked about."""
        if self.noise is None or self.history is None:
            return None
        return self.noise if gets_noise(call, self.noise, self.history) else None

    def noisy_loss(self, call: LossCall, noise: LabelNoise) -> Tensor:
        """The result of a call that gets this ``noise``."""
        raise NotImplementedError

    def clean_loss(self, call: LossCall) -> Tensor:
        """The result of a call that gets no noise: that of the call as the user made it."""
        function, args, kwargs = call.original
        result = function(*args, **kwargs)
        if self.uses is not None:
            self.uses.follow(function, args, kwargs, result)
        return result

    def perturb(self, target: Tensor, classes: int | None, logits: Tensor | None) -> Tensor:
        """What ``optimizer.perturb`` returns while this is the ``perturb_stand_in``."""
        return target

    def refuse_checkpointing(self) -> None:
        """A checkpointed part runs again during backward, where no mode is active."""
        if is_checkpointed():
            raise RuntimeError(
                "The loss is computed inside activation checkpointing, which would recompute it "
                f"without noise, on the clean labels. {self.checkpointing_advice}"
            )

    def before_backward(self, ends_pass: bool) -> None:
        """Called while ``uses`` is set, before ``backward()``, which ends a pass, or ``grad``."""

    def after_compiled_call(self) -> None:
        """Called after a loss inside ``torch.compile``, where ``uses`` is told nothing."""


class LossInterceptor(TorchFunctionMode):
    """Hands each call of a known loss to the ``policy``. All other torch calls pass through.

    The policy is an attribute, and not a subclass, as compiled code is compiled again for each
    class of mode that it meets.
    """

    def __init__(self, policy: LabelPolicy) -> None:
        self.policy = policy

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in FAMILY_OF:
            if is_dynamo_compiling():
                return self._outside_compiled_code(func, args, kwargs)
            return self.policy.loss(as_call(func, args, all_options(func, kwargs)))
        # Every torch call of a training step comes by here.
        if is_dynamo_compiling() or self.policy.uses is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return self.dispatch(func, args, kwargs or {})

    @torch.compiler.disable
    def _outside_compiled_code(self, function: Any, args: tuple, kwargs: dict | None) -> Tensor:
        """Compiled code would take the count of draws for a constant, and recompile each step."""
        loss = self.dispatch(function, args, all_options(function, kwargs))
        self.policy.after_compiled_call()
        return loss

    def dispatch(self, function: Any, args: tuple, kwargs: dict) -> Any:
        """The result of any torch call, whose ``kwargs`` are those of ``all_options``."""
        policy = self.policy
        if function in FAMILY_OF:
            return policy.loss(as_call(function, args, kwargs))
        if policy.uses is None:
            return self.run(function, args, kwargs)
        name = getattr(function, "__name__", "")
        if name in ("backward", "grad"):
            policy.before_backward(ends_pass=name == "backward")
        result = self.run(function, args, kwargs)
        if policy.uses is not None:
            policy.uses.follow(function, args, kwargs, result)
        return result

    def run(self, function: Any, args: tuple, kwargs: dict) -> Any:
        """Compute a torch call that is no known loss."""
        return function(*args, **kwargs)
