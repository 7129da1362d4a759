import copy
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

import labelnoise_torch as ln

from ..checkpoints.models import network, objective_of
from ..reference import flat
from ..training import blobs, same_state


def loss_at(model, x):
    nn.utils.vector_to_parameters(x, (own := copy.deepcopy(model)).parameters())
    return F.cross_entropy(own(blobs()[0]), blobs()[1]).detach()


@pytest.mark.parametrize("directions", ["random", "top", torch.randn(2, 63)])
def test_each_entry_is_the_loss_at_its_point(directions):
    objective, x = objective_of(model := network()), flat(network(1).parameters())
    found = ln.landscape(objective, x, directions=directions, points=3)
    for (i, a), (j, b) in product(enumerate(found.offsets), repeat=2):
        point = x + a * found.directions[0] + b * found.directions[1]
        torch.testing.assert_close(found.losses[i, j], loss_at(model, point))
    assert found.offsets[1] == 0 and same_state(model, network())


def test_random_directions_have_the_size_of_each_filter():
    model = nn.Sequential(
        nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 3), nn.Flatten(), nn.Linear(4, 3)
    )
    model[1].weight.data[0] *= 50
    first, second = (ln.landscape(objective_of(model), points=2, seed=s) for s in (0, 1))
    kernel, bias, matrix, _ = first.directions[1].split([6, 2, 12, 3])
    torch.testing.assert_close(kernel.view(2, 3).norm(dim=1), model[1].weight.norm(dim=(1, 2)))
    torch.testing.assert_close(matrix.view(3, 4).norm(dim=1), model[3].weight.norm(dim=1))
    assert not bias.any() and not torch.equal(first.directions, second.directions)
    assert torch.equal(first.losses, ln.landscape(objective_of(model), points=2, seed=0).losses)


def test_the_top_directions_of_a_bowl():
    bowl = ln.Objective.from_function(
        lambda x: x.square() @ torch.tensor([1, 8, 2.0]), torch.zeros(3)
    )
    found = ln.landscape(bowl, directions="top", points=3)
    torch.testing.assert_close(found.losses[1:, 1:], torch.tensor([[0, 0.25], [1, 1.25]]))
    assert ln.landscape(bowl, directions="top", dimensions=1, radius=2).losses.shape == (21,)


def test_the_way_to_a_checkpoint_takes_its_statistics_along(tmp_path):
    torch.save(network(1).state_dict(), tmp_path / "b.pt")
    found = ln.landscape(objective_of(model := network()), directions=tmp_path / "b.pt")
    assert found.offsets[[5, 15]].tolist() == [0, 1] and same_state(model, network())
    ends = torch.stack([objective_of(network(seed)).loss() for seed in (0, 1)])
    torch.testing.assert_close(found.losses[[5, 15]], ends)
    assert not torch.isclose(ends[1], loss_at(model, flat(network(1).parameters())))


def test_a_loss_that_overflows_leaves_a_gap_and_the_axes_follow_the_directions():
    wall = ln.Objective.from_function(lambda x: (100 * x[0]).exp().log1p(), torch.zeros(2))
    plane = ln.landscape(wall, directions=torch.eye(2), points=5)
    assert plane.losses.isinf().sum() == 5
    for path in plane.plot(Figure().subplots()).collections[0].get_paths():
        assert path.vertices[:, 1].min() == -1  # each level is a strip from top to bottom
    line = ln.landscape(wall, directions=torch.ones(2), radius=(0, 0.1), points=3)
    assert line.plot(Figure().subplots()).lines[0].get_ydata().tolist() == line.losses.tolist()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"directions": "eigen"}, '"random", "top"'),
        ({"directions": torch.ones(3, 63)}, "one or two"),
        ({"directions": torch.ones(5)}, "directions must be a flat tensor of the 63"),
        ({"points": 1}, "2 or more"),
        ({"points": 10**6}, "limit"),
        ({"radius": 0}, "radius must be above 0"),
        ({"radius": (1, 0)}, "rising pair"),
        ({"dimensions": 3}, "1 or 2"),
    ],
)
def test_refusal(options, words):
    with pytest.raises(ValueError, match=words):
        ln.landscape(objective_of(network()), **options)
