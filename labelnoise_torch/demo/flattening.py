"""Fit a sharp network, then go on with no noise, label noise, isotropic noise or the penalty."""

import copy
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from ..curvature import hessian_trace
from ..integrations.lightning import HessianTraceMonitor, LimitMonitor, ManifoldDistanceMonitor
from ..noise import IsotropicNoise, LabelNoise
from ..objective import Objective
from ..optim import TracePenalty
from .images import Images
from .training import History, Learner, Setting, Stage, seeded, train

LEARNING_RATE, BATCH_SIZE, FLIP, CLASSES = 0.2, 16, 0.18, 10
_FITTING_STEPS, _ISOTROPIC_STD = 3000, 0.01
_DISTANCE_EXAMPLES = 100  # the same in all runs, so that their distances compare
# The penalty needs no small batches, and no SGD. It gets one step for so many of the others'.
_ADAM_RATE, _ADAM_BATCH_SIZE, _STRENGTH, _STEPS_PER_ADAM_STEP = 0.01, 64, 0.005, 30


def sharp_network(inputs: int) -> nn.Module:
    """Hidden weights six times the usual size lead to a sharp minimiser."""
    hidden = [nn.Linear(inputs, 128), nn.Linear(128, 128)]
    for layer in hidden:
        layer.weight.data *= 6
    return nn.Sequential(hidden[0], nn.ReLU(), hidden[1], nn.ReLU(), nn.Linear(128, CLASSES))


@torch.no_grad()
def _accuracy(net: nn.Module, data: tuple[Tensor, Tensor]) -> float:
    return (net(data[0]).argmax(1) == data[1]).float().mean().item()


def run(setting: Setting, data: Images, steps: int) -> Figure:
    # Label smoothing is the expected loss under label noise, so all runs share one manifold.
    smoothed = nn.CrossEntropyLoss(label_smoothing=FLIP * CLASSES / (CLASSES - 1))
    fitted = seeded(lambda: sharp_network(data.train[0].shape[1]), setting.seed)
    fitting = Stage(min(_FITTING_STEPS, 10 * steps), LEARNING_RATE, None)
    train(
        setting,
        "fitting",
        Learner(fitted, smoothed, [fitting], setting.seed),
        data.train,
        BATCH_SIZE,
    )

    def learner(criterion: nn.Module, stage: Stage, *options: Any) -> Learner:
        return Learner(copy.deepcopy(fitted), criterion, [stage], setting.seed, *options)

    sgd = partial(Stage, steps, LEARNING_RATE)
    adam = Stage(max(steps // _STEPS_PER_ADAM_STEP, 1), _ADAM_RATE, None)
    arms = {
        "no noise": learner(smoothed, sgd(None)),
        "label noise": learner(nn.CrossEntropyLoss(), sgd(LabelNoise(flip=FLIP))),
        "isotropic noise": learner(smoothed, sgd(IsotropicNoise(_ISOTROPIC_STD))),
        "Adam with penalty": learner(smoothed, adam, torch.optim.Adam, TracePenalty(_STRENGTH)),
    }
    rows, histories, training, tracing, descending = [], {}, 0.0, 0.0, 0.0
    for name, arm in arms.items():
        length = arm.stages[0].steps
        trace = HessianTraceMonitor(max(length // 16, 1))
        distance = ManifoldDistanceMonitor(max(length // 4, 1), examples=_DISTANCE_EXAMPLES)
        size = _ADAM_BATCH_SIZE if arm.penalty else BATCH_SIZE
        monitors: list[Any] = [trace, distance]
        if isinstance(arm.stages[0].noise, LabelNoise):
            # The demo's loader is one long draw, so the data is given.
            monitors.append(ahead := LimitMonitor(max(length // 16, 1), data=data.train))
        history = histories[name] = train(setting, name, arm, data.train, size, monitors)
        seconds = history.seconds - sum(monitor.seconds for monitor in monitors)
        rows.append(_row(name, arm, history, seconds, data))
        if not arm.penalty:
            training += seconds
            tracing, descending = tracing + trace.seconds, descending + distance.seconds

    start = histories["no noise"].series["curvature/trace"].get(0, float("nan"))
    predicted = histories["label noise"].last("forecast/trace")
    accuracy = _accuracy(fitted, data.train)
    print(f"\nAfter fitting: trace {start:.1f}, training accuracy {accuracy:.1%}\n")
    header = "", "steps", "seconds", "logged trace", "exact", "distance", "train acc.", "test acc."
    for row in (header, *rows):
        print("{:18}{:>6}{:>9}{:>15}{:>8}{:>10}{:>12}{:>11}".format(*row))
    print(
        f"\nThe exact trace is computed afterwards, on all the training data. The distance is that"
        f"\nof {_DISTANCE_EXAMPLES} examples, and would be larger on more."
        f"\nThe seconds leave out the monitors. In the three long runs, the trace added "
        f"{tracing / training:.1%} and the distance {descending / training:.0%}."
        f"\nThe forecast for label noise ends at a trace of {predicted:.1f}. It took "
        f"{ahead.seconds:.1f} seconds."
    )
    return _figure(histories)


def _row(name: str, arm: Learner, history: History, seconds: float, data: Images) -> list[str]:
    objective = Objective(arm.net, data.train, criterion=arm.criterion).under(arm.stages[0].noise)
    return [
        name,
        str(arm.stages[0].steps),
        f"{seconds:.1f}",
        f"{history.last('curvature/trace'):.2f} ± {history.last('curvature/trace_stderr'):.2f}",
        f"{hessian_trace(objective, rtol=0, probes=CLASSES, seed=0).value:.2f}",
        f"{history.last('manifold/distance'):.2g}",
        *(f"{_accuracy(arm.net, part):.1%}" for part in (data.train, data.test)),
    ]


def _figure(histories: dict[str, History]) -> Figure:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = {
        "curvature/trace": ("Trace of the Hessian", "linear"),
        "manifold/distance": (f"Distance, on {_DISTANCE_EXAMPLES} examples", "linear"),
        "manifold/excess_loss": ("Excess loss", "log"),
    }
    for ax, (key, (title, scale)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name, history in histories.items():
            ax.plot(*history.curve(key), marker=".", label=name)
        ax.set(title=title, xlabel="steps after fitting", yscale=scale)
        ax.locator_params("x", nbins=5)
    forecast = histories["label noise"].curve("forecast/trace")
    figure.axes[0].plot(*forecast, "k--", linewidth=1, label="forecast for label noise")
    figure.axes[0].set_ylim(bottom=0)
    figure.axes[0].legend()
    return figure
