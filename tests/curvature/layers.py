"""Layers that the second pass of the trace has to get right, and a language model to try on."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from ..reference import dense_hessian, trainable
from .zoo import Custom, around, build, cross_entropy, image, images, vectors


def activation(function):
    return deep(Custom(lambda m, x: function(x.clone())))


def written_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))


def used_twice(x):
    inner = (x * x).sin()
    return (inner.exp() * x).softmax(1) + inner


def complex_sine(x):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(1, (2, 2))).sin()).flatten(1)


def deep(*middle):
    """A layer below the one that feeds the middle needs its gradient passed on."""
    return around(nn.Tanh(), nn.Linear(4, 4), *middle)


def repeated_look_up():
    """For each example its gradient has to be written out, and for a whole batch it does not."""

    def forward(m, x):
        return (m.norm(x) + m.table(torch.tensor([0, 1, 0, 1])).flatten()).tanh()

    norm = nn.BatchNorm1d(4, track_running_stats=False)
    return around(Custom(forward, norm=norm, table=nn.Embedding(2, 1)))


LAYERS = {
    "GELU right after a layer": (lambda: deep(nn.GELU()), vectors),
    "SiLU right after a norm": (lambda: deep(nn.LayerNorm(4), nn.SiLU()), vectors),
    "complex numbers": (lambda: activation(complex_sine), vectors),
    "a power of a constant": (lambda: activation(lambda x: torch.full((4,), 1.5) ** x), vectors),
    "written-out GELU": (lambda: activation(written_out_gelu), vectors),
    "two chains on one input": (
        lambda: activation(lambda x: F.silu(x) + F.gelu(x).flip(1)),
        vectors,
    ),
    "a chain that leaks": (lambda: activation(used_twice), vectors),
    "batch statistics on images": (
        lambda: image(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2, track_running_stats=False), nn.ReLU()),
        images,
    ),
    "two batch norms": (
        lambda: image(
            *(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2, track_running_stats=False), nn.ReLU()),
            *(
                nn.Conv2d(2, 2, 1, groups=2),
                nn.BatchNorm2d(2, track_running_stats=False),
                nn.ReLU(),
            ),
        ),
        images,
    ),
    "a repeated look-up after a batch norm": (repeated_look_up, vectors),
    "a norm that is used twice": (lambda: around(*[nn.LayerNorm(4)] * 2), vectors),
    "a norm without weights": (lambda: around(nn.LayerNorm(4, elementwise_affine=False)), vectors),
}
FROM_THE_ZOO = [
    *("layer_norm", "rms_norm", "batch_statistics", "mixed_examples", "grouped_dilated", "tied"),
    *("wide_convolution", "transposed", "attention_time_major", "free_standing", "tied_thrice"),
    *("position_table_as_long_as_the_batch", "weight_norm", "checkpoint"),
]


def build_layers(name):
    """One of these, or of the zoo."""
    if name not in LAYERS:
        return build(name)
    model, batch = LAYERS[name][0](), (LAYERS[name][1](), torch.arange(6) % 3)
    model(batch[0])
    for parameter in model.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    return model, batch


def repeated(batch, times=90):
    """It has the same Hessian, and layers that are large enough for the shortcuts to be taken."""
    return tuple(torch.cat([each] * times) for each in batch)


@functools.cache
def _hessian(name):
    torch.manual_seed(0)
    model, batch = build_layers(name)
    return dense_hessian(model, lambda: cross_entropy(model, batch))


def with_hessian(name):
    """The model, its batch and the Hessian of their cross-entropy, which the tests share."""
    hessian = _hessian(name)
    torch.manual_seed(0)
    model, batch = build_layers(name)
    return model.eval(), batch, hessian


def diagonal_blocks(model, hessian, scale=None):
    """The share of each parameter in the trace."""
    squares = nn.utils.parameters_to_vector(trainable(model)).detach().square() if scale else 1
    pieces = (squares * hessian.diagonal()).split([p.numel() for p in trainable(model)])
    return torch.stack([piece.sum() for piece in pieces])


def true_shares(model, loss, scale=None):
    return diagonal_blocks(model, dense_hessian(model, loss), scale)


def shares_of(estimate):
    return torch.tensor(list(estimate.by_parameter.values()))


def language_model(is_tied, vocabulary=5, width=3):
    def forward(m, tokens):
        x = m.table(tokens) + m.places(torch.arange(tokens.shape[1]))
        mixed = (x @ x.mT / width).softmax(-1) @ x
        return m.head(m.norm(x + written_out_gelu(m.mix(mixed))))

    model = Custom(
        forward,
        table=nn.Embedding(vocabulary, width),
        places=nn.Embedding(6, width),
        mix=nn.Linear(width, width),
        norm=nn.LayerNorm(width),
        head=nn.Linear(width, vocabulary),
    )
    if is_tied:
        model.head.weight = model.table.weight
    return model


def flat(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())
