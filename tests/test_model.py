"""What `DiffusionModel` adds to a network: mixed precision and activation checkpointing."""

import copy

import pytest
import torch
from torch import nn

from conftest import create_inputs, create_tiny_model, flatten_gradients
from nanoturbo.model import find_wide_layers


@pytest.mark.parametrize(
    "name, value",
    [("recompute", True), ("precision", torch.bfloat16), ("precision", torch.float16)],
)
def test_memory_saving_options_keep_the_gradient_and_return_fp32(name, value):
    reference = create_tiny_model().requires_grad_()
    changed = copy.deepcopy(reference)
    setattr(changed, name, value)
    inputs = create_inputs()
    for model in (reference, changed):
        v = model(*inputs)
        v.square().sum().backward()
        assert v.dtype == torch.float32
    expected = flatten_gradients(reference)
    error = (flatten_gradients(changed) - expected).norm() / expected.norm()
    assert error < 1e-6 if name == "recompute" else 0 < error < 0.05


def test_wide_layers_are_ungrouped_and_have_more_than_16_channels():
    wide_layers = [nn.Linear(17, 17), nn.Conv2d(17, 40, 3)]
    others = [nn.Linear(16, 99), nn.Conv2d(99, 3, 3), nn.Conv2d(40, 40, 1, groups=2)]
    model = nn.Sequential(*wide_layers, *others, nn.Embedding(20, 20))
    assert list(find_wide_layers(model)) == ["0", "1"]
