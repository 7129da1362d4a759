"""The monitors at their defaults, against a truth that is computed offline on all the data."""

import argparse
import copy
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import common
import lightning as L
import networks
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib import pyplot
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import labelnoise_torch as ln
from labelnoise_torch.demo import flattening, images
from labelnoise_torch.demo.training import History
from labelnoise_torch.manifold import DISTANCES

TRACE, DISTANCE = "curvature/trace", "manifold/distance"
RELATIVE = "curvature/relative_trace"
TOKENS = 32  # in one text


@dataclass(frozen=True)
class Setup:
    build: Callable[[], nn.Module]
    optimizer: Callable[[Any], torch.optim.Optimizer]
    examples: int
    batch_size: int
    steps: int
    flips: tuple[float, ...]  # one run for each
    truth_probes: int
    is_trace_alone: bool = False


def cnn_with_dropout() -> nn.Module:
    *body, head = networks.cnn(norm=nn.BatchNorm2d)
    return nn.Sequential(*body, nn.Dropout(0.2), head)


def lora() -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return get_peft_model(model, LoraConfig(r=8, fan_in_fan_out=True, task_type="CAUSAL_LM"))


def sgd(lr: float, momentum: float = 0.0) -> Callable[[Any], torch.optim.Optimizer]:
    return lambda weights: torch.optim.SGD(weights, lr, momentum)


def adamw(lr: float) -> Callable[[Any], torch.optim.Optimizer]:
    return lambda weights: torch.optim.AdamW(weights, lr)


SETUPS = {
    "demo": Setup(lambda: flattening.sharp_network(64), sgd(0.2), 300, 16, 5000, (0.18,), 16),
    "mlp": Setup(
        lambda: networks.mlp(784, 128, 64, 10, activation=nn.ReLU),
        *(sgd(0.1), 10_000, 64, 15_000, (0, 0.1), 16),
    ),
    "cnn": Setup(cnn_with_dropout, sgd(0.02, 0.9), 10_000, 64, 6000, (0, 0.1), 2),
    "transformer": Setup(
        lambda: networks.VisionTransformer(48), adamw(2e-3), 10_000, 64, 8000, (0, 0.1), 2
    ),
    "resnet18": Setup(networks.resnet18, sgd(0.02, 0.9), 4096, 32, 1500, (0.1,), 1, True),
    "lora": Setup(lora, adamw(1e-3), 256, 4, 300, (0.02,), 1, True),
}


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, setup: Setup, noise: ln.LabelNoise | None) -> None:
        super().__init__()
        self.net, self.run_setup, self.noise = net, setup, noise

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        inner = self.run_setup.optimizer(self.parameters())
        return ln.NoisyOptimizer(inner, self.noise, module=self, seed=0)


class Weights:
    """Keeps the trained weights at each step that has a point, or may get one that has waited."""

    def __init__(self, net: nn.Module, steps: int) -> None:
        self.net, self.interval, self.at = net, max(steps // 4, 10), {}
        self.keep(0, is_logged=True)

    def keep(self, step: int, is_logged: bool) -> None:
        if is_logged or step % self.interval == 0:
            trained = [p for p in self.net.parameters() if p.requires_grad]
            self.at[step] = nn.utils.parameters_to_vector(trained).detach()


def fit(
    args: argparse.Namespace, setup: Setup, net: nn.Module, data: Any, noise: Any, monitors: list
) -> tuple[dict, Weights]:
    history, weights = History(), Weights(net, setup.steps)

    def keep(trainer: L.Trainer, *_: Any) -> None:
        weights.keep(trainer.global_step, trainer.global_step in history.series[TRACE])

    keeper = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=keep, on_train_end=keep)
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            accelerator=args.device,
            devices=1,
            logger=[TensorBoardLogger(folder), history],
            callbacks=[*monitors, keeper],
            max_steps=setup.steps,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(
            Classifier(net, setup, noise),
            DataLoader(TensorDataset(*data), setup.batch_size, shuffle=True),
        )
    return history.series, weights


