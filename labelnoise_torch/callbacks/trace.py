"""The monitor of the Hessian's trace."""

from collections import defaultdict
from typing import Any

from ..curvature.objective import Objective
from ..curvature.trace import hessian_trace
from ..support.checks import count, non_negative
from .monitor import Monitor


class HessianTraceMonitor(Monitor):
    """Logs ``curvature/trace`` with its error, and each layer's share.

    ``rtol`` and ``probes`` are those of ``hessian_trace``. By default there are up to 64 probes,
    and fewer for a large model. The other arguments, which all monitors share, are ``data``,
    ``loss_fn``, ``noise``, ``prefix`` and ``examples``.
    """

    keys = ("curvature/trace", "curvature_by_layer/")

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        rtol: float = 0.01,
        probes: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(every_n_steps, **kwargs)
        self._rtol = non_negative("rtol", rtol)
        self._probes = None if probes is None else count("probes", probes)

    def _measure(self, trainer: Any, objective: Objective) -> dict[str, float]:
        probes = self._probes or self._affordable(passes_each=2, least=4, most=64)
        trace = hessian_trace(objective, rtol=self._rtol, probes=probes, seed=trainer.global_step)
        layers: dict[str, float] = defaultdict(float)
        for name, share in trace.by_parameter.items():
            layer = (
                name.partition(".parametrizations.")[0]
                if ".parametrizations." in name
                else name.rpartition(".")[0]
            )
            layers[f"curvature_by_layer/{layer or name}"] += share
        return {
            "curvature/trace": trace.value,
            "curvature/trace_converged": float(trace.converged),
            "curvature/trace_stderr": trace.stderr,
            "curvature/trace_lower": trace.value - 2 * trace.stderr,
            "curvature/trace_upper": trace.value + 2 * trace.stderr,
            **layers,
        }
