"""Fit a sharp network, then go on with no noise, label noise and isotropic noise."""

import copy

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from ..integrations.callbacks import HessianTraceMonitor, ManifoldDistanceMonitor
from ..noise import IsotropicNoise, LabelNoise
from .images import Images
from .training import History, Learner, Setting, Stage, seeded, train

LEARNING_RATE, BATCH_SIZE, FLIP, CLASSES = 0.2, 16, 0.18, 10
_FITTING_STEPS, _ISOTROPIC_STD = 3000, 0.01
_STEPS_PER_PASS = 24  # the distance's budget follows the run, so that a short demo stays short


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

    passes = max(steps // _STEPS_PER_PASS, 10)
    rows, histories, tracing, descending = [], {}, 0.0, 0.0
    for name, criterion, noise in [
        ("no noise", smoothed, None),
        ("label noise", nn.CrossEntropyLoss(), LabelNoise(flip=FLIP)),
        ("isotropic noise", smoothed, IsotropicNoise(_ISOTROPIC_STD)),
    ]:
        net = copy.deepcopy(fitted)
        monitors = [
            HessianTraceMonitor(max(steps // 16, 1)),
            ManifoldDistanceMonitor(max(steps // 2, 1), max_iterations=passes),
        ]
        learner = Learner(net, criterion, [Stage(steps, LEARNING_RATE, noise)], setting.seed)
        history = histories[name] = train(setting, name, learner, data.train, BATCH_SIZE, monitors)
        tracing, descending = tracing + monitors[0].seconds, descending + monitors[1].seconds
        rows.append(_row(name, history, _accuracy(net, data.train), _accuracy(net, data.test)))

    start = histories["no noise"].series["curvature/trace"].get(0, float("nan"))
    accuracy = _accuracy(fitted, data.train)
    print(f"\nAfter fitting: trace {start:.1f}, training accuracy {accuracy:.1%}\n")
    print(
        f"{'':16}{'trace':>14}{'distance':>12}{'train acc.':>12}{'test acc.':>12}", *rows, sep="\n"
    )
    if any("*" in row for row in rows):
        print("\n* Not converged: the descent to the manifold ran out of its budget.")
    training = sum(history.seconds for history in histories.values()) - tracing - descending
    print(
        f"\nBeyond the training time, the trace took {tracing / training:.1%} "
        f"and the distance {descending / training:.0%}."
    )
    return _figure(histories)


def _row(name: str, history: History, train_accuracy: float, test_accuracy: float) -> str:
    trace = f"{history.last('curvature/trace'):.1f} ± {history.last('curvature/trace_stderr'):.1f}"
    mark = " " if history.last("manifold/distance_converged") else "*"
    distance = f"{history.last('manifold/distance'):.2g}{mark}"
    return f"{name:16}{trace:>14}{distance:>12}{train_accuracy:>12.1%}{test_accuracy:>12.1%}"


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
