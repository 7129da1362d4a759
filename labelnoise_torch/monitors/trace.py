"""The monitor of the Hessian's trace."""

import math
from collections import defaultdict
from typing import Any

from torch import Tensor

from ..curvature import (
    FEWEST_GROUPS,
    NORMS,
    PARTS,
    TRUSTED_COUNT,
    Request,
    UnavailableError,
    root_diagonal,
    trace_within,
)
from ..objective import DETACHED, SURROGATE, ObjectiveSpec
from ..support.validation import flag, tolerance, work_limit
from .monitor import LossFunction, Monitor, NoiseChoice, Occasion, with_shared_arguments
from .run import Run

_SAMPLE_KEY = "curvature/trace_sample_stderr"
_ROOT_KEYS = ("curvature/root_diagonal", "curvature/root_diagonal_stderr")
# The root diagonal has no tolerance at which to stop, so even a large budget buys only so many.
_MOST_ROOT_PROBES = 16


@with_shared_arguments
class HessianTraceMonitor(Monitor):
    """Logs ``curvature/trace`` with its error, and each layer's share of it.

    Args:
        rtol: Stop once the standard error is this share of the trace.
        probes: The probe budget. By default 64, or fewer where the run is short for its model.
        root_diagonal: Whether to log ``curvature/root_diagonal`` too: ``Σ √Gᵢᵢ`` over the diagonal
            of the Gauss-Newton matrix, which is the sharpness that Adam descends.
    """

    keys = (
        *(f"curvature/trace{end}" for end in ("", "_converged", "_stderr", "_lower", "_upper")),
        _SAMPLE_KEY,
        *_ROOT_KEYS,
        "curvature_by_layer/",
    )
    _planned_points, _fewest_points = 20, 14  # ten, with room for costs that vary
    _root_diagonal = True  # for a monitor that an earlier release pickled

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        rtol: float = 0.01,
        probes: int | None = None,
        root_diagonal: bool = True,
        data: Any = None,
        loss_fn: LossFunction | None = None,
        noise: NoiseChoice = "auto",
        prefix: str = "",
        examples: int | None = None,
        batch_statistics: bool = True,
    ) -> None:
        super().__init__(
            every_n_steps,
            data=data,
            loss_fn=loss_fn,
            noise=noise,
            prefix=prefix,
            examples=examples,
            batch_statistics=batch_statistics,
        )
        self._rtol = tolerance("rtol", rtol, allows_zero=True)
        self._probes = None if probes is None else work_limit("probes", probes)
        self._root_diagonal = flag("root_diagonal", root_diagonal)

    def _charted(self, run: Run) -> set[str]:
        keys = super()._charted(run)
        if self._prefix + _SAMPLE_KEY not in self._latest:
            keys.remove(_SAMPLE_KEY)
        return keys if self._root_diagonal else keys - set(_ROOT_KEYS)

    def _logs(self, key: str) -> bool:
        is_off = not self._root_diagonal and key.removeprefix(self._prefix) in _ROOT_KEYS
        return not is_off and super()._logs(key)

    def _measure(self, occasion: Occasion, objective: ObjectiveSpec) -> dict[str, float]:
        probes = self._probes or self._affordable(occasion, passes_each=2.5, least=4, most=64)
        # Under batch statistics, fewer probes of the norms give only a worst-case error bar.
        budgets = dict.fromkeys(PARTS, probes) | dict.fromkeys(
            NORMS, self._probes or max(probes, TRUSTED_COUNT)
        )
        x, seed = objective.checked_point(None), occasion.step
        trace = trace_within(objective, x, "auto", Request("hessian", self._rtol, budgets, seed))
        for caveat in (DETACHED, SURROGATE):
            if caveat in trace.route:
                occasion.run.notify(f"The monitored trace is that {caveat}.")
        layers: dict[str, float] = defaultdict(float)
        for name, share in trace.by_parameter.items():
            layer = (
                name.partition(".parametrizations.")[0]
                if ".parametrizations." in name
                else name.rpartition(".")[0]
            )
            layers[f"curvature_by_layer/{layer or name}"] += share
        metrics = {
            "curvature/trace": trace.value,
            "curvature/trace_converged": float(trace.converged),
            "curvature/trace_stderr": trace.stderr,
            "curvature/trace_lower": trace.value - 2 * trace.stderr,
            "curvature/trace_upper": trace.value + 2 * trace.stderr,
            **layers,
        }
        if not math.isnan(trace.sample_stderr):
            metrics[_SAMPLE_KEY] = trace.sample_stderr
        return metrics | (self._roots(occasion, objective, x) if self._root_diagonal else {})

    def _roots(self, occasion: Occasion, objective: ObjectiveSpec, x: Tensor) -> dict[str, float]:
        probes = self._probes or self._affordable(occasion, 10, least=FEWEST_GROUPS, most=8)
        try:
            found = root_diagonal(objective, x, min(probes, _MOST_ROOT_PROBES), occasion.step)
        except UnavailableError as error:
            if "root diagonal" not in self._warned:  # the words may differ from point to point
                self._warned.add("root diagonal")
                occasion.run.notify(
                    f"{_ROOT_KEYS[0]} is left out at step {occasion.step}, and wherever this "
                    f"recurs. {error} Pass root_diagonal=False to stop trying."
                )
            return {}
        if found.leaves_out:
            occasion.run.notify(f"{_ROOT_KEYS[0]} leaves out the terms outside the known losses.")
        return dict(zip(_ROOT_KEYS, (found.value, found.stderr), strict=True))
