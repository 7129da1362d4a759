"""The Custom Scalars page of TensorBoard."""

import re
from collections.abc import Iterable
from typing import Any

from ..support.checks import base_named

_CHARTS = {
    "Curvature": {
        "Hessian trace, ± 2 standard errors": (
            "Margin",
            ["curvature/trace", "curvature/trace_lower", "curvature/trace_upper"],
        ),
        "Trace by layer": ("Multiline", ["curvature_by_layer/"]),
        "Top eigenvalue and the stability limit": (
            "Multiline",
            ["curvature/top_eigenvalue", "curvature/stability_limit"],
        ),
    },
    "Manifold": {
        "Distance to the manifold": ("Multiline", ["manifold/distance"]),
        "Share of the excess loss left by the descent": (
            "Multiline",
            ["manifold/distance_excess_left"],
        ),
        "Excess loss": ("Multiline", ["manifold/excess_loss"]),
        "Slow time": ("Multiline", ["noise/slow_time"]),
    },
    "Limit": {
        "Predicted and measured trace": ("Multiline", ["limit/trace", "curvature/trace"]),
        "Gap to the predicted point": ("Multiline", ["limit/gap"]),
    },
}


def layout(keys_by_prefix: dict[str, set[str]]) -> dict[str, Any]:
    """The charts whose first key is logged, for each prefix."""
    page: dict[str, Any] = {}
    for prefix, keys in keys_by_prefix.items():
        for section, charts in _CHARTS.items():
            for title, (kind, tags) in charts.items():
                if tags[0] in keys:
                    tags = [prefix + tag for tag in tags]
                    if kind == "Multiline":  # whose tags are patterns
                        tags = [f"^{re.escape(t)}{'' if t.endswith('/') else '$'}" for t in tags]
                    page.setdefault(prefix + section, {})[title] = [kind, tags]
    return page


def tensorboard_writers(loggers: Iterable[Any]) -> list[Any]:
    return [logger.experiment for logger in loggers if base_named(logger, "TensorBoardLogger")]
