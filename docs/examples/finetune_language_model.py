"""Fine-tune a language model with label noise, and watch its curvature.

Needs `pip install transformers`. Then: tensorboard --logdir lightning_logs
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import labelnoise_torch as ln


class LanguageModel(L.LightningModule):
    def __init__(self, name: str, flip: float) -> None:
        super().__init__()
        self.model, self.flip = AutoModelForCausalLM.from_pretrained(name).train(), flip

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> torch.Tensor:
        # The model computes its own loss, and the noise reaches it there.
        loss = self.model(tokens, labels=tokens, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        adam = torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)
        return ln.NoisyOptimizer(adam, ln.LabelNoise(flip=self.flip), module=self)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    options.add_argument("--text", type=Path, help="UTF-8; by default Python's reference manual")
    options.add_argument("--steps", type=int, default=300)
    options.add_argument("--flip", type=float, default=0.02)
    args = options.parse_args()

    L.seed_everything(0)
    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())[:100_000]
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
    loader = DataLoader(torch.tensor(tokens).unfold(0, 48, 48), batch_size=4, shuffle=True)
    monitors = [ln.HessianTraceMonitor(100), ln.ManifoldDistanceMonitor(100)]
    trainer = L.Trainer(
        max_steps=args.steps, devices=1, callbacks=monitors, enable_checkpointing=False
    )
    trainer.fit(LanguageModel(args.model, args.flip), loader)
    for key in ("curvature/trace", "curvature/trace_stderr", "manifold/excess_loss"):
        print(f"{key}: {trainer.callback_metrics[key]:.4g}")


if __name__ == "__main__":
    main()
