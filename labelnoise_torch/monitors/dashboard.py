"""The dashboard: which keys share a chart on the Custom Scalars page of TensorBoard."""

import re
from collections.abc import Iterable
from itertools import product
from typing import Any

# By section and title, the kind of each chart and its keys.
_CHARTS = {
    # TensorBoard puts a chart with a band last in its section, so this one has its own.
    "Trace": {
        "Hessian trace, ± 2 standard errors": (
            "Margin",
            ["curvature/trace", "curvature/trace_lower", "curvature/trace_upper"],
        ),
    },
    "Curvature": {
        "Relative trace, and its standard error": (
            "Multiline",
            ["curvature/relative_trace", "curvature/relative_trace_stderr"],
        ),
        "Trace by layer": ("Multiline", ["curvature_by_layer/"]),
        "Examples behind the trace": ("Multiline", ["curvature/examples"]),
        "Root diagonal, and its standard error": (
            "Multiline",
            ["curvature/root_diagonal", "curvature/root_diagonal_stderr"],
        ),
        "Top eigenvalue, and SGD's stability limit": (
            "Multiline",
            ["curvature/top_eigenvalue", "curvature/stability_limit"],
        ),
        "Preconditioned top eigenvalue and its limit": (
            "Multiline",
            ["curvature/preconditioned_eigenvalue", "curvature/preconditioned_limit"],
        ),
    },
    "Manifold": {
        "Distance, which grows with the examples": ("Multiline", ["manifold/distance"]),
        "Examples behind the distance": ("Multiline", ["manifold/examples"]),
        "Excess loss": ("Multiline", ["manifold/excess_loss"]),
        "Slow time": ("Multiline", ["noise/slow_time"]),
    },
    "Forecast": {
        "Forecast and measured trace": ("Multiline", ["forecast/trace", "curvature/trace"]),
    },
    "Limit": {
        "Predicted and measured trace": ("Multiline", ["limit/trace", "curvature/trace"]),
        "Predicted and measured root diagonal": (
            "Multiline",
            ["limit/root_diagonal", "curvature/root_diagonal"],
        ),
        "Gap to the predicted point": ("Multiline", ["limit/gap", "limit/stderr"]),
    },
}


def write_layout(writer: Any, tag_prefix: str, monitors: Iterable[tuple[str, set[str]]]) -> None:
    """Write the charts whose first key is logged. ``monitors`` has the prefix and keys of each.

    TensorBoard shows the last layout only, so this is written once for all monitors.
    """
    keys: dict[str, set[str]] = {}
    for prefix, own in monitors:
        keys.setdefault(prefix, set()).update(own)
    page: dict[str, Any] = {}
    for section, charts in _CHARTS.items():
        for prefix, (title, (kind, tags)) in product(keys, charts.items()):
            if tags[0] in keys[prefix]:
                tags = [tag_prefix + prefix + tag for tag in tags]
                if kind == "Multiline":
                    tags = list(map(_pattern, tags))
                page.setdefault(prefix + section, {})[title] = [kind, tags]
    writer.add_custom_scalars(page)


def _pattern(tag: str) -> str:
    """A tag that ends in a slash stands for all that begin so."""
    return f"^{re.escape(tag)}" if tag.endswith("/") else f"^{re.escape(tag)}$"
