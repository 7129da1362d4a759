"""Find the checkpoints in some folders, and the run and the step of each."""

import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .formats import weights_in
from .steps import labelled_step, steps_in

_SUFFIXES = (".ckpt", ".pt", ".pth", ".safetensors", ".pt.tar", ".pth.tar")
_SUFFIXES_IN_A_FOLDER = (".safetensors", ".bin", ".distcp", ".json")
# What trainers save in a checkpoint's folder, beside the file that stands for its weights.
_COMPANIONS = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|training_args|labelnoise_monitors|pytorch_model).*"
    r"|meta\.pt|.*-\d+-of-\d+\..*"
)
_TRAINERS_FOLDER = re.compile(r"checkpoint-\d+")


@dataclass(frozen=True)
class Found:
    path: Path
    run: Path  # the folder that it shares with the other checkpoints of its run
    step: int | None  # by its name
    is_named: bool  # by the user, so it is not passed over if it holds something else


def natural_order(path: str | Path) -> list[str | int]:
    """A key by which 9 comes before 10."""
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def find_checkpoints(paths: Iterable[str | os.PathLike[str]]) -> list[Found]:
    """Each of them once, though links may lead to it too."""
    named = [Path(path).expanduser() for path in paths]
    for path in named:
        if not path.exists():
            raise FileNotFoundError(f"There is no file or folder {path}. Check the path.")
    found: dict[Path, Path] = {}
    candidates = [each for path in named for each in _within(path, set())]
    for path in sorted(candidates, key=Path.is_symlink):
        found.setdefault(path.resolve(), path)
    by_folder, by_run = defaultdict(list), defaultdict[Path, dict[Path, str]](dict)
    for path in found.values():
        by_folder[path.parent].append(path)
    for folder, own in by_folder.items():
        is_one_step = _is_one_step(folder.name, [path.name for path in own])
        for path in own:
            naming = folder if is_one_step else path
            by_run[naming.parent][path] = naming.name
    return [
        Found(path, run, step, path in named)
        for run, names in by_run.items()
        for path, step in zip(names, steps_in([*names.values()]), strict=True)
    ]


def _is_one_step(folder: str, names: list[str]) -> bool:
    """As in "step_9/model.pt" and "9/model.pt", and not in "epochs_90/model_10.pt"."""
    steps = set(steps_in(names)) - {None}
    if any(labelled_step(name) is not None for name in names):
        return False
    return (
        len(steps) <= 1 if labelled_step(folder) is not None else folder.isdecimal() and not steps
    )


def _within(path: Path, seen: set[Path]) -> list[Path]:
    if not path.is_dir():
        return [path]
    if path.resolve() in seen:  # a link back up
        return []
    seen.add(path.resolve())
    weights, is_trainers = weights_in(path), _TRAINERS_FOLDER.fullmatch(path.name)
    found = [path] if weights else []
    for child in sorted(path.iterdir(), key=lambda each: (each.is_symlink(), natural_order(each))):
        is_companion = (weights or is_trainers) and _COMPANIONS.fullmatch(child.name)
        if not (is_companion or child == weights or child.name.startswith(".")):
            found += _within(child, seen) if child.is_dir() or _may_be_checkpoint(child) else []
    # A Trainer that was stopped while saving leaves its folder without the weights.
    return found or ([path] if is_trainers else [])


def _may_be_checkpoint(path: Path) -> bool:
    """Raw data is called ``.bin`` too, but is no zip file."""
    is_binary = path.suffix.lower() in (".bin", ".tar") and zipfile.is_zipfile(path)
    return path.is_file() and (is_binary or path.name.lower().endswith(_SUFFIXES))


def stamp_of(path: Path) -> list[tuple[str, int, int]]:
    """What changes when a checkpoint is written again: the sizes and times of its files."""
    files = [path]
    if path.is_dir():
        files = sorted(each for each in path.iterdir() if each.suffix in _SUFFIXES_IN_A_FOLDER)
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
