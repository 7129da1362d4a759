"""Find the checkpoints in some folders, and read their steps from their names."""

import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .formats import weights_in
from .hugging_face import ADAPTER_CONFIG, CONFIG

_SUFFIXES = (".ckpt", ".pt", ".pth", ".safetensors", ".pt.tar", ".pth.tar")
_SUFFIXES_IN_A_FOLDER = (".safetensors", ".bin", ".distcp", ".json")
# With one of these beside the weights, the other files of a folder are that checkpoint's own.
_MARKS = (CONFIG, ADAPTER_CONFIG, "trainer_state.json", ".metadata")
_TRAINERS_FOLDER = re.compile(r"checkpoint-\d+")
_LABELLED_STEP = re.compile(r"(?:step|iter(?:ation)?)s?[=_ -]?(\d+)", re.IGNORECASE)
# A whole number, with the word before it. A decimal is a loss or a learning rate.
_NUMBER = re.compile(r"([a-z]*)[=_ -]?(?<![\d.])(\d+)(?![\d.]*\d|e-\d)", re.IGNORECASE)
_NUMBERED_FOLDER = re.compile(r"\d+|.*(step|iter|epoch|checkpoint|ckpt)\D*\d+.*", re.IGNORECASE)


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
    names, by_run = {}, defaultdict(list)
    for path in found.values():
        # In "step_9/model.pt" it is the folder that names the checkpoint.
        is_inside = _NUMBERED_FOLDER.fullmatch(path.parent.name) and not re.search(r"\d", path.stem)
        names[path] = path.parent if is_inside else path
        by_run[names[path].parent].append(path)
    return [
        Found(path, run, step, path in named)
        for run, own in by_run.items()
        for path, step in zip(own, _steps([names[path].name for path in own]), strict=True)
    ]


def _within(path: Path, seen: set[Path]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    if path.resolve() in seen:  # a link back up
        return
    seen.add(path.resolve())
    weights = weights_in(path)
    children = [
        each for each in path.iterdir() if not each.name.startswith(".") and each != weights
    ]
    children.sort(key=lambda each: (each.is_symlink(), natural_order(each)))
    files = [each for each in children if each.is_file() and _may_be_checkpoint(each)]
    # A Trainer that was stopped while saving leaves its folder without the weights.
    is_unfinished = _TRAINERS_FOLDER.fullmatch(path.name) and (
        not files or any((path / mark).exists() for mark in _MARKS)
    )
    if weights or is_unfinished:
        yield path
    is_whole = weights and (weights.suffix == ".json" or any((path / m).exists() for m in _MARKS))
    if not (is_whole or is_unfinished):
        yield from files
    for folder in filter(Path.is_dir, children):
        if not (is_whole and folder.name.startswith("optimizer")):
            yield from _within(folder, seen)


def _may_be_checkpoint(path: Path) -> bool:
    """Raw data is called ``.bin`` too, but is no zip file."""
    is_binary = path.suffix.lower() in (".bin", ".tar")
    return path.name.lower().endswith(_SUFFIXES) or (is_binary and zipfile.is_zipfile(path))


def _steps(names: Sequence[str]) -> list[int | None]:
    """The number that is labelled as the step, or else the first that not all names share."""
    stems = [re.sub(r"(\.[a-z]+)+$", "", name, flags=re.IGNORECASE) for name in names]
    numbers = [_NUMBER.findall(stem) for stem in stems]
    numbered = [set(own) for own in numbers if own]
    shared = set.intersection(*numbered) if len(numbered) > 1 else set()
    steps = []
    for stem, own in zip(stems, numbers, strict=True):
        telling = [number for number in own if number not in shared]
        found = _LABELLED_STEP.findall(stem) or [number for _, number in telling]
        steps.append(int(found[0 if len(numbered) > 1 else -1]) if found else None)
    return steps


def stamp_of(path: Path) -> list[tuple[str, int, int]]:
    """What changes when a checkpoint is written again: the sizes and times of its files."""
    files = [path]
    if path.is_dir():
        files = sorted(each for each in path.iterdir() if each.suffix in _SUFFIXES_IN_A_FOLDER)
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
