"""Check the arguments of a demo, run it, and say where its results are."""

import itertools
import logging
import shlex
import warnings
from pathlib import Path

import torch
from lightning.pytorch.accelerators import AcceleratorRegistry

from ..monitors import FORECAST_INSTEAD
from ..support.commands import CommandError
from . import flattening, images, sparse
from .training import Setting


def run_demo(
    problem: str, steps: int | None, seed: int, logdir: Path, accelerator: str, data_dir: Path
) -> None:
    known = {name: AcceleratorRegistry[name]["accelerator"] for name in AcceleratorRegistry}
    known["gpu"] = known["cuda"]
    usable = ["auto", *sorted(name for name, kind in known.items() if kind.is_available())]
    if accelerator not in usable:
        raise CommandError(
            f"--accelerator {accelerator} is not available here. Use one of {usable}."
        )
    data = None if problem == "sparse" else images.load(problem, data_dir, seed)
    setting = Setting(_new_folder(logdir, problem), seed, accelerator)

    logging.disable(logging.INFO)  # Lightning's banners
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more threads only slow networks this small
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            warnings.filterwarnings("ignore", f".*{FORECAST_INSTEAD}")
            if data is None:
                figure = sparse.run(setting, steps or 60_000)
            else:
                figure = flattening.run(setting, data, steps or 12_000)
    finally:
        torch.set_num_threads(threads)
        logging.disable(logging.NOTSET)
    figure.savefig(setting.folder / "summary.png", dpi=120)
    print(f"\nFigure:    {setting.folder / 'summary.png'}")
    print(f"Dashboard: tensorboard --logdir {shlex.quote(str(setting.folder))}")
    print("           then open http://localhost:6006/#custom_scalars")


def _new_folder(logdir: Path, problem: str) -> Path:
    """A folder that no earlier run has written to."""
    names = (logdir / f"{problem}_{number}" for number in itertools.count())
    try:
        folder = next(name for name in names if not name.exists())
        folder.mkdir(parents=True)
    except OSError as error:
        raise CommandError(
            f"cannot write to {logdir} ({error.strerror}). Choose another folder with --logdir."
        ) from error
    return folder
