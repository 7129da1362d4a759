"""Small models, each with a trait that breaks some way of computing curvature."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..reference import mlp


class Custom(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


class OnceSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class TwiceSquare(OnceSquare):
    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def free(*shape):
    return nn.Parameter(torch.randn(shape))


def around(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 3))


def image(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(3))


def encoder(batch_first):
    layer = nn.TransformerEncoderLayer(4, 2, 5, activation="gelu", batch_first=batch_first)
    return Custom(
        lambda m, x: m.head(m.layer(x).mean(1) if batch_first else m.layer(x.transpose(0, 1))[0]),
        layer=layer,
        head=nn.Linear(4, 3),
    )


def tied():
    model = Custom(
        lambda m, x: m.head(m.mix(m.table(x)).tanh().mean(1)),
        table=nn.Embedding(3, 4),
        mix=nn.Linear(4, 4),
        head=nn.Linear(4, 3),
    )
    model.head.weight = model.table.weight
    return model


def tied_thrice():
    """Two look-ups, as in an encoder and a decoder, and an output at every position."""

    def forward(m, x):
        hidden = m.mix(m.table(x)).tanh() + m.table(x.flip(1)[:, :2]).sin().mean(1, keepdim=True)
        return F.linear(hidden, m.table.weight).mean(1)

    return Custom(forward, table=nn.Embedding(3, 4), mix=nn.Linear(4, 4))


def two_names():
    layer = nn.Linear(3, 3)
    return Custom(lambda m, x: m.c(m.b(m.a(x).tanh()).tanh()), a=layer, b=layer, c=nn.Linear(3, 3))


def frozen():
    model = mlp(3, 4, 4, 3)
    model[2].requires_grad_(False)
    return model


def checkpointed(reentrant):
    return Custom(
        lambda m, x: m.head(checkpoint(m.body, m.first(x), use_reentrant=reentrant)),
        first=nn.Linear(3, 3),
        body=around(nn.LayerNorm(4)),
        head=nn.Linear(3, 3),
    )


def lookup(table):
    return Custom(lambda m, x: m.head(m.table(x).tanh().mean(1)), table=table, head=nn.Linear(4, 3))


def tokens_and_positions(m, x):
    x = torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.positions
    return m.head((m.scale * x - m.shift).tanh().mean(1))


def vectors():
    return torch.randn(6, 3)


def sequences():
    return torch.randn(6, 5, 4)


def images():
    return torch.randn(6, 2, 5, 5)


def words(length=5):
    return torch.randint(3, (6, length))


FAST, POOLED, DIFFERENCES = "fast", "whole-batch", "finite differences"

# name: (model, input, the route expected)
ZOO = {
    "tanh": (lambda: mlp(3, 5, 4, 3), vectors, FAST),
    "relu": (lambda: mlp(3, 5, 3, activation=lambda: nn.ReLU(inplace=True)), vectors, FAST),
    "dropout": (lambda: around(nn.Dropout(0.5)), vectors, FAST),
    "layer_norm": (lambda: around(nn.LayerNorm(4)), vectors, FAST),
    "rms_norm": (lambda: around(nn.RMSNorm(4)), vectors, FAST),
    "batch_norm": (lambda: around(nn.BatchNorm1d(4).eval()), vectors, FAST),
    "batch_statistics": (
        lambda: around(nn.BatchNorm1d(4, track_running_stats=False)),
        vectors,
        POOLED,
    ),
    "mixed_examples": (
        lambda: around(Custom(lambda m, x: x + 0.05 * x.roll(1, 0))),
        vectors,
        POOLED,
    ),
    "group_norm_silu": (
        lambda: image(nn.Conv2d(2, 4, 3, stride=2), nn.GroupNorm(2, 4), nn.SiLU()),
        images,
        FAST,
    ),
    "instance_norm": (
        lambda: image(nn.Conv2d(2, 2, 3), nn.InstanceNorm2d(2, affine=True), nn.Tanh()),
        images,
        POOLED,
    ),
    "relu_cnn": (
        lambda: image(
            nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3).eval(), nn.ReLU(), nn.MaxPool2d(2)
        ),
        images,
        FAST,
    ),
    "grouped_dilated": (
        lambda: image(nn.Conv2d(2, 4, 2, (2, 1), (1, 0), 2, groups=2), nn.Tanh()),
        images,
        FAST,
    ),
    "wide_convolution": (lambda: image(nn.Conv2d(2, 6, 4), nn.GELU()), images, FAST),
    "circular": (
        lambda: image(nn.Conv1d(5, 2, 3, padding="same", padding_mode="circular"), nn.Tanh()),
        sequences,
        FAST,
    ),
    "transposed": (
        lambda: image(nn.ConvTranspose1d(5, 2, 3, 2, 1, output_padding=1), nn.Tanh()),
        sequences,
        FAST,
    ),
    "volume": (
        lambda: image(nn.Unflatten(1, (1, 2)), nn.Conv3d(1, 2, 2, 2), nn.Tanh()),
        images,
        FAST,
    ),
    "weight_norm": (
        lambda: around(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))),
        vectors,
        FAST,
    ),
    "attention": (lambda: encoder(True), sequences, FAST),
    "attention_time_major": (lambda: encoder(False), sequences, FAST),
    "free_standing": (
        lambda: Custom(
            tokens_and_positions,
            token=free(1, 1, 4),
            positions=free(6, 4),
            scale=free(4),
            shift=free(),
            head=nn.Linear(4, 3),
        ),
        sequences,
        FAST,
    ),
    "position_table_as_long_as_the_batch": (
        lambda: Custom(
            lambda m, x: m.head((m.table(x) + m.places(torch.arange(6).to(x))).tanh().mean(1)),
            table=nn.Embedding(3, 4),
            places=nn.Embedding(6, 4),
            head=nn.Linear(4, 3),
        ),
        lambda: words(6),
        FAST,
    ),
    "low_rank_update": (
        lambda: Custom(
            lambda m, x: m.head((x @ (m.a @ m.b)).tanh()),
            a=free(3, 2),
            b=free(2, 4),
            head=nn.Linear(4, 3),
        ),
        vectors,
        FAST,
    ),
    "einsum": (
        lambda: Custom(
            lambda m, x: m.head(torch.einsum("btd,tde->be", x, m.w).tanh()),
            w=free(5, 4, 2),
            head=nn.Linear(2, 3),
        ),
        sequences,
        POOLED,
    ),
    "embedding": (lambda: lookup(nn.Embedding(3, 4)), words, FAST),
    "long_embedding": (lambda: lookup(nn.Embedding(3, 4)), lambda: words(9), FAST),
    "sparse_embedding": (lambda: lookup(nn.Embedding(3, 4, sparse=True)), words, FAST),
    "tied": (tied, words, FAST),
    "tied_thrice": (tied_thrice, words, FAST),
    "two_names": (two_names, vectors, FAST),
    "unused": (lambda: Custom(lambda m, x: m.net(x), net=around(), spare=free(5)), vectors, FAST),
    "frozen": (frozen, vectors, FAST),
    "lstm": (
        lambda: Custom(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.LSTM(4, 3, batch_first=True)),
        sequences,
        "",
    ),
    "checkpoint": (lambda: checkpointed(False), vectors, FAST),
    "reentrant_checkpoint": (lambda: checkpointed(True), vectors, DIFFERENCES),
    "once_differentiable": (
        lambda: around(Custom(lambda m, x: OnceSquare.apply(x))),
        vectors,
        DIFFERENCES,
    ),
    "custom_function": (lambda: around(Custom(lambda m, x: TwiceSquare.apply(x))), vectors, FAST),
    "embedding_bag": (
        lambda: nn.Sequential(nn.EmbeddingBag(3, 4), nn.Tanh(), nn.Linear(4, 3)),
        words,
        DIFFERENCES,
    ),
}


def build(name):
    """The model, away from its initial values, and a batch."""
    make_model, make_input, _ = ZOO[name]
    model, x = make_model(), make_input()
    model(x)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model, (x, torch.randint(3, (6,)))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
