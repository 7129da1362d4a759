"""Folders of transformers and of PEFT. Both rename weights as they save, so both are asked.

Their settings are compared with the model's too. Under another ``lora_alpha`` or another number of
heads, the same weights would fit and mean something else.
"""

import copy
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..support.randomness import borrowed_global_state
from ..support.validation import base_named
from .errors import CheckpointError, some_of

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
# Settings that change no output with dropout off, or that show in the names of the weights.
_HARMLESS = re.compile(
    r"^_|drop|cache|version|dtype|architectures|name_or_path|label|summary|"
    r"initializer|^output_|return_dict|checkpointing|task_|loss_type|auto_map|revision|"
    r"inference_mode|modules|^layers_|runtime_config"
)
_SET_BY_TRAINING = re.compile("token_id|problem_type")  # where it had been None
# Other ways to start an adapter, such as PiSSA, change the weights of the base too.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")


def _adapted(model: nn.Module) -> tuple[str, Any] | None:
    """The outermost module that has an adapter, with its name."""
    named = model.named_modules()
    owners = ((name, m) for name, m in named if not hasattr(m, "_orig_mod"))
    return next(((name, m) for name, m in owners if getattr(m, "peft_config", None)), None)


def _active_adapter(owner: Any) -> str:
    active = getattr(owner, "active_adapters", list(owner.peft_config))
    return (active() if callable(active) else active)[0]


def adapter_names(model: nn.Module) -> dict[str, Tensor]:
    """The model's tensors under the names with which PEFT saves them."""
    if (found := _adapted(model)) is None:
        return {}
    from peft import get_peft_model_state_dict

    (prefix, owner), adapter = found, _active_adapter(found[1])
    own = owner.state_dict(keep_vars=True)
    saved = get_peft_model_state_dict(owner, own, adapter, save_embedding_layers=False)
    if "prompt_embeddings" in saved:
        saved["prompt_embeddings"] = own[f"prompt_encoder.{adapter}.embedding.weight"]
    return {f"{prefix}.{name}".removeprefix("."): tensor for name, tensor in saved.items()}


def check_adapter(folder: Path, model: nn.Module) -> None:
    if (found := _adapted(model)) is None:
        raise CheckpointError(
            "is a PEFT adapter, and the model has none. Build the Objective on "
            "PeftModel.from_pretrained(base, path, is_trainable=True)."
        )
    own = found[1].peft_config[_active_adapter(found[1])].to_dict()
    saved = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    if all(each.get("init_lora_weights") in _PLAIN_STARTS for each in (saved, own)):
        del saved["init_lora_weights"]
    _require_same(saved, own, "PeftModel.from_pretrained(base, path, is_trainable=True)")
    bases = [Path(each.get("base_model_name_or_path") or "").name for each in (saved, own)]
    if all(bases) and bases[0] != bases[1]:
        warnings.warn(
            f"The adapter was trained on {bases[0]}, and is measured on {bases[1]}. Unless those "
            "are the same weights, build the model on the first.",
            stacklevel=1,
        )


def pretrained_in(model: nn.Module) -> Any:
    """Its outermost model of transformers, unless that has an adapter."""
    owners = (module for module in model.modules() if base_named(module, "PreTrainedModel"))
    return None if _adapted(model) else next(owners, None)


def read_pretrained(folder: Path, model: nn.Module) -> Mapping[str, Tensor] | None:
    """The weights under the names that they have in memory, if the model is one of transformers."""
    if (owner := pretrained_in(model)) is None or not (folder / CONFIG).exists():
        return None
    with _quiet(), borrowed_global_state(torch.device("cpu")):
        saved = type(owner.config).get_config_dict(folder)[0]
        kind = saved.get("model_type", owner.config.model_type)
        if kind == owner.config.model_type:
            saved = type(owner.config).from_dict(saved).to_dict()
        if (
            owner.can_generate()
        ):  # a Trainer takes these from the tokenizer. Other models pool by them
            saved |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        _require_same(saved, owner.config.to_dict(), "from_pretrained(path)")
        loaded, report = type(owner).from_pretrained(
            folder,
            config=copy.deepcopy(owner.config),
            dtype=owner.dtype,
            local_files_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are in the report
        )
    if report["mismatched_keys"]:
        name, *shapes = min(report["mismatched_keys"])
        raise CheckpointError(
            f"has {name} in the shape {tuple(shapes[0])}, and the model in {tuple(shapes[1])}. "
            "Build the model that was saved."
        )
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"lacks {some_of(missing)}. Build the model that was saved.")
    inside = (owner.base_model_prefix, *dict(owner.named_children()))
    surplus = [  # the head of an enclosing model is none
        name
        for name in sorted(report["unexpected_keys"])
        if owner.base_model is not owner or name.partition(".")[0] in inside
    ]
    if surplus:
        raise CheckpointError(
            f"has {some_of(surplus)}, which the model lacks. Build the model that was saved."
        )
    return loaded.state_dict()


@contextmanager
def _quiet() -> Iterator[None]:
    """Or each checkpoint would print a progress bar of its own, and a report that we make too."""
    from transformers.utils import logging

    had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _require_same(saved: Mapping[str, Any], own: Mapping[str, Any], way_to_build: str) -> None:
    saved, own = (json.loads(json.dumps(each, default=_as_json)) for each in (saved, own))
    for name in sorted(saved.keys() & own.keys()):
        is_unset = None in (saved[name], own[name]) and _SET_BY_TRAINING.search(name)
        if is_unset or _HARMLESS.search(name):
            continue
        if isinstance(saved[name], dict) and "model_type" in saved[name] and own[name]:
            _require_same(saved[name], own[name], way_to_build)  # a part with settings of its own
        elif saved[name] != own[name]:
            raise CheckpointError(
                f"was saved with {name}={saved[name]!r}, and the model has {own[name]!r}. Build "
                f"the model with {way_to_build}."
            )


def _as_json(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