def fine_tune(
    args: argparse.Namespace, setup: Setup, net: nn.Module, data: Any, noise: Any, monitors: list
) -> tuple[dict, Weights]:
    import transformers as hf

    history, weights = History(), Weights(net, setup.steps)

    class Keeper(hf.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            steps = [row["step"] for row in state.log_history if TRACE in row]
            weights.keep(state.global_step, state.global_step in steps)

    with tempfile.TemporaryDirectory() as folder:
        options = hf.TrainingArguments(
            folder,
            max_steps=setup.steps,
            per_device_train_batch_size=setup.batch_size,
            learning_rate=1e-3,
            save_strategy="no",
            use_cpu=args.device == "cpu",
            seed=args.seed,
        )
        texts = [{"input_ids": row, "labels": row} for row in data[0].cpu()]
        trainer = hf.Trainer(net, options, train_dataset=texts, callbacks=[Keeper()])
        ln.attach(trainer, noise, monitors=monitors)
        trainer.train()
    for row in trainer.state.log_history:
        history.log_metrics(row, row["step"])
    return history.series, weights


def data_of(args: argparse.Namespace, name: str, setup: Setup) -> tuple[Tensor, Tensor]:
    if name == "demo":
        return images.load("digits", args.data_dir, 0).train
    if name != "lora":
        return common.images(args, setup.examples)
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = tokenizer("\n".join(topics.values()), verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, TOKENS, TOKENS)[: setup.examples]
    return rows, rows


def loss_of(net: nn.Module, batch: list[Tensor]) -> Tensor:
    if batch[0].is_floating_point():
        return F.cross_entropy(net(batch[0]), batch[1])
    # As the Trainer does, it divides by all the tokens, though the first is never predicted.
    return net(batch[0], labels=batch[1], num_items_in_batch=batch[1].numel()).loss


def by_gradient_flow(
    net: nn.Module, start: Tensor, batches: list, flip: float, steps: int
) -> tuple[float, float]:
    """The distance that small steps cover, and the share of the excess loss that they leave.

    Once the stiff directions have settled, momentum lengthens the steps along the flat ones.
    """
    net = copy.deepcopy(net).double().eval()
    for module in net.modules():
        module.training = isinstance(module, nn.BatchNorm2d)
    weights = list(net.parameters())
    nn.utils.vector_to_parameters(start.double(), weights)
    targets = [
        torch.where(F.one_hot(y, 10) > 0, 1 - flip, torch.tensor(flip / 9).double())
        for _, y in batches
    ]
    examples, optimizer, first = sum(map(len, targets)), torch.optim.SGD(weights, 1.0), None
    objective = ln.Objective(net, batches, criterion=F.cross_entropy)
    for step in range(steps):
        if step % 500 == 0:
            top = ln.top_eigenvalues(objective.under(ln.LabelNoise(flip=flip)), rtol=0.1, seed=0)
            rate = (0.5 if step else 0.1) / top.values.item()
            optimizer.param_groups[0].update(lr=rate, momentum=0.95 if step >= 1000 else 0.0)
        excess = sum(
            F.kl_div(net(x.double()).log_softmax(1), target, reduction="sum") / examples
            for (x, _), target in zip(batches, targets, strict=True)
        )
        first = first or excess.item()
        if excess < 1e-5 * first:
            break
        optimizer.zero_grad()
        excess.backward()
        optimizer.step()
    return (nn.utils.parameters_to_vector(weights) - start).norm().item(), excess.item() / first


def measure(args: argparse.Namespace, name: str, setup: Setup, flip: float) -> dict:
    torch.manual_seed(args.seed)
    net, data = setup.build().to(args.device), data_of(args, name, setup)
    noise, descents = ln.LabelNoise(flip=flip) if flip else None, {}
    kinds = [ln.HessianTraceMonitor, ln.ManifoldDistanceMonitor, ln.SpectrumMonitor]
    monitors = [kind() for kind in kinds[: 1 if setup.is_trace_alone else 3]]

    def recorded(objective: Any, x: Tensor, *more: Any, descend: Any = DISTANCES["descent"]) -> Any:
        """No key tells which examples a distance is for."""
        found = descend(objective, x, *more)
        descents[found.value] = x, [tuple(item[0]) for item in objective.batches]
        return found

    start = time.perf_counter()
    with mock.patch.dict(DISTANCES, descent=recorded):
        train = fine_tune if name == "lora" else fit
        series, weights = train(args, setup, net, data, noise, monitors)
    seconds = time.perf_counter() - start

    size = setup.batch_size if name in ("cnn", "resnet18", "lora") else 500
    loader = DataLoader(TensorDataset(*data), size, shuffle=True, drop_last=name == "cnn")
    objective, points = ln.Objective(net.train(), loader, loss_fn=loss_of).under(noise), []
    for step, value in tqdm(series[TRACE].items(), f"{name}: true traces", leave=False):
        point = {"step": step, "value": value, "stderr": series[f"{TRACE}_stderr"][step]}
        point["examples"] = series["curvature/examples"][step]
        if series[RELATIVE].get(step):  # it is 0 for a new adapter
            point["relative error"] = series[f"{RELATIVE}_stderr"][step] / series[RELATIVE][step]
        if args.truth:
            options = {"rtol": 0.001, "probes": setup.truth_probes, "seed": step}
            point["truth"] = ln.hessian_trace(objective, weights.at[step], **options).value
        points.append(point)
    distances = []
    for step, value in tqdm(series[DISTANCE].items(), f"{name}: gradient flow", leave=False):
        point = {"step": step, "value": value, "examples": series["manifold/examples"][step]}
        if args.truth:
            point["truth"], point["left"] = by_gradient_flow(
                net, *descents[value], flip, args.flow_steps
            )
        distances.append(point)
    return {
        "steps": setup.steps,
        "seconds": seconds,
        "shares": [monitor.seconds / seconds for monitor in monitors],
        "traces": points,
        "distances": distances,
        "unconverged": list(series[f"{DISTANCE}_converged"].values()).count(0),
    }


def median(values: list[float]) -> str:
    return f"{statistics.median(values):.1%}" if values else ""


def row_of(name: str, run: dict) -> list[Any]:
    traces, distances = run["traces"], run["distances"]
    known = [point for point in traces if "truth" in point]
    covered = sum(abs(p["value"] - p["truth"]) <= 2 * p["stderr"] for p in known)
    relative = [abs(p["relative error"]) for p in traces if "relative error" in p]
    ratios = [p["value"] / p["truth"] for p in distances if "truth" in p]
    tried = len(distances) + run["unconverged"]
    return [
        *(name, run["steps"], run["seconds"], f"{sum(run['shares']):.1%}"),
        *(f"{run['shares'][0]:.1%}", len(traces)),
        median([p["stderr"] / abs(p["value"]) for p in traces]),
        median([abs(p["value"] / p["truth"] - 1) for p in known]),
        f"{covered} of {len(known)}",
        f"{len(relative)} at {median(relative)}",
        f"{len(distances)} of {tried} on {distances[0]['examples']:.0f}" if distances else tried,
        f"{min(ratios):.2f} to {max(ratios):.2f}" if ratios else "",
    ]


def main() -> None:
    options = common.parser(__doc__)
    common.add_data_options(options)
    options.add_argument("--models", nargs="+", choices=SETUPS, default=list(SETUPS))
    options.add_argument("--steps", type=int, help="in place of each model's own")
    options.add_argument("--flips", type=float, nargs="+", help="likewise; 0 for no noise")
    options.add_argument("--flow-steps", type=int, default=20_000, help="most for a reference")
    options.add_argument("--truth", action=argparse.BooleanOptionalAction, default=True)
    args = common.parse(options, steps=20, models=["demo"], generated=True, flow_steps=10)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(package).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    results = {}
    for name in args.models:
        setup = Setup(**{**vars(SETUPS[name]), "steps": args.steps or SETUPS[name].steps})
        for flip in args.flips or setup.flips:
            results[name + ", label noise" * bool(flip)] = measure(args, name, setup, flip)
    header = ["", "Steps", "Seconds", "All monitors", "Trace", "Points", "Logged error"]
    header += ["Real error", "Covered", "Relative traces", "Distances converged", "Distance / flow"]
    common.print_table(header, [row_of(name, run) for name, run in results.items()])

    figure, axes = pyplot.subplots(
        -(-len(results) // 2), 2, figsize=(9, 1 + len(results)), layout="constrained", squeeze=False
    )
    for ax, (name, run) in zip(axes.flat, results.items(), strict=False):
        steps, values, errors, truths = (
            [point.get(key) for point in run["traces"]]
            for key in ("step", "value", "stderr", "truth")
        )
        ax.errorbar(steps, values, [2 * error for error in errors], fmt=".", label="logged")
        ax.plot(steps, truths, "k_", label="all the data")
        ax.set(title=name, xlabel="step", ylabel="trace")
    axes[0, 0].legend()
    common.save(args, "monitors", results, figure)


if __name__ == "__main__":
    main()
