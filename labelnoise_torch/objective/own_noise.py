"""The noise that a model adds to training by itself, which a measurement turns off."""

from dataclasses import replace

from torch import Tensor, nn

from ..support.memory import raise_if_out_of_memory
from .modes import torch_norms
from .recorder import BATCH_NORM
from .spec import ObjectiveSpec

# Two evaluations of one loss agree to this in float32, whichever kernels they use.
_SAME_RTOL = 1e-5
_RANDOM = "dropout or another random layer"


def own_noise(
    objective: ObjectiveSpec, x: Tensor, training: frozenset[nn.Module] | None = None
) -> str | None:
    """In words, what shows on the first batch with these modules in train mode. By default they
    are those that are in train mode now."""
    state = objective.state
    training = state.in_train_mode if training is None else training
    trial = replace(objective.under(None), state=state.in_modes(training))
    try:
        with trial.alone_at(x) as loss:
            index, batch = next(loss.batches(), (0, None))
            if batch is None:
                return None
            # The number of a batch seeds its draws.
            first = loss.evaluate(batch, index)
            found, value = set(first.own_noises), first.value.item()
            del first
            if abs(loss.evaluate(batch, index + 1).value.item() - value) > _SAME_RTOL * abs(value):
                found = found or {_RANDOM}
    except (ValueError, RuntimeError) as error:  # as batch norm raises on a single example
        raise_if_out_of_memory(error)
        found = {BATCH_NORM} if torch_norms(training) else set()
    if not found:
        return None
    return (
        f"In train mode the model has {' and '.join(sorted(found))}, which brings a noise that the "
        "limit leaves out. Train without it. If training runs in eval mode, call model.eval()."
    )
