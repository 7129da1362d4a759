from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import labelnoise_torch as ln

from ..reference import mlp
from ..training import blobs


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"frozen": True, "slots": True}])
def test_a_batch_that_is_a_dataclass_is_copied_before_the_loss_writes_to_it(options):
    @dataclass(**options)
    class Batch:
        x: torch.Tensor
        rest: dict

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch.x.mul_(2)), batch.rest["y"])

    model, (x, y) = mlp(4, 5, 3), blobs()
    objective = ln.Objective(model, [batch := Batch(x.clone(), {"y": y})], loss_fn=loss_fn)
    for _ in range(2):
        torch.testing.assert_close(objective.loss(), F.cross_entropy(model(2 * x), y).detach())
    assert torch.equal(batch.x, x)
