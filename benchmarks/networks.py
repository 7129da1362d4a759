"""The networks that the benchmarks measure. Images have ten classes."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torchvision
from torch import Tensor, nn


def mlp(*sizes: int, activation: Callable[[], nn.Module] = nn.Tanh) -> nn.Module:
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn(width: int = 16, norm: Callable[[int], nn.Module] | None = None) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        norms = [norm(outputs)] if norm else []
        return [nn.Conv2d(inputs, outputs, 3, padding=1), *norms, nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(
        *block(1, width), *block(width, 2 * width), nn.Flatten(), nn.Linear(2 * width * 49, 10)
    )


def resnet18(channels: int = 1) -> nn.Module:
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1 = nn.Conv2d(channels, 64, 7, 2, 3, bias=False)
    return model


def resnet18_with_group_norm(channels: int = 3) -> nn.Module:
    """For small images: it starts with a 3 × 3 kernel, and neither strides nor pools there."""
    model = torchvision.models.resnet18(num_classes=10, norm_layer=partial(nn.GroupNorm, 32))
    model.conv1, model.maxpool = nn.Conv2d(channels, 64, 3, 1, 1, bias=False), nn.Identity()
    return model


class VisionTransformer(nn.Module):
    def __init__(self, width: int = 24, side: int = 28, depth: int = 2) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, stride=7)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, (side // 7) ** 2 + 1, width))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, 4, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
                )
                for _ in range(depth)
            )
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, x: Tensor) -> Tensor:
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], 1)
        return self.head(self.blocks(tokens + self.positions)[:, 0])


class LanguageModel(nn.Module):
    """Tokens in, one row of logits for each position out: the form that every peer accepts."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, use_cache=False).logits.flatten(0, 1)


class SmallGPT2(LanguageModel):
    """For bytes."""

    def __init__(self, context: int = 32) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_positions": context, "n_embd": 64, "n_layer": 2, "n_head": 4}
        config = GPT2Config(vocab_size=128, bos_token_id=0, eos_token_id=0, **sizes)
        super().__init__(GPT2LMHeadModel(config))
