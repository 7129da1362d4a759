"""Fine-tune a language model with LoRA and label noise, and watch its curvature.

Needs `pip install transformers accelerate peft`. Then: tensorboard --logdir finetune
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import labelnoise_torch as ln

TOKENS = 32  # in one example


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    options.add_argument("--text", type=Path, help="UTF-8; by default Python's reference manual")
    options.add_argument("--steps", type=int, default=300)
    options.add_argument("--flip", type=float, default=0.02, help="0 for a run without noise")
    options.add_argument("--out", default="finetune", help="the folder for the logs")
    args = options.parse_args()

    set_seed(0)
    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())[:100_000]
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, TOKENS, TOKENS)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    trainer = Trainer(
        get_peft_model(model, LoraConfig(r=8, fan_in_fan_out=True, task_type="CAUSAL_LM")),
        TrainingArguments(
            args.out,
            max_steps=args.steps,
            per_device_train_batch_size=4,
            learning_rate=1e-3,
            logging_steps=25,
            save_strategy="no",
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    monitors = [ln.HessianTraceMonitor(), ln.SpectrumMonitor(100, density=False)]
    ln.attach(trainer, ln.LabelNoise(flip=args.flip), monitors=monitors)  # the one added line
    trainer.train()

    for row in trainer.state.log_history:
        if "curvature/trace" in row:
            trace, error = row["curvature/trace"], row["curvature/trace_stderr"]
            print(f"step {row['step']}, curvature/trace: {trace:.4g} ± {error:.2g}")


if __name__ == "__main__":
    main()
