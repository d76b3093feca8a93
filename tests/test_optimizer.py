"""Adam, Muon, loss scaling and the learning rate."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from conftest import CPU, SEEDS, run_repa
from nanoturbo.messages import UserError
from nanoturbo.model import autocast
from nanoturbo.optimizer import Optimizer, get_learning_rate, orthogonalize


def test_learning_rate_warms_up_linearly_and_decays_as_the_inverse_square_root():
    rates = [get_learning_rate(2, step, 10, 100) for step in (1, 5, 10, 100, 400)]
    assert rates == pytest.approx([0.2, 1, 2, 2, 1])
    assert {get_learning_rate(2, step, 0, 0) for step in (1, 10**6)} == {2}


@given(SEEDS, st.integers(4, 20), st.booleans())
def test_orthogonalize_keeps_the_singular_vectors_and_moves_the_values_to_1(seed, n, is_tall):
    torch.manual_seed(seed)
    matrices = torch.randn((2, 3 * n, n) if is_tall else (2, n, 3 * n))
    matrices[1] *= 100
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    for core in u.mT @ orthogonalize(matrices) @ vh.mT:
        assert_close(core, core.diag().diag(), atol=1e-3, rtol=0)
        assert core.diag().min() > 0.65 and core.diag().max() < 1.25


@pytest.mark.parametrize("precision", [torch.float32, torch.float16])
def test_optimizer_equals_torchs_adam_after_clipping_at_any_loss_scale(precision):
    layer = nn.Linear(20, 20)
    reference = copy.deepcopy(layer)
    optimizer = Optimizer(layer, precision, (0.8, 0.9))
    adam = torch.optim.Adam(reference.parameters(), 0.01, (0.8, 0.9))
    for x in 9 * torch.randn(5, 8, 20):
        optimizer.backward(layer(x).square().mean())
        adam.zero_grad()
        reference(x).square().mean().backward()
        assert_close(optimizer.step(0.01), nn.utils.clip_grad_norm_(reference.parameters(), 1))
        adam.step()
    assert_close(layer.state_dict(), reference.state_dict())


@pytest.mark.parametrize("stack_elements", [1, 1 << 24])
def test_muon_equals_torchs_muon_for_any_stack_size(monkeypatch, stack_elements):
    monkeypatch.setattr("nanoturbo.optimizer.MAX_STACK_ELEMENTS", stack_elements)
    model = nn.Sequential(nn.Linear(20, 40), nn.Linear(40, 20), nn.Linear(20, 40))
    initial_weights = [layer.weight.detach().clone() for layer in model]
    matrices = [nn.Parameter(weight.clone()) for weight in initial_weights]
    optimizer = Optimizer(model, torch.float32, muon=True)
    muon = torch.optim.Muon(matrices, 0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for layer, matrix in zip(model, matrices, strict=True):
            matrix.grad = torch.randn_like(matrix) / 100  # below the clipping threshold
            layer.weight.grad = matrix.grad.clone()
        optimizer.step(0.01)
        muon.step()
    for layer, matrix, initial in zip(model, matrices, initial_weights, strict=True):
        assert (layer.weight - matrix).norm() < 0.03 * (matrix - initial).norm()  # torch uses bf16


def test_fp16_overflow_halves_the_scale_and_changes_no_weight():
    layer = nn.Linear(20, 20)
    initial_weights = copy.deepcopy(layer.state_dict())
    optimizer = Optimizer(layer, torch.float16, muon=True)
    with autocast(CPU, torch.float16):
        optimizer.backward(layer(torch.randn(4, 20)).float().sum() * 100)
    assert optimizer.step(0.1) == 0 and optimizer.loss_scale == 2**13
    assert_close(layer.state_dict(), initial_weights, atol=0, rtol=0)


def test_persistent_fp16_overflow_stops_the_run(tiny_files, monkeypatch):
    backward = Optimizer.backward
    monkeypatch.setattr(Optimizer, "backward", lambda self, loss: backward(self, loss * math.inf))
    with pytest.raises(UserError, match="By step 20, .* not finite"):  # 14 halvings reach 1
        run_repa("--precision fp16 --steps 40")
