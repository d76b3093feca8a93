"""Training on CUDA: precision, host synchronization, graph replay and --compile."""

import copy
from pathlib import Path

import pytest
import torch

import blockcausal_dmd
import common
import dmd2_lora
import repa
import sra
from conftest import (
    DINO_FLAG,
    FRECHET_FLAGS,
    create_inputs,
    create_tiny_model,
    create_tiny_unet,
    flatten_gradients,
    read_log_rows,
    run_blockcausal,
    run_dmd2,
    run_repa,
    run_sra,
)
from nanoturbo.cuda_graph import WARMUP_CALLS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

TRAINER_CLASSES = [
    repa.Trainer,
    sra.Trainer,
    dmd2_lora.Trainer,
    blockcausal_dmd.FlowTrainer,
    blockcausal_dmd.DMDTrainer,
]
COMMANDS = {
    "repa": (run_repa, f"--variant dino {DINO_FLAG} --mirror --warmup 0"),
    "sra": (run_sra, "--variant staged --refresh 3 --warmup 0"),
    "sra-hybrid": (run_sra, f"--variant hybrid {DINO_FLAG} --warmup 0"),
    "dmd2": (run_dmd2, "--cfg 2 --ramp 6"),
    "dmd2-coupled": (run_dmd2, "--cfg 2 --ramp 6 --ca coupled"),
    "dmd2-unet": (run_dmd2, f"--teacher ddpm {FRECHET_FLAGS}"),
    "video": (run_blockcausal, "--teacher-steps 6 --forcing-steps 6"),
}


@pytest.fixture(autouse=True)
def disable_tf32(monkeypatch):
    """By default, cuDNN's fp32 convolutions have fp16's mantissa and are not deterministic."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def replays(monkeypatch):
    """Has one item for each replay of a CUDA graph."""
    calls = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: calls.append(1) or replay(g))
    return calls


def train_on_gpu(name, flags):
    run_command, command_flags = COMMANDS[name]
    run_command(f"{command_flags} --device cuda {flags}")


def read_flat_weights(directory):
    weights = common.read_weights(Path(directory, "model.safetensors"))[0]
    return torch.cat([weights[key].flatten() for key in sorted(weights)])


def compute_relative_difference(actual, expected, after_first_step):
    """The distance between two runs' weights, as a fraction of what training changed."""
    actual, expected, first = map(read_flat_weights, (actual, expected, after_first_step))
    assert (expected - first).norm() > 0
    return float((actual - expected).norm() / (expected - first).norm())


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-5), ("fp16", 5e-3), ("bf16", 4e-2)])
@pytest.mark.parametrize("network", ["pixeldit", "unet"])
def test_gpu_velocity_and_gradient_match_the_cpu(network, precision, tolerance):
    def compute_outputs(device, precision):
        config = common.TrainingConfig(device, precision=precision)
        model = common.prepare_model(copy.deepcopy(initial_model), config).requires_grad_()
        v = model(x.to(device), (0.1 + 0.8 * t).to(device), y.to(device))
        v.square().sum().backward()
        return v.cpu(), flatten_gradients(model).cpu()

    initial_model = create_tiny_model() if network == "pixeldit" else create_tiny_unet()
    x, t, y = create_inputs(4, (2, 3, 8, 8) if network == "pixeldit" else (3, 8, 8))
    if network == "unet":  # its timestep embedding takes the sine of angles up to 1,000
        tolerance = max(tolerance, 2e-4)
    outputs = zip(compute_outputs("cuda", precision), compute_outputs("cpu", "fp32"), strict=True)
    for actual, expected in outputs:
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["repa", "sra", "sra-hybrid", "dmd2", "dmd2-unet", "video"])
def test_replayed_steps_never_synchronize_and_the_run_resumes_on_a_cpu(
    tiny_files, replays, monkeypatch, name, precision
):
    def forbid_synchronization(train_step):
        def run_step(trainer, step):
            torch.cuda.set_sync_debug_mode("error" if step > WARMUP_CALLS + 1 else "default")
            try:
                return train_step(trainer, step)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return run_step

    with monkeypatch.context() as patch:
        patch.setattr(dmd2_lora.FrechetTerm, "REFIT_INTERVAL", 11)  # a refit does synchronize
        for cls in TRAINER_CLASSES:
            patch.setattr(cls, "train_step", forbid_synchronization(cls.train_step))
        train_on_gpu(name, f"--out run --steps 10 --precision {precision}")
    assert len(replays) >= 10 - WARMUP_CALLS
    train_on_gpu(name, "--out run --steps 11 --device cpu")
    assert [row["step"] for row in read_log_rows("run")] == [10, 11]


@pytest.mark.parametrize("name", COMMANDS)
def test_graph_replay_trains_the_same_weights_as_ordinary_calls(
    tiny_files, replays, monkeypatch, name
):
    train_on_gpu(name, "--precision fp32 --steps 12 --out replayed")
    replay_count = len(replays)
    monkeypatch.setattr(common, "capture_cuda_graph", lambda update, model: update)
    train_on_gpu(name, "--precision fp32 --steps 12 --out ordinary")
    train_on_gpu(name, "--precision fp32 --steps 1 --out first")
    assert len(replays) == replay_count >= 12 - WARMUP_CALLS
    assert compute_relative_difference("replayed", "ordinary", "first") < 1e-2
    actual, expected = (read_log_rows(out)[-1] | {"seconds": 0} for out in ("replayed", "ordinary"))
    assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", ["repa", "dmd2", "dmd2-unet"])
def test_a_resumed_gpu_run_equals_an_uninterrupted_one(tiny_files, name):
    train_on_gpu(name, "--precision fp32 --steps 12 --out whole")
    train_on_gpu(name, "--precision fp32 --steps 1 --out first")
    for steps in (5, 12):
        train_on_gpu(name, f"--precision fp32 --steps {steps} --out parts")
    assert compute_relative_difference("parts", "whole", "first") < 1e-2


def test_a_gpu_distils_from_noised_data_without_a_graph(tiny_files, replays):
    run_dmd2("--preset anima --data data.npz --device cuda --steps 4 --out run")
    assert read_log_rows("run")[-1]["step"] == 4
    assert not replays


@pytest.mark.parametrize("name", ["repa", "sra", "dmd2"])
def test_compiled_training_gives_the_same_losses(tiny_files, skip_previews, name):
    torch.compiler.reset()
    statistics = torch._dynamo.utils.counters["stats"]
    graph_count = statistics["unique_graphs"]
    train_on_gpu(name, "--precision fp32 --steps 6 --out compiled --compile")
    assert statistics["unique_graphs"] > graph_count
    train_on_gpu(name, "--precision fp32 --steps 6 --out eager")
    actual, expected = (read_log_rows(out)[-1] | {"seconds": 0} for out in ("compiled", "eager"))
    assert actual == pytest.approx(expected, rel=2e-2, abs=1e-3)
