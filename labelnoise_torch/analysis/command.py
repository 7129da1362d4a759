"""``labelnoise measure``: get the user's objective, measure, and say where the results are."""

import importlib.util
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..objective import Objective
from ..support.commands import CommandError
from . import report
from .series import Series

_FORM = "Give it as FILE.py:FUNCTION or MODULE:FUNCTION, for a function that returns an Objective."


def run_measure(
    function: str,
    paths: Sequence[Path],
    out: Path,
    measures: Sequence[str],
    seed: int,
    rtol: float,
    key: str | None,
) -> int:
    """The exit status: 1 if some checkpoint could not be measured."""
    for path in paths:  # before the model, which may take long to build
        if not path.exists():
            raise CommandError(f"there is no file or folder {path}.")
    objective = _function_named(function)()
    if not isinstance(objective, Objective):
        raise CommandError(
            f"{function} returned a {type(objective).__name__}. It has to return "
            "labelnoise_torch.Objective(model, data, criterion=...)."
        )
    try:
        series = Series(objective, paths, measures, seed, rtol, key, out)
    except (ValueError, OSError) as error:
        raise CommandError(_for_the_shell(str(error))) from error
    rows = series.measure()
    if not rows:
        raise CommandError(min(series.passed_over.values()))
    print(report.table(rows))
    print(f"\nTable:     {out / report.CSV}\nFigure:    {out / report.FIGURE}")
    print(f"Dashboard: tensorboard --logdir {shlex.quote(str(out))}")
    errors = [row["error"] for row in rows if row["error"]]
    for message in errors:
        print(f"labelnoise: {_for_the_shell(message)}", file=sys.stderr)
    return 1 if errors else 0


def _for_the_shell(message: str) -> str:
    return report.printable(message).replace("key='", "--key '")


def _function_named(name: str) -> Callable[[], Any]:
    """Errors inside the user's file keep their tracebacks."""
    place, _, attribute = name.rpartition(":")
    if not (place and attribute):
        raise CommandError(f"{name} names no function. {_FORM}")
    module = _module_in(Path(place)) if place.endswith(".py") else _module_named(place)
    if not callable(function := getattr(module, attribute, None)):
        raise CommandError(f"{place} has no function {attribute}. {_FORM}")
    return function


def _module_in(file: Path) -> Any:
    """As for ``python FILE``, it can import the files beside it."""
    spec = importlib.util.spec_from_file_location(file.stem, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise CommandError(f"there is no file {file}. {_FORM}")
    sys.path[:0] = [str(file.resolve().parent), ""]
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)
    spec.loader.exec_module(module)
    return module


def _module_named(name: str) -> Any:
    sys.path.insert(0, "")  # as for ``python -m``
    if not all(part.isidentifier() for part in name.split(".")):
        raise CommandError(f"{name} is no module, and does not end in .py. {_FORM}")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise CommandError(f"there is no module {name}. {_FORM}") from error
