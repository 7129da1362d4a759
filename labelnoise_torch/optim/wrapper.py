"""The optimizer that users hold."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..losses import perturb_stand_in
from ..noise import Noise
from ..support.randomness import resolve_seed
from .nesting import join_checkpoints_of_maker, run_in
from .passes import part_of_a_step
from .penalty import TracePenalty
from .perturbing import by_hand, noisy
from .record import with_record, without_record
from .run import NoisyRun
from .streams import default_seed
from .trainer import attach

# Some wrappers, such as schedule-free's, are optimizers in all but their base class.
_NEEDED = ("param_groups", "step", "zero_grad", "state_dict", "load_state_dict")
_STEPS_IN_A_MEASUREMENT = "A loss that is being measured must not step the optimizer."


def _inner_attribute(name: str) -> Any:
    """Loading a state replaces these on the inner optimizer, so an alias would go stale."""
    return property(
        lambda self: getattr(self._run.inner, name),
        lambda self, value: setattr(self._run.inner, name, value),
    )


def _unless_measured(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if perturb_stand_in.get() is not None:
        raise RuntimeError(_STEPS_IN_A_MEASUREMENT)
    return step(*args, **kwargs)


class NoisyOptimizer(torch.optim.Optimizer):
    """Any torch optimizer, with noise on the labels or the gradient, or a penalty on sharpness.

    The public methods and attributes of the inner optimizer work on the wrapper too.

    Args:
        optimizer: The optimizer that takes the steps.
        noise: ``LabelNoise``, ``IsotropicNoise``, ``CovarianceNoise``, or ``None`` for no noise.
        penalty: A ``TracePenalty``, with or without noise.
        module: The ``LightningModule``, whose ``training_step`` then gets the label noise and the
            penalty.
        seed: Fixes the noise and the penalty's probes. Without one they follow
            ``torch.manual_seed``. A checkpoint brings its own seed, unless one is given here:
            another one forks the run.

    >>> import labelnoise_torch as ln
    >>> model, x, y = torch.nn.Linear(4, 3), torch.eye(4), torch.tensor([0, 1, 2, 0])
    >>> sgd = torch.optim.SGD(model.parameters(), lr=0.5)
    >>> optimizer = ln.NoisyOptimizer(sgd, ln.LabelNoise(flip=0.2))
    >>> with optimizer.noisy():
    ...     loss = torch.nn.functional.cross_entropy(model(x), y)
    >>> loss.backward()
    >>> optimizer.step()
    >>> optimizer.slow_time
    0.25
    """

    # Of the private names, only these are forwarded. Another one would tell GradScaler that we
    # unscale gradients as a fused optimizer does.
    param_groups = _inner_attribute("param_groups")
    state = _inner_attribute("state")
    defaults = _inner_attribute("defaults")
    _optimizer_step_pre_hooks = _inner_attribute("_optimizer_step_pre_hooks")
    _optimizer_step_post_hooks = _inner_attribute("_optimizer_step_post_hooks")
    _optimizer_state_dict_pre_hooks = _inner_attribute("_optimizer_state_dict_pre_hooks")
    _optimizer_state_dict_post_hooks = _inner_attribute("_optimizer_state_dict_post_hooks")
    _optimizer_load_state_dict_pre_hooks = _inner_attribute("_optimizer_load_state_dict_pre_hooks")
    _optimizer_load_state_dict_post_hooks = _inner_attribute(
        "_optimizer_load_state_dict_post_hooks"
    )

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        noise: Noise | None = None,
        *,
        penalty: TracePenalty | None = None,
        module: torch.nn.Module | None = None,
        seed: int | None = None,
    ) -> None:
        if isinstance(optimizer, type) or not all(hasattr(optimizer, name) for name in _NEEDED):
            raise TypeError(
                "optimizer must be a torch optimizer, such as "
                f"torch.optim.SGD(model.parameters(), lr=0.1), got {type(optimizer).__name__}."
            )
        if run_in(optimizer) is not None:
            raise TypeError("optimizer has a NoisyOptimizer already. Assign to that one's .noise.")
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        first = default_seed(parameters) if seed is None else resolve_seed(seed)
        self._run = NoisyRun(optimizer, noise, penalty, first)
        self._run.keeps_seed = seed is not None
        join_checkpoints_of_maker(self._run)
        if module is not None:
            attach(module)
            self._run.is_attached = True

    @property
    def inner(self) -> torch.optim.Optimizer:
        """The wrapped optimizer. Step the wrapper, and not this: it would get no noise."""
        return self._run.inner

    @property
    def noise(self) -> Noise | None:
        """The noise of the next step. Assign to it for a schedule; ``None`` turns it off."""
        return self._run.current_noise()

    @noise.setter
    def noise(self, noise: Noise | None) -> None:
        # A monitor that replays training_step must not advance a schedule written there.
        if perturb_stand_in.get() is None:
            self._run.set_noise(noise)

    @property
    def penalty(self) -> TracePenalty | None:
        """The penalty of the next step. Assign to it for a schedule; ``None`` turns it off."""
        return self._run.current_penalty()

    @penalty.setter
    def penalty(self, penalty: TracePenalty | None) -> None:
        if perturb_stand_in.get() is None:
            self._run.set_penalty(penalty)

    @property
    def slow_time(self) -> float | None:
        """``Σ η²`` over the steps taken. ``None`` unless all were SGD steps with one rate."""
        return self._run.slow_time

    def noisy(self) -> AbstractContextManager[None]:
        """A context in which known losses get the label noise and the penalty.

        It is for plain loops and Fabric. For the penalty, run the model inside it too.
        """
        return noisy([self._run])

    @torch.compiler.disable
    def perturb(
        self, target: Tensor, num_classes: int | None = None, *, logits: Tensor | None = None
    ) -> Tensor:
        """Noisy labels, for a hand-written loss or for one loss among several.

        Once this has been used, no other loss is perturbed.

        Args:
            target: The clean labels, which are not changed. Those that are −100 get no noise.
            num_classes: Needed for class indices and for rows of class probabilities. Leave it out
                for binary labels and for regression.
            logits: The model's, if it masks classes. No flip then lands on one of those.
        """
        stand_in = perturb_stand_in.get()
        if stand_in is not None:
            return stand_in(target, num_classes, logits)
        return by_hand(self._run, target, num_classes, logits)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Add the noise, or check that it came through the labels, and take the step.

        Args:
            closure: Evaluates the loss again, as for any torch optimizer.
            kwargs: Go to the inner optimizer's ``step``.
        """
        if perturb_stand_in.get() is not None:
            raise RuntimeError(_STEPS_IN_A_MEASUREMENT)
        return self._run.step(closure, **kwargs)

    def zero_grad(self, set_to_none: bool | None = None, *args: Any, **kwargs: Any) -> None:
        """Clear the gradients.

        Args:
            set_to_none: Whether to drop them, or fill them with zeros. By default, as the inner
                optimizer does.
            args: Go to the inner optimizer.
            kwargs: Likewise.
        """
        if args:
            args = (set_to_none, *args)
        elif set_to_none is not None and self._run.takes_set_to_none:
            kwargs["set_to_none"] = set_to_none
        self._run.inner.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to the inner optimizer. They get the noise too.

        Args:
            param_group: The parameters under ``"params"``, with any options of their own.
        """
        self._run.inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The state of the inner optimizer, which can load it too, with ours inside."""
        state = self._run.inner.state_dict()
        return with_record(state, self._run.record()) if self._run.is_recorded else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of a wrapper or of a bare optimizer. On an error, nothing changes.

        Args:
            state_dict: What ``state_dict()`` returned.
        """
        is_usual = type(self._run.inner).__module__.startswith("torch.")
        if is_usual and not (state_dict.get("param_groups") and "state" in state_dict):
            raise ValueError(
                "This is not an optimizer's state: it needs the keys 'state' and 'param_groups', "
                f"and has {list(state_dict)}. Nothing was loaded."
            )
        state, record = without_record(state_dict)
        self._run.inner.load_state_dict(state)
        if record is not None:
            self._run.restore(record)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = getattr(self._run.inner, name)
        if part := part_of_a_step(self._run.inner, name):
            return partial(_unless_measured, getattr(self._run, part), found)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name.startswith("_") or hasattr(type(self), name)
        if is_ours or not hasattr(self._run.inner, name):
            super().__setattr__(name, value)
        else:
            setattr(self._run.inner, name, value)

    def __dir__(self) -> list[str]:
        inner = (name for name in dir(self._run.inner) if not name.startswith("_"))
        return sorted({*super().__dir__(), *inner})

    def __getstate__(self) -> dict[str, Any]:
        return {"_run": self._run}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        penalty = "" if self.penalty is None else f", penalty={self.penalty!r}"
        return f"NoisyOptimizer({self._run.inner!r}, {self.noise!r}{penalty})"
