"""Models for ``trace.py`` on which the peers would take hours, or cannot run.

They have no reference trace. Ours is compared with plain Hutchinson's, within their errors.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import common
import networks
import torch
import torch.nn.functional as F
import torchvision
from matplotlib import pyplot
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm
from trace_cases import manual
from trace_methods import METHODS, PLAIN

import labelnoise_torch as ln

TARGET = 0.01
PRETRAINED = "distilbert/distilgpt2"
Data = Callable[[argparse.Namespace, int], tuple[Tensor, Tensor]]


def _pretrained() -> nn.Module:
    from transformers import AutoModelForCausalLM

    return networks.LanguageModel(AutoModelForCausalLM.from_pretrained(PRETRAINED))


def _adapter() -> nn.Module:
    import peft

    config = peft.LoraConfig(r=8, fan_in_fan_out=True)
    return networks.LanguageModel(peft.get_peft_model(_pretrained().model, config))


def _configured(family: str, **sizes: int) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(family, **sizes)
    return networks.LanguageModel(transformers.AutoModelForCausalLM.from_config(config))


def _tokens(context: int, args: argparse.Namespace, count: int) -> tuple[Tensor, Tensor]:
    from transformers import AutoTokenizer

    text = manual()[: 10 * count * context]
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False)["input_ids"]
    return _sequences(tokens, context, count)


def _bytes(context: int, args: argparse.Namespace, count: int) -> tuple[Tensor, Tensor]:
    return _sequences(list(manual().encode("ascii", "ignore")), context, count)


def _sequences(tokens: list[int], context: int, count: int) -> tuple[Tensor, Tensor]:
    rows = torch.tensor(tokens).unfold(0, context + 1, context)[:count]
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def _large_images(args: argparse.Namespace, count: int) -> tuple[Tensor, Tensor]:
    x, y = common.images(args, count)
    return F.interpolate(x, 224, mode="bilinear").expand(-1, 3, -1, -1), y


@dataclass(frozen=True)
class Large:
    """Trained for ``steps`` steps of Adam, on batches of ``examples``, and measured on the first.

    A run that ``probes`` leave short of the target is scaled to it.
    """

    network: Callable[[], nn.Module]
    data: Data
    examples: int
    steps: int
    lr: float = 1e-4
    probes: int | None = None
    batch_statistics: bool = False


_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_LLAMA |= {"num_key_value_heads": 8, "vocab_size": 128_256, "tie_word_embeddings": True}
ON_ANY_DEVICE = {
    "distilgpt2": Large(_pretrained, partial(_tokens, 48), 4, 0),
    "distilgpt2-lora": Large(_adapter, partial(_tokens, 48), 4, 20, 1e-3),
    "batch-norm-cnn": Large(
        partial(networks.cnn, norm=nn.BatchNorm2d), common.images, 64, 200, 3e-3, None, True
    ),
}
ON_A_GPU = {
    "gpt2-124m": Large(partial(_configured, "gpt2"), partial(_bytes, 512), 8, 50),
    "vit-b-16": Large(partial(torchvision.models.vit_b_16, num_classes=10), _large_images, 32, 50),
    "resnet50": Large(
        partial(torchvision.models.resnet50, num_classes=10), _large_images, 32, 50, 1e-3, 64, True
    ),
    "llama-1b": Large(partial(_configured, "llama", **_LLAMA), partial(_bytes, 256), 4, 50),
}
MODELS = ON_ANY_DEVICE | ON_A_GPU
_BATCHES = 10  # that training goes round


def trained(case: Large, args: argparse.Namespace) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    torch.manual_seed(args.seed)
    model, size = case.network().to(args.device), min(case.examples, args.examples)
    x, y = (each.to(args.device) for each in case.data(args, _BATCHES * size))
    batches = [(a, b.flatten()) for a, b in zip(x.split(size), y.split(size), strict=True)]
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], case.lr)
    model.train(case.batch_statistics)
    for step in tqdm(range(min(case.steps, 2) if args.quick else case.steps), leave=False):
        inputs, labels = batches[step % _BATCHES]
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, batches[0]


def measure(name: str, args: argparse.Namespace) -> dict:
    case = MODELS[name]
    model, (x, y) = trained(case, args)
    parameters = [p for p in model.parameters() if p.requires_grad]

    def gradient() -> None:
        torch.autograd.grad(F.cross_entropy(model(x), y), parameters)

    objective = ln.Objective(
        model, (x, y), criterion=F.cross_entropy, batch_statistics=case.batch_statistics
    )
    ours = partial(ln.hessian_trace, objective, probes=4 if args.quick else case.probes)
    gradient()
    gradients, runs = [], []
    for seed in tqdm(range(args.large_runs), name, leave=False):
        gradients += [common.timed(gradient)[1] for _ in range(2)]
        runs.append(common.timed(partial(ours, seed=seed)))
    scales = [max((found.stderr / found.value / TARGET) ** 2, 1) for found, _ in runs]
    times = [seconds * scale for (_, seconds), scale in zip(runs, scales, strict=True)]
    values = [found.value for found, _ in runs]
    return {
        "parameters": sum(p.numel() for p in parameters),
        "gradient_seconds": statistics.median(gradients),
        "gradient_megabytes": common.peak_megabytes(gradient, args.device),
        "seconds": statistics.median(times),
        "first_seconds": times[0],
        "extrapolated": max(scales) > 1,
        "megabytes": common.peak_megabytes(partial(ours, probes=4), args.device),
        "trace": (statistics.fmean(values), math.hypot(*(f.stderr for f, _ in runs)) / len(runs)),
        "scatter": statistics.stdev(values) / statistics.fmean(values),
        "plain": _plain(model, (x, y), statistics.fmean(values), args),
    }


def _plain(
    model: nn.Module, batch: tuple[Tensor, Tensor], trace: float, args: argparse.Namespace
) -> dict:
    with sdpa_kernel(SDPBackend.MATH):
        run, setting_up = common.timed(lambda: METHODS[PLAIN].set_up(model, batch))
        probes: list[tuple[float, float]] = []
        while len(probes) < 2 * args.large_runs or sum(t for _, t in probes) < 3 * args.seconds:
            probes.append(common.timed(partial(run, 1)))
    values, times = zip(*probes, strict=True)
    deviation = statistics.stdev(values)
    return {
        "seconds": setting_up + statistics.median(times) * (deviation / trace / TARGET) ** 2,
        "trace": (statistics.fmean(values), deviation / len(values) ** 0.5),
        "probes": len(values),
    }


def report(results: dict) -> None:
    def column(found: dict) -> dict:
        plain, mark = found["plain"], "~" * found["extrapolated"]
        return {
            "trained parameters": f"{found['parameters']:,}",
            "our seconds to 1%": f"{mark}{found['seconds']:.3g}",
            "in gradients": found["seconds"] / found["gradient_seconds"],
            "the first run, in gradients": found["first_seconds"] / found["gradient_seconds"],
            "our peak memory, MB": found["megabytes"],
            "against a training step's": found["megabytes"] / found["gradient_megabytes"],
            "scatter of our runs, %": 100 * found["scatter"],
            "speed-up over plain Hutchinson": plain["seconds"] / found["seconds"],
            "our trace": "{:.5g} ± {:.2g}".format(*found["trace"]),
            "plain Hutchinson's": "{:.5g} ± {:.2g}".format(*plain["trace"]),
        }

    columns = [column(found) for found in results.values()]
    common.print_table(["", *results], [[key, *(c[key] for c in columns)] for key in columns[0]])


def plot(results: dict) -> pyplot.Figure:
    figure, ax = pyplot.subplots(figsize=(5, 3.4), layout="constrained")
    ax.barh(
        list(results), [each["seconds"] / each["gradient_seconds"] for each in results.values()]
    )
    ax.set(xscale="log", xlabel="gradients to 1%")
    return figure
