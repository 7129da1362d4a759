"""From a path to the nested dictionary that was saved there, by each format's own loader."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from ..support.memory import raise_if_out_of_memory
from .errors import CheckpointError
from .hugging_face import ADAPTER_CONFIG, check_adapter, read_pretrained
from .pickles import read_distributed, read_torch_file
from .steps import stored_step

# What holds the weights in a folder of transformers, PEFT or Accelerate. The first counts.
_WEIGHTS_IN_A_FOLDER = (
    *("adapter_model.safetensors", "adapter_model.bin"),
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"),
)


def weights_in(folder: Path) -> Path | None:
    """The file with the weights or their index, if the folder is one checkpoint."""
    if any(folder.glob("*.distcp")):
        return folder / ".metadata"
    return next((folder / name for name in _WEIGHTS_IN_A_FOLDER if (folder / name).exists()), None)


def read(path: Path, model: nn.Module) -> tuple[Any, int | None]:
    """What was saved, and the step that is stored with it."""
    try:
        if not path.is_dir():
            if path != weights_in(path.parent):
                return (found := _read_file(path)), stored_step(found)
            path = path.parent  # which has the settings that go with it
        return (found := _read_folder(path, model)), _step_in(path) or stored_step(found)
    except CheckpointError:
        raise
    except Exception as error:  # each loader has errors of its own
        raise_if_out_of_memory(error)
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise CheckpointError(
            f"cannot be read ({type(error).__name__}: {cause}). It is damaged, or still being "
            "written, or no checkpoint. Save or copy it again."
        ) from error


def _read_file(path: Path) -> Any:
    return load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)


def _read_folder(folder: Path, model: nn.Module) -> Any:
    if (path := weights_in(folder)) is None:
        # An adapter that has a name is saved one level down.
        adapters = [each.parent for each in folder.glob(f"*/{ADAPTER_CONFIG}")]
        if len(adapters) == 1 and (folder / "trainer_state.json").exists():
            return _read_folder(adapters[0], model)
        raise CheckpointError(
            "is a folder without a model's weights. Pass one checkpoint, or give a folder of them "
            "to measure_checkpoints."
        )
    if path.name == ".metadata" or path.is_dir():
        return read_distributed(path if path.is_dir() else folder)
    if path.stem == "adapter_model":
        if (folder / ADAPTER_CONFIG).exists():
            check_adapter(folder, model)
    elif (pretrained := read_pretrained(folder, model)) is not None:
        return pretrained
    if path.suffix != ".json":
        return _read_file(path)
    shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
    return {name: each for shard in shards for name, each in _read_file(folder / shard).items()}


def _step_in(folder: Path) -> int | None:
    """From the notes that a Hugging Face or a Lightning trainer leaves beside the weights."""
    if (path := folder / "trainer_state.json").exists():
        return stored_step(json.loads(path.read_bytes()))
    return stored_step(read_torch_file(path)) if (path := folder / "meta.pt").exists() else None
