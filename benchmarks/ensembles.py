"""Many independent runs of real SGD in one ``NoisyOptimizer``: one row of the parameter each."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import labelnoise_torch as ln

Stage = tuple[int, float, object]  # steps, learning rate, noise


def descend(
    start: Tensor,
    loss: Callable[[Tensor], Tensor],
    stages: Sequence[Stage],
    seed: int,
    name: str,
    every: int = 0,
) -> Iterator[tuple[int, Tensor]]:
    """Yields the step and the rows ``every`` so often, and at the end. ``loss`` sums over rows."""
    x = start.clone().requires_grad_()
    optimizer = ln.NoisyOptimizer(torch.optim.SGD([x]), None, seed=seed)
    total, step = sum(stage[0] for stage in stages), 0
    with tqdm(desc=name, total=total, leave=False, mininterval=1) as bar:
        for steps, optimizer.param_groups[0]["lr"], optimizer.noise in stages:
            for _ in range(steps):
                if every and step % every == 0:
                    yield step, x.detach().clone()
                x.grad = None
                with optimizer.noisy():
                    value = loss(x)
                value.backward()
                optimizer.step()
                step += 1
                bar.update()
    yield step, x.detach()


def final(*args: object) -> Tensor:
    return list(descend(*args))[-1][1]


def olm_loss(
    problems: Sequence[ln.problems.OLM],
    seed: int,
    weights: Callable[[Tensor], Tensor] = ln.problems.OLM.weights,
    full_batch: bool = False,
) -> Callable[[Tensor], Tensor]:
    """Row ``i`` trains on problem ``i``, with one random example at each step, or with all."""
    inputs = torch.stack([problem.inputs for problem in problems])
    targets = torch.stack([problem.targets for problem in problems])
    rows, generator = torch.arange(len(problems)), torch.Generator().manual_seed(seed)

    def loss(x: Tensor) -> Tensor:
        if full_batch:
            outputs = (inputs @ weights(x)[..., None])[..., 0]
            return F.mse_loss(outputs, targets) * len(rows) / 2
        picks = torch.randint(inputs.shape[1], rows.shape, generator=generator)
        outputs = (inputs[rows, picks] * weights(x)).sum(1)
        return F.mse_loss(outputs, targets[rows, picks], reduction="sum") / 2

    return loss
