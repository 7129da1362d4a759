"""The monitor that runs the limiting diffusion beside real training."""

from typing import Any

import torch
from torch import Tensor, nn

from ..curvature.trace import hessian_trace
from ..manifold.errors import AssumptionError
from ..manifold.manifold import Manifold
from ..noise import Noise, active
from ..objective.batches import batch_size
from ..objective.objective import Objective
from ..objective.ranks import Ranks
from ..optim.clock import effective_lr
from ..optim.record import describe, is_storable, rebuild
from ..optim.trainer import noisy_runs
from ..support.checks import count, non_negative, positive
from ..support.randomness import mix
from .monitor import LossFunction, Monitor, NoiseChoice, with_shared_arguments
from .prediction import Stretch, advance
from .source import Source

_ALL_EXAMPLES = 4096


def _is_noisy_layer(layer: nn.Module) -> bool:
    drops = isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0
    return layer.training and (drops or isinstance(layer, nn.modules.batchnorm._BatchNorm))


@with_shared_arguments
class LimitMonitor(Monitor):
    """Logs the predicted ``limit/trace``, and ``limit/gap``: how far the run is from that path.

    The prediction follows the run's learning rate, momentum, weight decay, batch size and noise. It
    needs a smooth model, a ``NoisyOptimizer`` around SGD, and all the training data: here ``data``
    is the whole of it on every process, and ``examples`` is 4,096 by default.

    Args:
        start_step: The prediction starts from the weights at this step, or where noise is first on
            after it.
        rtol: The accuracy of the simulation.
        paths: How many paths to simulate, for a noise that moves at random along the manifold. The
            trace is their mean, and the gap their root mean square.
    """

    keys = ("limit/trace", "limit/gap")

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        start_step: int = 0,
        rtol: float = 1e-3,
        paths: int = 4,
        data: Any = None,
        loss_fn: LossFunction | None = None,
        noise: NoiseChoice = "auto",
        prefix: str = "",
        examples: int | None = None,
    ) -> None:
        super().__init__(
            every_n_steps, data=data, loss_fn=loss_fn, noise=noise, prefix=prefix, examples=examples
        )
        self._start_step = non_negative("start_step", start_step)
        self._rtol, self._paths = positive("rtol", rtol), count("paths", paths)

    def _reset(self) -> None:
        super()._reset()
        self._points: Tensor | None = None
        self._stretches: list[Stretch] = []
        self._unstorable: list[Stretch] = []
        self._examples_in_step = 0
        self._layer_noise: str | None = None
        self._step_settings: tuple[Noise | None, list[float], float] | None = None

    def _make_source(self, trainer: Any) -> Source:
        source = Source(
            trainer, self._data, self._loss_fn, self._examples or _ALL_EXAMPLES, Ranks()
        )
        if not source.is_whole:
            raise ValueError(
                "LimitMonitor needs all the training data, which defines the manifold, and could "
                f"not take it from the loader. Raise examples= (now "
                f"{self._examples or _ALL_EXAMPLES}), or pass data=."
            )
        if any(map(_is_noisy_layer, trainer.lightning_module.modules())):
            self._layer_noise = "dropout and batch statistics add a noise of their own"
        for stretch in self._unstorable:
            stretch.noise = self._noise(trainer)
        return source

    def _outside_the_theory(self, trainer: Any) -> str | None:
        runs = noisy_runs(trainer)
        if len(trainer.optimizers) != 1 or not runs:
            return "it needs a single optimizer, which is a NoisyOptimizer"
        if runs[0].slow_time is None:
            return "the limit holds for SGD with one learning rate for all parameters"
        if trainer.gradient_clip_val:
            return "gradient clipping changes the noise"
        return self._layer_noise

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._step_settings = None
        if not trainer.is_global_zero:
            return
        if trainer.global_step < self._start_step or self._outside_the_theory(trainer):
            return
        run, noise = noisy_runs(trainer)[0], active(self._noise(trainer))
        rate = float(effective_lr(run.inner) or 0)
        if self._points is None and noise is not None:
            trainable = [p.detach().reshape(-1) for p in pl_module.parameters() if p.requires_grad]
            self._points = torch.cat(trainable)[None]
        if self._points is not None and rate:
            self._examples_in_step += batch_size(batch) * trainer.world_size
            decays = [float(group["weight_decay"]) / rate for group in run.inner.param_groups]
            self._step_settings = noise, decays, float(run.elapsed)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._step_settings is not None and trainer.global_step != self._seen_step:
            noise, decays, before = self._step_settings
            if (time := float(noisy_runs(trainer)[0].elapsed) - before) > 0:
                if not self._stretches or not self._stretches[-1].admits(noise, decays):
                    self._stretches.append(Stretch(noise, decays))
                self._stretches[-1].add(time, self._examples_in_step, decays)
            self._examples_in_step = 0
        super().on_train_batch_end(trainer, *args, **kwargs)

    def _measure(self, trainer: Any, objective: Objective) -> dict[str, float]:
        if reason := self._outside_the_theory(trainer):
            raise AssumptionError(f"This run is outside the theory: {reason}.")
        if not self._ranks(trainer).total(trainer.is_global_zero and self._points is not None):
            return {}
        results = torch.zeros(2, dtype=torch.float64)
        if trainer.is_global_zero:
            points, manifold = self._catch_up(trainer, objective), Manifold(objective)
            traces = [hessian_trace(objective, point, rtol=0.003, seed=0).value for point in points]
            gaps = (points - manifold.project(rtol=self._rtol)).square().sum(1)
            results = results.new_tensor([sum(traces) / len(traces), gaps.mean().sqrt().item()])
        trace, gap = self._ranks(trainer).sum(results).tolist()
        return {"limit/trace": trace, "limit/gap": gap}

    def _catch_up(self, trainer: Any, objective: Objective) -> Tensor:
        assert self._points is not None
        points, stretches = self._points.to(objective.point()), self._stretches
        self._points, self._stretches = None, []
        try:
            for index, stretch in enumerate(stretches):
                run, seed = noisy_runs(trainer)[0], mix(trainer.global_step, index)
                points = advance(objective, run, points, stretch, self._paths, self._rtol, seed)
            if not stretches:
                manifold = Manifold(objective)
                points = torch.stack([manifold.project(x, rtol=self._rtol) for x in points])
        except Exception as error:
            restart = "The prediction starts again from the present weights."
            raise AssumptionError(f"{error} {restart}") from error
        self._points = points
        return points

    def state_dict(self) -> dict[str, Any]:
        stretches = [{**vars(each), "noise": describe(each.noise)} for each in self._stretches]
        return {**super().state_dict(), "points": self._points, "stretches": stretches}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._points, self._stretches, self._unstorable = state_dict["points"], [], []
        for fields in state_dict["stretches"]:
            can_rebuild = is_storable(fields["noise"])
            stretch = Stretch(
                **{**fields, "noise": rebuild(fields["noise"]) if can_rebuild else None}
            )
            self._stretches.append(stretch)
            self._unstorable += [] if can_rebuild else [stretch]
