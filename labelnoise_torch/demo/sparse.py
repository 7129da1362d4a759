"""Label noise finds the sparse solution of an underdetermined problem, as its limit predicts."""

from matplotlib.figure import Figure

from ..integrations.lightning import HessianTraceMonitor, LimitMonitor
from ..noise import LabelNoise
from ..problems import OLM
from .training import Learner, Setting, Stage, train

# The share of the steps, the learning rate and the noise. Lowering the noise removes its bias.
_STAGES = ((0.5, 0.0015, 6.0), (0.35, 0.004, 1.5), (0.08, 0.004, 0.4), (0.07, 0.004, 0.0))


def run(setting: Setting, steps: int) -> Figure:
    problem = OLM(28, 50, 3, distribution="rademacher", seed=setting.seed)
    model, interval = problem.model(), max(steps // 20, 1)
    stages = [
        Stage(max(round(share * steps), 1), lr, LabelNoise(std)) for share, lr, std in _STAGES
    ]
    data = problem.inputs, problem.targets
    monitors = [HessianTraceMonitor(interval, data=data), LimitMonitor(interval, data=data)]
    learner = Learner(model, problem.criterion, stages, setting.seed)
    history = train(setting, "label noise", learner, data, 1, monitors)

    found = {
        "gradient flow": problem.weights(problem.project(problem.objective().point())),
        "label-noise SGD": model.weights().detach(),
        "linear program": problem.sparse_solution(),
    }
    print(f"\n{'':18}{'relative error':>15}")
    for name, weights in found.items():
        print(f"{name:18}{(weights - problem.truth).norm() / problem.truth.norm():>15.1%}")
    measured, predicted = history.last("curvature/trace"), history.last("limit/trace")
    print(f"\nTrace: {measured:.1f} measured, {predicted:.1f} predicted")

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    traces, entries = figure.subplots(1, 2)
    traces.plot(*history.curve("curvature/trace"), "o", label="measured")
    traces.plot(*history.curve("limit/trace"), label="predicted by the limit")
    traces.set(title="Trace of the Hessian", xlabel="step", yscale="log")
    entries.stem(problem.truth, linefmt="0.7", markerfmt=" ", basefmt="0.7", label="truth")
    entries.plot(found["label-noise SGD"], "o", markersize=4, label="label-noise SGD")
    entries.plot(found["gradient flow"], "x", markersize=4, label="gradient flow")
    entries.set(title="Weights", xlabel="coordinate")
    traces.legend()
    entries.legend()
    return figure
