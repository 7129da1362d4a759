"""A tiny language model in a real ``transformers.Trainer``."""

import copy

import torch
import torch.nn.functional as F

from .reference import dense_hessian

VOCABULARY = 7


def texts(count=8):
    """With unequal numbers of labelled tokens."""
    tokens = torch.randint(VOCABULARY, (count, 5), generator=torch.Generator().manual_seed(0))
    labels = tokens.masked_fill(torch.arange(5) > 1 + torch.arange(count)[:, None] % 4, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def adapted_model():
    """Only LoRA's 32 weights are trained, and dropout is on."""
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": 5, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)
    lora = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)


def language_trainer(folder, kind=None, keywords=None, **options):
    import transformers

    defaults = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.02}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    args = transformers.TrainingArguments(str(folder), **{**defaults, **quiet, **options})
    kind = kind or transformers.Trainer
    return kind(adapted_model(), args, train_dataset=texts(), **(keywords or {}))


def language_trace(model, smoothing):
    """For GPT-2, the Trainer divides by all labels, with the first, which is never predicted."""
    model, batch = copy.deepcopy(model).double(), torch.utils.data.default_collate(texts())

    def loss():
        logits = model(input_ids=batch["input_ids"]).logits[:, :-1].flatten(0, 1)
        labels = batch["labels"][:, 1:].flatten()
        total = F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="sum")
        return total / (batch["labels"] >= 0).sum()

    return dense_hessian(model, loss).trace().item()


def logged(trainer, key="curvature/trace"):
    return {row["step"]: row[key] for row in trainer.state.log_history if key in row}
