import numpy as np
import pytest
import torch

from nanoturbo.datasets import open_data
from nanoturbo.shapes import SHAPE_NAMES, compute_signed_distance, render_shapes

# The mean level of `render_shapes(chunk, 4)` for each class, as release 45bfc4f rendered it.
RELEASED_MEANS = [
    105.663,
    103.615,
    101.209,
    117.483,
    106.193,
    123.854,
    125.085,
    114.074,
    119.243,
    116.415,
]


def test_shapes_are_deterministic_balanced_and_varied():
    data = open_data("shapes")
    rng_state = torch.get_rng_state()
    assert np.bincount(data.labels).tolist() == [2000] * 10
    assert data.class_names == SHAPE_NAMES
    balls = torch.stack(list(data.stream(range(100)))).float()
    assert torch.equal(rng_state, torch.get_rng_state())
    assert torch.equal(balls[7], next(open_data("shapes").stream([7])).float())
    for index in (0, 16):  # the ground, then the solid, in every channel
        assert balls[:, :, index, index].std(0).min() > 25


def test_pixels_match_the_release():
    means = [render_shapes(chunk, 4).mean() for chunk in range(10)]
    assert means == pytest.approx(RELEASED_MEANS, abs=2e-3)  # CPUs may round a few levels apart


@pytest.mark.parametrize("shape", SHAPE_NAMES)
def test_signed_distance_is_1_lipschitz_and_changes_sign(shape):
    points = 3 * torch.rand(2, 3, 2000) - 1.5
    first, second = (compute_signed_distance(shape, *xyz) for xyz in points)
    assert ((first - second).abs() <= 1.01 * (points[0] - points[1]).norm(dim=0)).all()
    assert first.min() < 0 < first.max()
