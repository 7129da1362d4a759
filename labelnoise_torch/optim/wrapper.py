"""The optimizer that users hold, and its step.

``noisy()`` opens the context of ``label_noise.py``, in which losses get their noisy labels. Then
``step()`` does three things, in ``_descend``:

1. ``_finish_gradient`` confirms that the label noise and the penalty are in the gradient, or adds
   the gradient noise;
2. the inner optimizer steps;
3. ``run.advance()`` counts the step, from which the next labels are seeded.

The ``run`` holds all state of the wrapper. The functions after ``_finish_gradient`` serve closures,
SAM's two halves of a step, and distributed checkpoints.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ..losses import perturb_stand_in
from ..noise import LabelNoise, Noise, active, on_labels
from ..support.devices import is_sharded
from ..support.internals import version
from ..support.intrusions import calling_optimizers
from ..support.randomness import resolve_seed
from .gradients import OverwriteGuard, add_gradient_noise, local_part
from .label_noise import confirm_labels, noisy, perturb
from .penalty import TracePenalty
from .record import describe, with_record, without_record
from .run import NoisyRun, run_in
from .streams import default_seed
from .trainer import attach

# Some wrappers, such as schedule-free's, are optimizers in all but their base class.
_NEEDED = ("param_groups", "step", "zero_grad", "state_dict", "load_state_dict")
_STEPS_IN_A_MEASUREMENT = "A loss that is being measured must not step the optimizer."
_STEPPED_BEHIND_OUR_BACK = (
    "A step was taken on an optimizer inside NoisyOptimizer, or on a gradient that this computed "
    "itself, so its noise was missing or out of step. Call second_step() or step(closure) on the "
    "wrapper."
)
# The parts of a step, as optimizers of the SAM kind name them.
_ASCENTS = ("first_step", "ascent_step")
_DESCENTS = ("second_step", "descent_step", "third_step")


def _inner_attribute(name: str) -> Any:
    """Loading a state replaces these on the inner optimizer, so an alias would go stale."""
    return property(
        lambda self: getattr(self._run.inner, name),
        lambda self, value: setattr(self._run.inner, name, value),
    )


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
        run = self._run = NoisyRun(optimizer, first)
        run.keeps_seed = seed is not None
        run.set_noise(noise)
        run.set_penalty(penalty)
        run.initial_noise, run.initial_penalty = describe(noise), describe(penalty)
        _join_checkpoints_of_maker(run)
        if module is not None:
            attach(module)
            run.is_attached = True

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
        """The penalty of the next step. Assign to it for a schedule; ``None`` turns it off.

        One that is turned on inside ``training_step`` starts a step later.
        """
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
        return perturb(self._run, target, num_classes, logits)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Add the noise, or check that it came through the labels, and take the step.

        Args:
            closure: Evaluates the loss again, as for any torch optimizer.
            kwargs: Go to the inner optimizer's ``step``.
        """
        if perturb_stand_in.get() is not None:
            raise RuntimeError(_STEPS_IN_A_MEASUREMENT)
        run = self._run
        closure = closure or getattr(run.inner, "forward_backward_func", None)  # GSAM keeps its own
        if closure is not None:
            return _step_with_closure(run, closure, kwargs)
        if not run.labels.reached and _is_dummy_step(run):
            return run.inner.step(**kwargs)
        return _descend(run, run.inner.step, **kwargs)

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
        if name in _ASCENTS or (name == "second_step" and hasattr(self._run.inner, "third_step")):
            return partial(_unless_measured, _ascend, self._run, found)
        if name in _DESCENTS:
            return partial(_unless_measured, _descend, self._run, found)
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
        # Only a subclass keeps attributes. What others hang on an optimizer may not pickle, and
        # torch's own leave it behind too. Nor is a scheduler's `step` kept, or a proxy's state.
        is_subclass = type(self) is not NoisyOptimizer and "_run" in vars(self)
        own = vars(self) if is_subclass else {}
        kept = {name: value for name, value in own.items() if not hasattr(NoisyOptimizer, name)}
        return {**kept, "_run": self._run.pickled()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _run=NoisyRun.unpickled(state["_run"]))

    def __copy__(self) -> Self:
        """A shallow copy shares the run: with counters of its own it would repeat the noise."""
        copy = object.__new__(type(self))
        vars(copy).update(self.__getstate__(), _run=self._run)
        return copy

    def __repr__(self) -> str:
        penalty = "" if self.penalty is None else f", penalty={self.penalty!r}"
        return f"NoisyOptimizer({self._run.inner!r}, {self.noise!r}{penalty})"


