"""Trained models for ``trace.py``, each with a reference trace that owes nothing to our code."""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import networks
import torch
import torch.nn.functional as F
from common import images
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm
from trace_methods import backpack

# name: (network, epochs of Adam, share of --examples that is measured, piecewise linear)
MODELS = {
    "mlp": (lambda: networks.mlp(784, 256, 256, 10), 30, 1, False),
    "cnn": (networks.cnn, 20, 1, True),
    "vit": (networks.VisionTransformer, 40, 1, False),
    "resnet18": (networks.resnet18, 4, 0.5, True),
    "gpt2": (networks.SmallGPT2, 10, 0.25, False),
}


@dataclass
class Case:
    model: nn.Module
    batches: list[tuple[Tensor, Tensor]]  # ten of them; the first is the one that is measured
    trace: float
    trace_stderr: float


def manual() -> str:
    """Python's own reference manual, which comes with every interpreter."""
    return " ".join(" ".join(topics[name].split()) for name in sorted(topics))


def _text(count: int, context: int = 32) -> tuple[Tensor, Tensor]:
    rows = torch.tensor(list(manual().encode("ascii", "ignore"))).unfold(0, context + 1, context)
    rows = rows[torch.randperm(len(rows))[:count]]
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def _cache(name: str, args: argparse.Namespace) -> Path:
    source = "generated" if args.generated else "real"
    return args.out / f"{name}-{source}-{args.examples}-{args.seed}.pt"


def trained(name: str, args: argparse.Namespace) -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
    """On ten times ``--examples``. The weights are kept in ``--out``."""
    network, epochs, share, _ = MODELS[name]
    torch.manual_seed(args.seed)
    model, count = network().to(args.device), 10 * args.examples
    x, y = (t.to(args.device) for t in (_text(count) if name == "gpt2" else images(args, count)))
    size = int(share * args.examples)
    batches = [(a, b.flatten()) for a, b in zip(x.split(size), y.split(size), strict=True)][:10]
    if not (cache := _cache(name, args)).exists():
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3 if name == "resnet18" else 3e-3)
        for _ in tqdm(range(1 if args.quick else epochs), f"training {name}", leave=False):
            for batch in torch.randperm(count).split(64):
                optimizer.zero_grad()
                F.cross_entropy(model(x[batch]), y[batch].flatten()).backward()
                optimizer.step()
        torch.save({"weights": model.state_dict()}, cache)
    model.load_state_dict(torch.load(cache, map_location=args.device)["weights"])
    model.eval().zero_grad()
    return model, batches


def load(name: str, args: argparse.Namespace) -> Case:
    """With the reference, which is kept beside the weights."""
    (model, batches), is_piecewise_linear = trained(name, args), MODELS[name][3]
    saved = torch.load(cache := _cache(name, args), map_location=args.device)
    if name == "mlp":
        saved["reference"] = backpack(model, batches[0])(0), 0.0
    elif "reference" not in saved:
        with sdpa_kernel(SDPBackend.MATH):
            trace, variance = _gauss_newton(model, *batches[0], 2 if args.quick else 100)
            if not is_piecewise_linear:
                goal = (0.2 if args.quick else 0.0025) * trace
                rest, rest_variance = _remainder(model, *batches[0], goal)
                trace, variance = trace + rest, variance + rest_variance
        saved["reference"] = trace, variance**0.5
        torch.save(saved, cache)
    return Case(model, batches, *saved["reference"])


def _gauss_newton(model: nn.Module, x: Tensor, y: Tensor, probes: int) -> tuple[float, float]:
    """``tr G`` and its variance, one example at a time. Exact but for sequences."""
    parameters, rows = list(model.parameters()), len(y)
    total = variance = 0.0
    for example in tqdm(x.split(1), "reference", leave=False):
        logits = model(example)
        p = logits.detach().softmax(-1)
        is_exact = len(logits) == 1
        if is_exact:
            draws = torch.eye(p.shape[1], device=p.device)[:, None]
        else:
            draws = torch.randint(2, (probes, *p.shape), device=p.device) * 2.0 - 1
        norms = []
        for draw in draws * p.sqrt():
            cotangent = draw - p * draw.sum(-1, keepdim=True)
            found = torch.autograd.grad(logits, parameters, cotangent, retain_graph=True)
            norms.append(sum(g.square().sum() for g in found).item() / rows)
        total += sum(norms) if is_exact else sum(norms) / len(norms)
        variance += 0.0 if is_exact else torch.tensor(norms).var().item() / len(norms)
    return total, variance


def _remainder_probe(model: nn.Module, x: Tensor, y: Tensor, rows: int) -> Callable[[], tuple]:
    """Draws ``vᵀRv`` and ``‖Rv‖``, where ``R = H − G`` is that of the given examples."""
    parameters, logits = list(model.parameters()), model(x)
    (slope,) = torch.autograd.grad(F.cross_entropy(logits, y, reduction="sum") / rows, logits)
    gradients = torch.autograd.grad(logits, parameters, slope, create_graph=True)

    def draw() -> tuple[float, float]:
        v = [torch.randint_like(p, 2) * 2 - 1 for p in parameters]
        along = sum((g * u).sum() for g, u in zip(gradients, v, strict=True))
        found = torch.autograd.grad(along, parameters, None, True, materialize_grads=True)
        product = torch.cat([h.flatten() for h in found])
        return (product @ torch.cat([u.flatten() for u in v])).item(), product.norm().item()

    return draw


def _remainder(model: nn.Module, x: Tensor, y: Tensor, goal: float) -> tuple[float, float]:
    """``tr R`` and its variance, by Hutchinson. Most probes go to the few examples that scatter."""
    rows, y = len(y), y.view(len(x), -1)
    sizes = [_remainder_probe(model, a[None], b, rows)()[1] for a, b in zip(x, y, strict=True)]
    order = torch.tensor(sizes).argsort(descending=True)
    groups = [group for group in order.tensor_split([4, 16, 64]) if len(group)]
    draws = [_remainder_probe(model, x[group], y[group].flatten(), rows) for group in groups]
    samples = [[draw()[0] for _ in range(10)] for draw in draws]
    with tqdm(desc="reference", leave=False) as bar:
        while sum(variances := [statistics.variance(s) / len(s) for s in samples]) > goal**2:
            gains = [
                v / len(s) / (len(g) + 30)
                for v, s, g in zip(variances, samples, groups, strict=True)
            ]
            best = gains.index(max(gains))
            samples[best] += [draws[best]()[0] for _ in range(50)]
            bar.update(50)
    return sum(map(statistics.fmean, samples)), sum(variances)
