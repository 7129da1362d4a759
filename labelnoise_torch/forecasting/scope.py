"""What a forecast can follow. Any other optimizer, noise or loss is refused here, by name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..manifold import AssumptionError
from ..noise import LabelNoise, Noise
from ..objective import REENTRANT, BatchLoss, ObjectiveSpec, PointLoss, own_noise
from ..optim import is_sgd


def require_followable(
    optimizer: torch.optim.Optimizer, noise: Noise | None, measured: Sequence[Tensor]
) -> None:
    """For the optimizer that steps, and the parameters of the objective."""
    if not is_sgd(optimizer):
        raise AssumptionError(
            f"A forecast follows SGD, and not {type(optimizer).__name__}. For Adam, AdamW or "
            "RMSprop on a smooth model that fits its data, use LimitingDiffusion."
        )
    if not isinstance(noise, LabelNoise | None):
        raise AssumptionError(
            f"A forecast follows LabelNoise, and not {type(noise).__name__}. For that, on a smooth "
            "model that fits its data, use LimitingDiffusion."
        )
    own = set(map(id, measured))
    trained = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
    if others := sum(id(p) not in own for p in trained):
        raise AssumptionError(
            f"The optimizer also trains {others} parameter(s) that the Objective holds fixed. "
            "Pass them all as its parameters=."
        )


@dataclass(frozen=True)
class TrainingLoss:
    """The loss as training runs it, with its dropout on."""

    spec: ObjectiveSpec
    used: set[int]  # the parameters that it depends on
    is_random: bool  # an example's loss differs from one step to the next
    is_reentrant: bool


def training_loss(spec: ObjectiveSpec, training: frozenset[nn.Module], x: Tensor) -> TrainingLoss:
    """``training`` are the modules that the run has in train mode."""
    if spec.weight_fn is not None:
        raise AssumptionError(
            "A forecast weighs all batches alike, as SGD does. Pass an Objective without weight_fn."
        )
    with spec.at(x) as loss:  # the checks of the loss run here, without dropout
        is_measured_on_batches = loss.holds_everywhere(lambda batch: batch.has_batch_statistics)
        loss.release()
    trained = replace(spec, state=spec.state.as_in_training(training))
    with trained.alone_at(x) as loss:
        batch = loss.first()
        assert batch is not None
        _require_known_noise(batch, spec.noise)
        if batch.has_batch_statistics and not is_measured_on_batches:
            raise AssumptionError(
                "A forecast has no running statistics for the weights that it predicts. Pass "
                "batch_statistics=True, or call eval() on the norm layers if training does."
            )
        _require_no_state(loss)
        is_reentrant = REENTRANT in batch.graph.kinds
        used = range(len(loss.leaves)) if is_reentrant else batch.graph.parameter_at.values()
    is_random = own_noise(spec.on(spec.batches), x, training) is not None
    return TrainingLoss(trained, set(used), is_random, is_reentrant)


def _require_known_noise(batch: BatchLoss, noise: LabelNoise | None) -> None:
    calls = batch.convex_calls
    noisy = [call for call in batch.calls if call.noise is not None]
    is_curved = any(each is not None and each.requires_grad for each in batch.sensitivities)
    is_plain = all(call in calls and call.is_canonical for call in noisy)
    if not (batch.calls and calls) or is_curved or not is_plain:
        raise AssumptionError(
            "A forecast needs known losses, such as cross_entropy or mse_loss, that are added up "
            "with fixed weights. Other terms may be added to them. Write your own as a CustomLoss."
        )
    if noise is not None and not noisy:
        raise AssumptionError(
            f"The size of the label noise is not known, as {noise} reaches no known loss. If you "
            "call perturb(), mask or scale the target first, and perturb it last."
        )
    for call in noisy:
        if call.shares_labels:
            raise AssumptionError(
                "A forecast takes the noise of two losses to be independent, but these get the "
                "same draw. Call perturb() once for each, or join them in one CustomLoss."
            )
        if call.irregularity or call.ideal().isnan().any():
            raise AssumptionError(call.irregularity or f"{call.name} has no regular minimum.")


def _require_no_state(loss: PointLoss) -> None:
    """Each stride starts from the model's present buffers. Running statistics do no harm there, as
    train mode does not read them."""
    if loss.checks.writes_weights:
        raise AssumptionError(
            "A forecast cannot follow a layer that writes to its own weights, as an Embedding with "
            "max_norm does. Train without that."
        )
    for module, name in loss.isolation.written_buffers():
        if module not in loss.state.statistics:
            raise AssumptionError(
                f"A forecast cannot follow the buffer {name!r} of a {type(module).__name__}, which "
                "changes as the model trains. Train without that layer."
            )
