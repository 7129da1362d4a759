"""Fit a sharp network, then go on with no noise, label noise, isotropic noise or the penalty."""

import copy
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from ..integrations.lightning import HessianTraceMonitor, ManifoldDistanceMonitor
from ..noise import IsotropicNoise, LabelNoise
from ..optim import TracePenalty
from .images import Images
from .training import History, Learner, Setting, Stage, seeded, train

LEARNING_RATE, BATCH_SIZE, FLIP, CLASSES = 0.2, 16, 0.18, 10
_FITTING_STEPS, _ISOTROPIC_STD = 3000, 0.01
_STEPS_PER_PASS = 24  # the distance's budget follows the run, so that a short demo stays short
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

    sgd, passes = partial(Stage, steps, LEARNING_RATE), max(steps // _STEPS_PER_PASS, 10)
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
        distance = ManifoldDistanceMonitor(max(length // 2, 1), max_iterations=passes)
        size = _ADAM_BATCH_SIZE if arm.penalty else BATCH_SIZE
        history = histories[name] = train(setting, name, arm, data.train, size, [trace, distance])
        seconds = history.seconds - trace.seconds - distance.seconds
        rows.append(_row(name, arm, history, seconds, data))
        if not arm.penalty:
            training += seconds
            tracing, descending = tracing + trace.seconds, descending + distance.seconds

    start = histories["no noise"].series["curvature/trace"].get(0, float("nan"))
    accuracy = _accuracy(fitted, data.train)
    print(f"\nAfter fitting: trace {start:.1f}, training accuracy {accuracy:.1%}\n")
    header = "", "steps", "seconds", "trace", "excess loss", "distance ", "train acc.", "test acc."
    for row in (header, *rows):
        print("{:18}{:>6}{:>9}{:>12}{:>13}{:>11}{:>11}{:>11}".format(*row))
    if any("*" in cell for row in rows for cell in row):
        print("\n* Not converged: the descent to the manifold ran out of its budget.")
    print(
        f"\nThe seconds leave out the monitors. In the three long runs, the trace added "
        f"{tracing / training:.1%} and the distance {descending / training:.0%}."
    )
    return _figure(histories)


def _row(name: str, arm: Learner, history: History, seconds: float, data: Images) -> list[str]:
    mark = " " if history.last("manifold/distance_converged") else "*"
    return [
        name,
        str(arm.stages[0].steps),
        f"{seconds:.1f}",
        f"{history.last('curvature/trace'):.1f} ± {history.last('curvature/trace_stderr'):.1f}",
        f"{history.last('manifold/excess_loss'):.2g}",
        f"{history.last('manifold/distance'):.2g}{mark}",
        *(f"{_accuracy(arm.net, part):.1%}" for part in (data.train, data.test)),
    ]


def _figure(histories: dict[str, History]) -> Figure:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = {
        "curvature/trace": ("Trace of the Hessian", "linear"),
        "manifold/distance": ("Distance (hollow: not converged)", "linear"),
        "manifold/excess_loss": ("Excess loss", "log"),
    }
    for ax, (key, (title, scale)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name, history in histories.items():
            (line,) = ax.plot(*history.curve(key), marker=".", label=name)
            for step, converged in history.series.get(f"{key}_converged", {}).items():
                if not converged:
                    ax.plot(step, history.series[key][step], "o", c=line.get_color(), mfc="white")
        ax.set(title=title, xlabel="steps after fitting", yscale=scale)
        ax.locator_params("x", nbins=5)
    figure.axes[0].set_ylim(bottom=0)
    figure.axes[0].legend()
    return figure
