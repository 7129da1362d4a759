import dataclasses
import math
import pickle

import pytest

import labelnoise_torch as ln


@pytest.mark.parametrize("level", [-0.1, math.nan, math.inf])
@pytest.mark.parametrize(
    ("kind", "name"), [(ln.LabelNoise, "std"), (ln.LabelNoise, "flip"), (ln.IsotropicNoise, "std")]
)
def test_bad_levels_are_named(kind, name, level):
    with pytest.raises(ValueError, match=f"{name} must be finite and not negative"):
        kind(**{name: level})


def test_other_bad_descriptions():
    with pytest.raises(ValueError, match=r"std=.*flip="):
        ln.LabelNoise()
    with pytest.raises(ValueError, match="probability"):
        ln.LabelNoise(flip=1)
    with pytest.raises(ValueError, match="gaussian"):
        ln.LabelNoise(std=1, distribution="normal")
    with pytest.raises(TypeError, match="lambda"):
        ln.CovarianceNoise([[1.0]])


@pytest.mark.parametrize(
    "noise", [ln.LabelNoise(0.1, 0.2), ln.IsotropicNoise(1), ln.CovarianceNoise(abs)]
)
def test_immutable_and_picklable(noise):
    assert pickle.loads(pickle.dumps(noise)) == noise
    with pytest.raises(dataclasses.FrozenInstanceError):
        noise.std = 2
