"""Selecting the device and the precision. GPUs are mocked."""

import pytest
import torch

from conftest import CPU, create_tiny_model
from nanoturbo.configs import TrainingConfig
from nanoturbo.device import prepare_model, select_device, select_precision, set_seed
from nanoturbo.messages import UserError


@pytest.fixture
def unusable_gpu(monkeypatch):
    def raise_cuda_error(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available\nCUDA kernel errors might...")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)


def test_auto_falls_back_from_an_unusable_gpu_and_prints_the_reason_once(unusable_gpu, capsys):
    assert select_device("auto") == select_device("auto") == CPU
    reason = "torch cannot use this GPU (CUDA error: no kernel image is available)"
    assert capsys.readouterr().err == f"Using the CPU, because {reason}.\n"


def test_requesting_an_unusable_gpu_is_an_error(unusable_gpu):
    with pytest.raises(UserError, match="--device cuda: .*no kernel image"):
        select_device("cuda")


def test_more_processes_than_gpus_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=r"--nproc-per-node \(2\) must be <= the GPU count \(1\)"):
        select_device("auto")


@pytest.mark.parametrize("major, expected", [(7, torch.float16), (8, torch.bfloat16)])
def test_gpu_precision_is_bf16_only_where_it_is_native(monkeypatch, major, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 5))
    assert select_precision("auto", torch.device("cuda"), 1000) == expected
    assert select_precision("fp32", torch.device("cuda"), 1000) == torch.float32


@pytest.mark.parametrize("is_native", [True, False])
def test_cpu_precision_is_bf16_only_for_a_large_model_where_it_is_native(monkeypatch, is_native):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    assert select_precision("auto", CPU, 800_000) == torch.float32
    assert (select_precision("auto", CPU, 35_000_000) == torch.bfloat16) == is_native


def test_small_model_recomputes_activations_only_on_request():
    assert not prepare_model(create_tiny_model(), TrainingConfig("cpu")).recompute
    assert prepare_model(create_tiny_model(), TrainingConfig("cpu", recompute=True)).recompute


def test_each_seed_step_and_rank_has_its_own_repeatable_random_numbers():
    values = []
    for numbers in [(0, 1, 0), (1, 0, 0), (0, 0, 1), (0, 1, 1), (0, 1, 0)]:
        set_seed(*numbers)
        values.append(torch.rand(()).item())
    assert len(set(values)) == 4 and values[0] == values[-1]
