import pytest
import torch

from labelnoise_torch.support.randomness import generator_for, signs


@pytest.mark.parametrize("length", [13, 8 * 512 + 3])
def test_signs_are_fair_and_independent(length):
    generator, like = generator_for(torch.device("cpu"), 0), torch.zeros((), dtype=torch.float64)
    draws = torch.stack([signs((length,), like, generator) for _ in range(2000)])
    assert draws.dtype == like.dtype and (draws.abs() == 1).all()
    ends = draws[:, [*range(9), -3, -2, -1]]
    torch.testing.assert_close(ends.T @ ends / 2000, torch.eye(12).to(like), rtol=0, atol=0.1)
    assert ends.mean(0).abs().max() < 0.1
