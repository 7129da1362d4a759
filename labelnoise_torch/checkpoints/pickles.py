"""Read files of ``torch.save`` and distributed checkpoints, and run none of their code.

Beside its weights, a checkpoint often holds objects that torch's safe loader refuses: arguments,
paths, NumPy numbers. We need none of them, so that loader gets a harmless stand-in for each class.
"""

import pickle
import sys
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from .errors import CheckpointError
from .steps import STEP_KEYS

# The records that make up the index of a distributed checkpoint.
_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata "
    "MetadataIndex StorageMeta TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size",
}


class Unread(list):
    """Stands for an object whose class or function was not run."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    is_model = False

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.is_model = isinstance(state, dict) and "_modules" in state


def _stand_in(name: str) -> type:
    """The loader fills only plain dictionaries, and the weights may be inside a subclass."""
    module, _, own_name = name.rpartition(".")
    known = getattr(sys.modules.get(module), "__dict__", {}).get(own_name)
    if own_name.lower().endswith("dict") or (isinstance(known, type) and issubclass(known, dict)):
        return type(own_name, (), {"__new__": lambda *_: OrderedDict()})
    return type(own_name, (Unread,), {})


def read_torch_file(path: Path) -> Any:
    stand_ins: list[Any] = []
    try:
        if is_zip := zipfile.is_zipfile(path):  # as all are but those of torch 1.5 and before
            _verify_checksums(path)
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            stand_ins = [(_stand_in(name), name) for name in names]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            "is damaged, or beyond torch's safe loader, as with pickle_protocol=4. If you trust "
            "it, read it with torch.load(path, weights_only=False), and save its state dict again."
        ) from error


def _verify_checksums(path: Path) -> None:
    """torch writes them, unless it was told not to, and never reads them."""
    with zipfile.ZipFile(path) as archive:
        has_checksums = any(entry.CRC for entry in archive.infolist() if "/data" in entry.filename)
        if has_checksums and (entry := archive.testzip()):
            raise CheckpointError(f"is damaged: the checksum of {entry} is wrong. Copy it again.")


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _INDEX_CLASSES.get(module, "").split():
            return super().find_class(module, name)
        return Unread


def read_distributed(folder: Path) -> dict[str, Any]:
    """Its step and its tensors, but for an optimizer's: whole, and nested as they were saved."""
    import torch.distributed.checkpoint as dcp

    with (folder / ".metadata").open("rb") as file:  # which torch itself would read unchecked
        index = _IndexUnpickler(file).load()

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *arguments: Any, **options: Any) -> Any:
            return index

    class Planner(dcp.DefaultLoadPlanner):
        def load_bytes(self, item: Any, value: Any) -> None:
            steps[item.dest_index.fqn] = torch.load(value, weights_only=True)

    paths, steps = index.planner_data or {}, dict[str, Any]()
    tensors: dict[str, Any] = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        for name, entry in index.state_dict_metadata.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
        and not any("optim" in str(key) for key in paths.get(name, ())[:-1])
    }
    wanted = dict.fromkeys(index.state_dict_metadata.keys() & STEP_KEYS, 0) | tensors
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*single process")
            dcp.load(wanted, storage_reader=Reader(folder), planner=Planner(), no_dist=True)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
    nested: dict[str, Any] = {}
    for name, tensor in (tensors | steps).items():
        *outer, last = paths.get(name, (name,))
        inner = nested
        for key in outer:
            inner = inner.setdefault(key, {})
        inner[last] = tensor
    return nested