def _descend(run: NoisyRun, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Finish the gradient, take the inner optimizer's step, which is ``method``, and count it."""
    if run.is_torchs_own:
        _finish_gradient(run, None)
        result = method(*args, **kwargs)
    else:  # it may replace the gradient, or compute one of its own
        with ExitStack() as until_stepped:
            _finish_gradient(run, until_stepped)
            was_skipped = active(run.noise) and _last_with_gradient(run) is None
            result = method(*args, **kwargs)
        if was_skipped and _last_with_gradient(run) is not None:
            warnings.warn(_STEPPED_BEHIND_OUR_BACK, stacklevel=1)
    run.advance()
    return result


def _finish_gradient(run: NoisyRun, until_stepped: ExitStack | None) -> None:
    """Confirm the penalty and the label noise, or add the gradient noise. For an optimizer that is
    not torch's own, ``until_stepped`` takes the guard that has to last through its step."""
    noise = run.current_noise()
    if run.penalty is not None:
        _confirm_penalty(run)
    if noise is None or not active(noise) or (weight := _last_with_gradient(run)) is None:
        return  # without a gradient, the batch was skipped
    run.streams.moved_weight = weight
    if isinstance(noise, LabelNoise):
        confirm_labels(run, noise)
        return
    run.agree_on_seed()
    add_gradient_noise(noise, run.inner, run.trainable(), run.streams)
    if until_stepped is not None and not run.has_added_noise:
        until_stepped.enter_context(OverwriteGuard(run.trainable(), type(run.inner).__name__))
        until_stepped.push(partial(_note_added_noise, run))


def _note_added_noise(run: NoisyRun, error: type[BaseException] | None, *_: Any) -> None:
    run.has_added_noise = error is None


def _confirm_penalty(run: NoisyRun) -> None:
    if (penalty := run.due_penalty) and _last_with_gradient(run) is not None:
        run.penalised.confirm(penalty)


def _last_with_gradient(run: NoisyRun) -> Tensor | None:
    for group in reversed(run.inner.param_groups):
        for parameter in reversed(group["params"]):
            if parameter.grad is not None:
                return parameter
    return None


def _step_with_closure(run: NoisyRun, closure: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
    """A line search calls the closure several times, and must see the same labels each time. SAM
    calls it after clearing the gradient of a first pass, and must see the labels of that pass."""
    streams = run.streams
    first_label, first_probe = streams.label_draws, streams.probe_draws
    gradients = _gradient_versions(run) if first_label else None

    def noisy_closure() -> Any:
        nonlocal first_label, gradients
        if gradients is not None and gradients != _gradient_versions(run):
            streams.repeat_pass()
            first_label = 0
        streams.label_draws, streams.probe_draws = first_label, first_probe
        streams.first_pass = gradients = None
        loss = closure()
        _finish_gradient(run, until_stepped)
        return loss

    with nullcontext() if run.is_torchs_own else ExitStack() as until_stepped:
        if until_stepped and _may_be_refused(run) and hasattr(run.inner, "first_step"):
            until_stepped.enter_context(_undone_on_error(run.trainable()))
        loss = run.inner.step(noisy_closure, **kwargs)
    run.advance()
    return loss


def _gradient_versions(run: NoisyRun) -> list[object]:
    """These change when a gradient is cleared, and reading them waits for no device."""
    return [None if p.grad is None else version(p.grad) for p in run.trainable()]


def _may_be_refused(run: NoisyRun) -> bool:
    """Whether this step asks for label noise or a penalty that has never been seen to work."""
    if run.due_penalty and not run.penalised.has_ever_reached:
        return True
    return bool(on_labels(run.noise)) and not run.labels.has_ever_reached


@contextmanager
def _undone_on_error(parameters: list[Tensor]) -> Iterator[None]:
    """SAM has moved the weights by the time that its closure shows the noise to be missing."""
    copies = {p: p.detach().to("cpu", copy=True) for p in parameters if not is_sharded(p)}
    try:
        yield
    except Exception:
        for parameter, copy in copies.items():
            parameter.data.copy_(copy)
        raise


def _ascend(run: NoisyRun, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The first half of a step of SAM. The pass that follows gets the same labels."""
    if (noise := on_labels(run.current_noise())) and _last_with_gradient(run) is not None:
        confirm_labels(run, noise)
    _confirm_penalty(run)
    if run.has_ascended and method.__name__ in _ASCENTS and active(run.noise):
        warnings.warn(_STEPPED_BEHIND_OUR_BACK, stacklevel=1)
        run.advance()  # or every second pass would get the same labels
    run.has_ascended = True
    run.streams.repeat_pass()
    return method(*args, **kwargs)


def _unless_measured(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if perturb_stand_in.get() is not None:
        raise RuntimeError(_STEPS_IN_A_MEASUREMENT)
    return step(*args, **kwargs)


def _is_dummy_step(run: NoisyRun) -> bool:
    """``torch.distributed.checkpoint`` makes an empty state exist by a step at rate zero, on
    gradients of zero. The first step of a warm-up has real ones."""
    groups = run.inner.param_groups
    if run.penalised.reached or getattr(run.inner, "state", None):
        return False
    rates = [group.get("lr", 1.0) for group in groups]
    would_wait = any(isinstance(rate, Tensor) and not rate.is_cpu for rate in rates)
    if (would_wait and not is_sharded(groups[0]["params"][0])) or any(rates):
        return False
    gradients = [p.grad for p in run.trainable() if p.grad is not None]
    return not any(local_part(gradient).any() for gradient in gradients)


def _join_checkpoints_of_maker(run: NoisyRun) -> None:
    """SAM and ZeRO build the optimizer inside them, and save their state without asking it."""
    makers = calling_optimizers(["__init__"])
    maker = next((each for each in makers if "defaults" in vars(each)), None)
    if maker is None:
        return

    def load(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
        state, record = without_record(saved)
        if record is not None:
            run.restore(record)
        return state

    maker.register_state_dict_post_hook(lambda _, state: with_record(state, run.record()))
    maker.register_load_state_dict_pre_hook(load)
