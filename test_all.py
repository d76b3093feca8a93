"""The methods and the commands, checked against closed-form mathematics or another library.

pytest                              offline; this file and the package's tests in tests/
pytest -m "peers or downloads"      needs the `peers` extra and the network
"""

import contextlib
import copy
import csv
import functools
import hashlib
import http.server
import importlib
import io
import itertools
import json
import math
import os
import re
import shlex
import shutil
import signal
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.spatial
import scipy.stats
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bench.video
import blockcausal_dmd
import blockcausal_dmd as video
import common
import dmd2_lora
import fid
import repa
import sra
from common import Frames, ModelMetadata, PixelDiT, Sampler, UserError
from conftest import (
    ARCHITECTURE_FLAGS,
    BLOCKCAUSAL_FLAGS,
    CPU,
    DINO_FLAG,
    DMD2_FLAGS,
    FRECHET_FLAGS,
    ROOT,
    SEEDS,
    TEACHER_FLAGS,
    TINY_ARCH,
    TINY_UNET_CONFIG,
    create_inputs,
    create_tiny_model,
    create_tiny_unet,
    flatten_gradients,
    make_pixels,
    randomize,
    read_images,
    read_log_rows,
    read_tree,
    record_calls,
    run_blockcausal,
    run_dmd2,
    run_python,
    run_repa,
    run_sampling,
    run_script,
    run_sra,
    run_torchrun,
    save_image,
)
from dmd2_lora import Backbone, LoRA, Prompts, StudentPrediction
from nanoturbo.datasets import BUILT_IN_CLASS_NAMES, create_array_dataset
from nanoturbo.noise_schedule import NoiseSchedule
from nanoturbo.pixeldit import PixelDiTConfig
from nanoturbo.shapes import render_shapes
from nanoturbo.unet import UNet


def compute_gaussian_velocity(x, t, mean, std):
    """E[ε - x0 | x_t] when x0 ~ N(mean, std²)."""
    t = common.broadcast_timestep(t, x)
    return (t - (1 - t) * std**2) / ((1 - t) ** 2 * std**2 + t**2) * (x - (1 - t) * mean) - mean


def read_saved_weights(directory, name="model"):
    return common.read_weights(Path(directory, f"{name}.safetensors"))[0]


def read_model_bytes(directory):
    return Path(directory, "model.safetensors").read_bytes()


def read_checkpoint(directory):
    return torch.load(Path(directory, "checkpoint.pt"), weights_only=True)


def assert_same_images(actual_directory, expected_directory):
    """Equal but for rounding to 8 bits."""
    actual, expected = map(read_images, (actual_directory, expected_directory))
    assert actual.shape == expected.shape and np.abs(actual - expected).max() <= 1


# ---- common.py: flow matching -----------------------------------------------------------------


@given(SEEDS, st.sampled_from([(3,), (3, 4, 4), (2, 3, 4, 4)]), st.integers(1, 4))
def test_true_velocity_has_no_loss_and_recovers_the_image(seed, shape, batch_size):
    torch.manual_seed(seed)
    x0, t, _ = create_inputs(batch_size, shape)
    noise = torch.randn_like(x0)
    x_t = common.add_noise(x0, t, noise)
    assert_close(x_t[-1], (1 - t[-1]) * x0[-1] + t[-1] * noise[-1])
    assert_close(common.predict_x0(x_t, t, noise - x0), x0)
    assert common.flow_loss(noise - x0, x0, noise, t) == 0


@given(st.floats(0.01, 1))
def test_flow_loss_is_on_the_velocity_above_the_knee_and_on_the_image_below(timestep):
    x0, noise, v = torch.randn(3, 2, 3, 4, 4)
    t = torch.full((2,), timestep)
    x_hat = common.predict_x0(common.add_noise(x0, t, noise), t, v)
    expected = F.mse_loss(v, noise - x0) if timestep > 0.4 else F.mse_loss(x_hat, x0) / 0.4**2
    assert_close(common.flow_loss(v, x0, noise, t, knee=0.4), expected)


def test_timesteps_and_dropped_labels_follow_their_distributions():
    logits = common.sample_logit_normal(2000, 0.6, 1.3, CPU).logit()
    assert scipy.stats.kstest(logits, scipy.stats.norm(0.6, 1.3).cdf).pvalue > 0.01
    strata = (50 * common.sample_stratified(50, CPU)).long().tolist()
    assert strata != sorted(strata) == list(range(50))
    labels = common.drop_labels(torch.zeros(10_000), null=1)
    assert labels.mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("method, order", [("euler", 1), ("ab2", 2)])
def test_samplers_converge_to_the_exact_flow_at_their_order(method, order):
    def compute_error(steps):
        sampler = Sampler(method, steps)
        x = sampler(lambda x, t, y: compute_gaussian_velocity(x, t, 1, 0.5), noise.clone, 0, 0)
        return (x - (1 + 0.5 * noise)).abs().max()

    noise = torch.randn(8, 1, dtype=torch.float64)
    assert math.log2(compute_error(100) / compute_error(200)) == pytest.approx(order, abs=0.15)


def test_renoise_sampler_adds_fresh_noise_at_the_next_timestep():
    # With v = 0, the result is (1 - ½)·ε₁ + ½·ε₂: variance ½, or 1 if the noise is reused.
    x = Sampler("renoise", 2)(lambda x, t, y: 0 * x, lambda: torch.randn(20000, 1), None, None)
    assert x.var() == pytest.approx(0.5, abs=0.02)


def test_sampler_that_starts_below_1_starts_at_that_timesteps_variance():
    sampler = Sampler("euler", 1, timesteps=[0.8])
    x = sampler(lambda x, t, y: 0 * x, lambda: torch.ones(1, 1), None, None)
    assert x.item() ** 2 == pytest.approx(0.8**2 + 0.2**2)


@given(st.integers(1, 5), st.floats(0, 8))
def test_batched_cfg_equals_two_separate_calls(batch_size, w):
    model = create_tiny_model()
    x, t, y = create_inputs(batch_size)
    null = torch.tensor(3)
    expected = w * model(x, t, y) + (1 - w) * model(x, t, null.expand(batch_size))
    assert_close(common.predict_with_cfg(model, x, t, y, null, w), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "sampler, forward_count",
    [(Sampler(cfg=2), 56), (Sampler(steps=4), 4), (Sampler("ab2", 100, 2, (0.1, 0.9)), 179)],
)
def test_cfg_runs_no_unused_forward_pass(sampler, forward_count):
    row_counts = []
    y = torch.zeros(1)
    sampler(lambda x, t, y: row_counts.append(len(x)) or x, lambda: torch.zeros(1, 1), y, y[0])
    assert sum(row_counts) == forward_count


def test_changing_the_step_count_replaces_stored_timesteps():
    stored = Sampler("renoise", 2, shift=3, timesteps=(1, 0.3))
    assert common.configure_sampler(stored, None, steps=2, cfg=None, timesteps=()) == stored
    assert common.configure_sampler(stored, None, timesteps=[0.9]).get_timesteps() == [0.9, 0]
    timesteps = common.configure_sampler(stored, None, steps=4).get_timesteps()
    assert timesteps == pytest.approx([1, 0.9, 0.75, 0.5, 0])


def test_ema_forgets_its_initial_weights_and_then_uses_its_decay():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    ema = common.EMA(layer, 0.9999)
    nn.init.zeros_(layer.weight)
    for step in range(1, 11):
        ema.update(layer, step)
    assert ema.module.weight.item() == pytest.approx(1 / math.comb(19, 9), rel=1e-4)
    nn.init.ones_(ema.module.weight)
    ema.update(layer, 10**6)
    assert ema.module.weight.item() == pytest.approx(0.9999)


@pytest.mark.parametrize("train, variant", [(run_repa, "dino"), (run_sra, "hybrid")])
def test_micro_batches_give_the_whole_batchs_gradient_and_logged_losses(
    tiny_files, skip_previews, monkeypatch, train, variant
):
    calls = record_calls(monkeypatch, common.Optimizer, "clip_gradients")
    for size in (7, 3):
        flags = f"--init teacher.safetensors --batch-size 7 --micro-batch {size} --out {size}"
        train(f"--variant {variant} {DINO_FLAG} --steps 1 {flags}")
    expected, actual = (torch.cat([g.flatten() for g in gradients]) for _, gradients in calls)
    assert expected.norm() > 0.1
    assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    expected, actual = (read_log_rows(out)[0] | {"seconds": 0} for out in "73")
    assert actual == pytest.approx(expected, rel=1e-4)


@given(SEEDS)
def test_spatial_normalization_removes_what_an_images_tokens_share(seed):
    torch.manual_seed(seed)
    tokens = torch.randn(3, 50, 40) + 6 * torch.randn(3, 1, 40).sign()
    normalized = common.normalize_spatially(tokens)
    assert repa.compute_token_cosine(tokens) == pytest.approx(36 / 37, abs=0.01)
    assert repa.compute_token_cosine(normalized) == pytest.approx(-1 / 49, abs=0.01)
    assert_close(normalized.numpy(), scipy.stats.zscore(tokens.numpy(), 1), atol=1e-4, rtol=0)


@given(SEEDS)
def test_normalized_dmd_gradient_is_invariant_to_each_samples_scale(seed):
    torch.manual_seed(seed)
    tensors = torch.randn(2, 4, 3, 4, 4)
    scale = 0.5 + 9 * torch.rand(4, 1, 1, 1)
    expected = common.normalize_dmd_gradient(*tensors)
    assert_close(common.normalize_dmd_gradient(*tensors * scale), expected)
    assert common.normalize_dmd_gradient(tensors[0], 0 * tensors[1]).isfinite().all()


# ---- repa.py ----------------------------------------------------------------------------------


def test_alignment_loss_compares_directions_patch_by_patch():
    target = torch.randn(2, 5, 7)
    scaled = target * torch.rand(2, 5, 1)
    assert repa.compute_alignment_loss(scaled, target) == pytest.approx(0, abs=1e-6)
    assert repa.compute_alignment_loss(-target, target) == pytest.approx(2)


@pytest.mark.parametrize(
    "size, parameter_count, block_numbers",
    [
        ("b", 184_749_155, [2, 4, 8]),
        ("l", 569_648_963, [4, 7, 14]),
        ("xl", 797_383_203, [4, 8, 16]),
    ],
)
def test_presets_give_the_published_models_and_blocks(size, parameter_count, block_numbers):
    config = common.parse_args(sra.Config, ["--preset", size, "original"], sra.PRESETS)
    with torch.device("meta"):
        model = common.create_pixeldit(config, 1000, config.size)
    assert common.count_parameters(model) == parameter_count
    depths = (sra.HYBRID_DEPTH, repa.ALIGNED_DEPTH, sra.TARGET_DEPTH)
    assert [model.get_block_number(depth) for depth in depths] == block_numbers
    assert (config.lr, config.warmup, config.decay_from) == (1e-4, 0, 0)
    assert (config.batch_size, config.ema, config.sra_weight) == (256, 0.999, 0.04)


def test_alignment_ends_after_align_until(tiny_files, skip_previews):
    directory = run_repa(f"--variant dino {DINO_FLAG} --align-until 2 --steps 3 --save-every 1")
    assert ["dino" in row for row in read_log_rows(directory)] == [True, True, False]


@given(SEEDS)
def test_cka_follows_its_definition_and_ignores_rotation_scale_and_shift(seed):
    torch.manual_seed(seed)
    a = torch.randn(30, 5)
    b = torch.randn(30, 8)
    centering = torch.eye(30) - 1 / 30
    grams = [(centering @ x @ x.T @ centering).flatten() for x in (a, b)]
    expected = F.cosine_similarity(*grams, dim=0).item()
    assert repa.compute_linear_cka(a, b) == pytest.approx(expected, 1e-4)
    rotation = torch.linalg.qr(torch.randn(5, 5)).Q
    assert repa.compute_linear_cka(a, 3 * a @ rotation + 7) == pytest.approx(1, abs=1e-4)


def test_probe_plots_a_row_for_the_images_for_dinov2_and_for_each_block(tiny_files, capsys):
    path = run_script("repa", f"--probe teacher.safetensors {DINO_FLAG} --device cpu")
    rows = capsys.readouterr().out.splitlines()
    assert [row.split(":")[0] for row in rows] == ["DINOv2", "Block 1", "Block 2"]
    assert "CKA with DINOv2 1.00" in rows[0] and "1.00" not in rows[1]
    assert Image.open(path).height == 4 * (26 + 82)


@pytest.mark.parametrize("data", ["data.npz", "unlabeled.npz --size 12"])
def test_any_pixeldit_is_a_target_for_any_data_and_runs_only_the_blocks_needed(
    tiny_files, skip_previews, monkeypatch, data
):
    def load_guarded_model(*arguments, load_model=common.load_model):
        model = load_model(*arguments)
        model.patch_blocks[1].register_forward_hook(lambda *_: pytest.fail("block 2 ran"))
        return model

    np.savez("unlabeled.npz", make_pixels(5, 8, 8, 3))
    monkeypatch.setattr(common, "load_model", load_guarded_model)
    flags = f"--variant dit --dit teacher.safetensors --warmup 0 --steps 40 --data {data}"
    rows = read_log_rows(run_repa(flags))
    assert rows[-1]["dit"] < 0.9 * rows[0]["dit"]


@pytest.mark.parametrize("data, suffix", [("data.npz", "-labelled"), ("other.npz", "-unlabelled")])
def test_frozen_model_gets_our_labels_only_if_it_was_trained_on_our_data(
    tiny_files, skip_previews, data, suffix
):
    np.savez("other.npz", images=make_pixels(12, 8, 8, 3, seed=1), labels=np.arange(12) % 3)
    directory = run_repa(f"--variant dit --dit {run_repa('--steps 1')} --steps 1 --data {data}")
    assert common.read_json(directory / "config.json")["dit_features"].endswith(suffix)


def create_dit_weights(width):
    """A one-block DiT with the keys of Meta's checkpoints."""
    layers = {
        "x_embedder.proj": (width, 4, 2, 2),
        "t_embedder.mlp.0": (width, 256),
        "t_embedder.mlp.2": (width, width),
        "blocks.0.adaLN_modulation.1": (6 * width, width),
        "blocks.0.attn.qkv": (3 * width, width),
        "blocks.0.attn.proj": (width, width),
        "blocks.0.mlp.fc1": (4 * width, width),
        "blocks.0.mlp.fc2": (width, 4 * width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
        "final_layer.linear": (32, width),
    }
    shapes = {"pos_embed": (1, 4, width), repa.DIT_LABEL_TABLE: (1001, width)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {key: torch.randn(shape) / 5 for key, shape in shapes.items()}


@pytest.mark.parametrize("width, heads", [(384, 6), (768, 12), (1024, 16), (1152, 16)])
def test_each_size_of_dit_gets_its_published_head_count(monkeypatch, width, heads):
    monkeypatch.setattr(repa, "encode_latent", lambda weights, x: x)
    monkeypatch.setattr(repa, "run_dit", lambda weights, z, t, y, heads, depth: heads)
    weights = create_dit_weights(4) | {"pos_embed": torch.ones(1, 4, width)}
    _, extract_features = repa.load_latent_dit(weights, {"conv_in.weight": torch.ones(1)})
    assert extract_features(*create_inputs()[::2]) == heads


def test_dit_matches_outputs_recorded_from_metas_code():
    path = ROOT.parent / "shared" / "data" / "dit_vectors.npz"
    if not path.exists():
        pytest.skip("the recorded outputs are not distributed")
    recorded = {key.removeprefix("w."): torch.from_numpy(v) for key, v in np.load(path).items()}
    recorded = {key: v.float() if v.is_floating_point() else v for key, v in recorded.items()}
    tokens = repa.run_dit(recorded, recorded["x"], recorded["t"], recorded["y"], heads=2, depth=2)
    assert_close(tokens, recorded["block2"], atol=1e-4, rtol=0)


@pytest.mark.peers
@pytest.mark.downloads
def test_vae_encoder_matches_diffusers_on_the_real_weights_under_either_naming():
    from diffusers import AutoencoderKL

    peer = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    outputs = []
    peer.encoder.mid_block.register_forward_hook(lambda *call: outputs.append(call[2]))
    peer.save_pretrained("renamed")
    x = torch.from_numpy(render_shapes(0)[:3]).permute(0, 3, 1, 2)[..., :24] / 127.5 - 1
    with torch.no_grad():
        latent = peer.encode(x).latent_dist.mean
    for name in ("sd-vae", "renamed/diffusion_pytorch_model.safetensors"):
        weights = repa.load_vae(name, CPU)
        error = repa.run_vae_to_mid_block(weights, x) - outputs[0]
        assert error.abs().max() < 1e-4 * outputs[0].abs().max()
        assert_close(repa.encode_latent(weights, x), latent, atol=2e-3, rtol=0)


@pytest.mark.downloads
def test_dit_file_is_a_target_through_the_real_vae(tiny_files, skip_previews):
    torch.save(create_dit_weights(64), "DiT.pt")
    rows = read_log_rows(run_repa("--variant dit --dit DiT.pt --steps 200"))
    assert rows[-1]["dit"] < 0.9 * rows[0]["dit"]


def test_teacher_learns_to_generate_each_class(skip_previews):
    colors = np.array([[230, 30, 30], [30, 30, 230]], np.uint8)
    np.savez("data.npz", images=np.tile(colors[:, None, None], (1, 8, 8, 1)), labels=[0, 1])
    model = common.load_model(run_repa("--size 4 --steps 250 --batch-size 16 --lr 0.02"))
    images = np.stack(list(common.generate_images(model, Sampler(steps=8), range(8), 0)))
    assert np.abs(images.mean((1, 2)) - colors[[0, 1] * 4]).max() < 30


@pytest.mark.downloads
def test_aligning_to_the_real_networks_lowers_both_losses_and_saves_a_plain_model(tiny_files):
    directory = run_repa("--variant dino+vae --steps 80")
    first, *_, last = read_log_rows(directory)
    assert last["dino"] < 0.7 * first["dino"] and last["vae"] < 0.97 * first["vae"]
    assert common.load_model(directory).arch.depth == 1


# ---- sra.py -----------------------------------------------------------------------------------


@pytest.fixture
def feature_calls(monkeypatch):
    """For each call of `PixelDiT.run` with taps: the model's first weight, and the arguments."""
    calls = []

    def record_run(model, x, t, y, *frames, run=PixelDiT.run, **options):
        if options.get("taps"):
            weight = model.s_embedder["proj"].weight.detach().clone()
            calls.append((weight, x, t, y, options | {"has_gradient": torch.is_grad_enabled()}))
        return run(model, x, t, y, *frames, **options)

    monkeypatch.setattr(PixelDiT, "run", record_run)
    return calls


@pytest.mark.parametrize("variant, block_number", [("ema", 2), (f"hybrid {DINO_FLAG}", 1)])
def test_sra_target_has_the_same_image_noise_and_label_at_a_lower_t_and_a_later_block(
    tiny_files, skip_previews, feature_calls, variant, block_number
):
    np.savez("data.npz", np.full((3, 8, 8, 3), 255, np.uint8), [0, 1, 2])  # so x0 is 1
    run_sra(f"--variant {variant} --steps 1 --batch-size 200")
    (_, x, t, y, options), (_, x_target, t_target, y_target, target_options) = feature_calls
    assert options == {"taps": [block_number, 2], "has_gradient": True}
    assert target_options == {"taps": [3], "stop": True, "has_gradient": False}
    assert torch.equal(y, y_target) and 5 < (y == 3).sum() < 40
    delta = t - t_target
    assert 0 <= delta.min() < 0.01 and 0.19 < delta.max() <= 0.2 and t_target.min() >= 0
    expected = (x - 1) * common.broadcast_timestep(t_target / t, x)
    assert_close(x_target - 1, expected, atol=1e-4, rtol=0)


def test_snapshot_is_frozen_until_its_refresh_and_can_start_from_another_model(
    tiny_files, skip_previews, feature_calls
):
    run_sra("--variant staged --refresh 3 --steps 7 --init teacher.safetensors")
    online, targets = ([call[0] for call in feature_calls[start::2]] for start in (0, 1))
    initial_model = common.load_model("teacher.safetensors")
    assert torch.equal(online[0], initial_model.s_embedder["proj"].weight)
    copied_steps = [[torch.equal(old, new) for new in online].index(True) for old in targets]
    assert copied_steps == [0, 0, 0, 3, 3, 3, 6]


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_half_precision_snapshot_gives_its_models_features(precision):
    model = create_tiny_model()
    model.precision = precision
    snapshot = sra.take_snapshot(model)
    assert {m.weight.dtype for m in common.find_wide_layers(snapshot).values()} == {precision}
    inputs = create_inputs()
    assert torch.equal(*(sra.extract_target_features(m, *inputs) for m in (snapshot, model)))


def test_log_shows_an_ema_that_lags_in_norm(tiny_files, skip_previews):
    flags = "--depth 1 --steps 10 --warmup 0 --lr 0.1"
    (lagging,) = read_log_rows(run_sra(f"{flags} --ema 0.9999 --no-ema-warmup"))
    (current,) = read_log_rows(run_sra(f"{flags} --ema 0"))
    assert lagging["ema_norm"] < 0.9 * lagging["norm"] and current["ema_norm"] == current["norm"]


def test_smooth_l1_grows_with_the_features_and_the_cosine_distance_does_not():
    a, b = torch.randn(2, 3, 9, 8)
    assert sra.compute_distance("smooth-l1", a, a + 3) == pytest.approx(3 - 0.025)
    assert sra.compute_distance("smooth-l1", a, a + 0.01) == pytest.approx(1e-3, 1e-3)
    expected = sra.compute_distance("cosine", a, b)
    assert_close(sra.compute_distance("cosine", 5 * a, 9 * b + 4), expected)


# ---- dmd2_lora.py: the objective --------------------------------------------------------------


def create_prediction(x_hat, t=1.0, t_next=0.0):
    ones = torch.ones(len(x_hat))
    return StudentPrediction(x_hat.detach(), ones, t * ones, t_next * ones)


def create_objective(teacher, critic, flags=""):
    config = common.parse_args(dmd2_lora.Config, flags.split(), dmd2_lora.PRESETS)
    return dmd2_lora.select_objective(config)(config, teacher, critic, torch.tensor(0.0))


def predict_gaussian_teacher(x, t, y):
    """The data is N(1, 0.5²) with the class, and N(0, 0.5²) with the null label."""
    return compute_gaussian_velocity(x, t, y[:, None], 0.5)


def distil_gaussian(w, flags=""):
    """The student is N(mean, std²), so the ideal critic has a closed form, as the teacher does."""
    mean = nn.Parameter(torch.tensor(-0.5))
    std = nn.Parameter(torch.tensor(1.0))
    optimizer = torch.optim.SGD([mean, std], 0.05)
    objective = create_objective(
        predict_gaussian_teacher, lambda x, t, y: compute_gaussian_velocity(x, t, mean, std), flags
    )
    for _ in range(300):
        x_hat = mean + std * torch.randn(256, 32)
        gradient, _, _ = objective.compute_gradient(create_prediction(x_hat, t=0.999), w)
        optimizer.zero_grad()
        (gradient * x_hat).mean().backward()
        nn.utils.clip_grad_norm_([mean, std], 1.0)
        optimizer.step()
    return mean.item(), std.item()


def solve_guided_mean(w):
    """The student's mean at which DM and CA cancel. It would be w if they shared one τ."""

    def compute_slope(tau, mean):
        prior_weight = tau**2 / ((1 - tau) ** 2 * 0.25 + tau**2)  # of the mean, in a predicted x0
        std = 0.5 * prior_weight**0.5
        normalizer = scipy.stats.foldnorm.mean(prior_weight * (mean - 1) / std, scale=std)
        return np.mean(prior_weight / np.maximum(normalizer, 0.005))

    def compute_gradient(mean):
        return (mean - 1) * compute_slope(dm_taus, mean) - (w - 1) * compute_slope(ca_taus, mean)

    dm_taus = 0.98 * np.linspace(0.05, 1, 500) ** 3
    ca_taus = np.linspace(0.02, 0.98, 500)
    return scipy.optimize.brentq(compute_gradient, 1, 3)


@pytest.mark.parametrize("w", [1, 1.5])
def test_distillation_moves_a_gaussian_onto_its_guided_teacher(w):
    assert distil_gaussian(w) == pytest.approx((solve_guided_mean(w), 0.5), abs=0.03)


def test_coupled_distillation_gives_exactly_the_requested_guidance():
    assert distil_gaussian(1.5, "--ca coupled") == pytest.approx((1.5, 0.5), abs=0.01)


@pytest.mark.parametrize("name", ["compute_dm_gradient", "compute_ca_gradient"])
def test_negating_either_term_misses_the_gaussian(monkeypatch, name):
    compute_term = getattr(dmd2_lora.Objective, name)
    monkeypatch.setattr(dmd2_lora.Objective, name, lambda *arguments: -compute_term(*arguments))
    assert abs(distil_gaussian(1.5)[0] - solve_guided_mean(1.5)) > 0.5


def test_ca_alone_overshoots_and_a_flipped_sign_diverges():
    assert distil_gaussian(1.5, "--mistake no-dm")[0] > solve_guided_mean(1.5) + 1
    assert distil_gaussian(1.5, "--mistake flipped-sign")[0] < -1


@pytest.mark.parametrize("t, t_next", [(1, 0.75), (0.5, 0.25), (0.25, 0)])
def test_ca_timesteps_are_below_this_step_and_dm_timesteps_above_the_next(t, t_next):
    def record_timesteps(x, t, y):
        timesteps.append(t)
        return x

    timesteps = []
    objective = create_objective(record_timesteps, record_timesteps)
    objective.compute_gradient(create_prediction(torch.randn(500, 2), t, t_next), 2)
    critic_tau, teacher_tau, ca_tau = timesteps
    assert torch.equal(critic_tau, teacher_tau)
    assert t_next < critic_tau.min() < t_next + 0.05 and 0.95 < critic_tau.max() < 1
    assert 0 < ca_tau.min() < 0.05 * t and 0.95 * t < ca_tau.max() < t


@pytest.mark.parametrize("predicts", ["velocity", "image", "noise"])
def test_critic_loss_is_zero_only_for_the_true_velocity(predicts):
    def compute_loss(x0):
        objective = create_objective(
            None, lambda x, t, y: (x - x0) / t[:, None], f"--predicts {predicts}"
        )
        return objective.run_critic(create_prediction(x_hat, 1, 0.25))[-1]

    x_hat = torch.randn(50, 4)
    assert compute_loss(x_hat) < 1e-10 and compute_loss(x_hat + 1) > 0.1


@pytest.mark.parametrize("t", [0.3, 0.97])
def test_anima_preset_has_that_recipes_gradient(t):
    def record_teacher(x, tau, y):
        v = predict_gaussian_teacher(x, tau, y)
        calls.append((tau[:200, None], v))
        return v

    calls = []
    objective = create_objective(record_teacher, lambda x, t, y: 0 * x, "--preset anima")
    gradient, _, _ = objective.compute_gradient(create_prediction(torch.randn(200, 4), t, 0.25), 4)
    (dm_tau, v_teacher), (ca_tau, v_both) = calls
    dm = dm_tau * v_teacher / (dm_tau * v_teacher.abs().mean(1, True)).clamp(min=0.05)
    ca = ca_tau * 3 * (v_both[:200] - v_both[200:]) if t <= 0.95 else 0
    assert_close(gradient, dm + ca, atol=1e-4, rtol=0)
    assert ca_tau.min() > t and dm_tau.min() < 0.01 and dm_tau.max() > 0.99


def test_dm_metrics_compare_the_critic_with_the_teacher():
    objective = create_objective(lambda x, t, y: x, lambda x, t, y: -2 * x)
    _, _, metrics = objective.compute_gradient(create_prediction(torch.randn(4, 9)), 1)
    assert_close(metrics, {"dm_rel_gap": torch.tensor(3.0), "dm_cos": torch.tensor(-1.0)})


def create_frechet_term(real_features, features):
    """A term whose features are its inputs, with no ridge, fitted to exactly these moments."""
    term = dmd2_lora.FrechetTerm({"layernorm.weight": torch.ones(2)}, torch.float32)
    term.RIDGE = 0
    term.extract_features = lambda x: x.flatten(1)
    term.real_mean.copy_(real_features.mean(0))
    term.real_covariance.copy_(real_features.T.cov())
    centered = features - term.real_mean
    term.mean.copy_(centered.mean(0))
    term.second_moment.copy_(centered.T @ centered / len(features))
    term.refit_transport()
    return term


def sample_correlated_features(count):
    return torch.randn(count, 4) @ (torch.eye(4) + torch.randn(4, 4) / 5) + torch.randn(4)


@given(SEEDS)
def test_frechet_map_is_the_gaussian_optimal_transport_map(seed):
    torch.manual_seed(seed)
    real, features = map(sample_correlated_features, (300, 100))
    root = scipy.linalg.sqrtm(np.cov(features.T, bias=True))
    inverse_root = np.linalg.inv(root)
    expected = inverse_root @ scipy.linalg.sqrtm(root @ np.cov(real.T) @ root) @ inverse_root
    assert create_frechet_term(real, features).transport.numpy() == pytest.approx(
        expected, abs=2e-3
    )


@given(SEEDS)
def test_frechet_gradient_has_the_direction_of_the_frechet_distances_gradient(seed):
    torch.manual_seed(seed)
    real, features = map(sample_correlated_features, (300, 100))
    actual = create_frechet_term(real, features).compute_gradient(features.view(-1, 1, 2, 2))
    x = features.double().requires_grad_()
    covariance = x.T.cov(correction=0)
    trace_sqrt = torch.linalg.eigvals(covariance @ real.double().T.cov()).real.sqrt().sum()
    distance = (x.mean(0) - real.mean(0)).square().sum() + covariance.trace() - 2 * trace_sqrt
    (expected,) = torch.autograd.grad(distance, x)
    assert F.cosine_similarity(actual.flatten(), expected.flatten().float(), dim=0) > 0.9999


def test_frechet_terms_moving_moments_converge_to_the_students():
    real, features = map(sample_correlated_features, (300, 100))
    term = create_frechet_term(real, real)
    for _ in range(10 * math.ceil(term.WINDOW / 100) + 20):
        term.compute_gradient(features.view(-1, 1, 2, 2))
    term.refit_transport()
    expected = create_frechet_term(real, features).state_dict()
    assert_close(term.state_dict(), expected, atol=5e-3, rtol=0)


def test_real_images_change_the_student_unless_the_frechet_weight_is_0(tiny_files, skip_previews):
    run_dmd2("--steps 4 --out none")
    run_dmd2("--steps 4 --out zero --data data.npz")
    run_dmd2(f"--steps 4 --out real --data data.npz --frechet-weight 1 {DINO_FLAG}")
    none, zero, real = (
        common.hash_weights(read_saved_weights(n)) for n in ("none", "zero", "real")
    )
    assert none == zero != real


# ---- dmd2_lora.py: training -------------------------------------------------------------------


@pytest.mark.parametrize("timesteps", [(), (0.9, 0.5, 0.1)])
@pytest.mark.parametrize("method", ["renoise", "euler", "ab2"])
def test_each_rollout_row_follows_the_samplers_trajectory(monkeypatch, method, timesteps):
    def predict_velocity(x, t, y):
        return (x * (1 + t[:, None]) + y[:, None]).sin()

    def record_noise(x):
        noises.append(torch.randn(x.shape))
        return noises[-1]

    def record_sampler_input(x, t, y):
        expected.append((x[0], y[0], t[0]))
        return predict_velocity(x, t, y)

    noises = []
    monkeypatch.setattr(torch, "randn_like", record_noise)
    sampler = Sampler(method, 3, shift=2, timesteps=timesteps)
    rollout = dmd2_lora.Rollout(sampler, Prompts(torch.arange(9), None, [5]), batch_size=4)
    history = []
    for _ in range(9):
        x_t, y, t, _ = rollout.get_inputs()
        history.append((x_t.clone(), y.clone(), t))
        rollout.advance(predict_velocity(x_t, t, y))

    for row, cycle in itertools.product(range(4), (1, 2)):
        start = 3 * cycle - row % 3  # row i begins at sampler step i
        row_noises = iter([noise[row, None] for noise in noises[start - 1 :]])
        expected = []
        sampler(record_sampler_input, row_noises.__next__, history[start][1][row, None], None)
        actual = [tuple(tensor[row] for tensor in inputs) for inputs in history[start : start + 3]]
        assert_close(actual, expected)
    assert len(torch.cat([y for _, y, _ in history]).unique()) > 4


def test_noised_data_has_uniform_timesteps_and_the_samplers_next_timestep(tiny_files):
    images = common.TrainingSet(common.open_data("data.npz"), 8)
    prompts = Prompts(torch.arange(3), torch.tensor(3), (3, 8, 8), images)
    x_t, y, t, t_next = dmd2_lora.NoisedData(Sampler(steps=4), prompts, 200).get_inputs()
    assert scipy.stats.kstest(t, "uniform").pvalue > 0.01
    assert_close(t_next, (4 * t).floor() / 4)
    x0 = images.preloaded_images / 127.5 - 1
    nearest = torch.cdist(x_t.flatten(1), x0.flatten(1)).argmin(1)
    assert torch.equal(y[t < 0.3], images.labels[nearest][t < 0.3])


def test_step_has_one_student_forward_pass_after_the_critics_head_start(
    tiny_files, skip_previews, monkeypatch
):
    def record_forward(trainer, adapter, x_t, t, y, predict=dmd2_lora.Trainer.predict):
        assert not x_t.requires_grad
        if adapter == "critic":
            step_index = trainer.critic.branches[0].step_one_hot[0].argmax()
            calls.append(f"critic {step_index}")
        elif torch.is_grad_enabled():
            calls.append(f"{adapter} {t[0]}")
        return predict(trainer, adapter, x_t, t, y)

    calls = []
    monkeypatch.setattr(dmd2_lora.Trainer, "predict", record_forward)
    run_dmd2("--steps 4 --head-start 4 --critic-updates 2")
    steps = [[f"student {1 - k / 4}", f"critic {k}", f"critic {k}"] for k in range(4)]
    assert calls == [*(f"critic {k}" for k in range(4)), *itertools.chain(*steps)]


@pytest.mark.parametrize(
    "flags, row_counts", [("--cfg 2", [2, 4]), ("--cfg 1", [2]), ("--teacher ddpm", [2])]
)
def test_teacher_runs_for_guidance_only_if_there_is_guidance(
    tiny_files, skip_previews, monkeypatch, flags, row_counts
):
    calls = record_calls(monkeypatch, dmd2_lora.Trainer, "predict")
    run_dmd2(f"--steps 1 {flags}")
    assert [len(x_t) for _, adapter, x_t, *_ in calls if adapter is None] == row_counts


def test_guidance_ramps_up_from_1(tiny_files, skip_previews, monkeypatch):
    calls = record_calls(monkeypatch, dmd2_lora.Objective, "compute_gradient")
    run_dmd2("--steps 4 --cfg 4 --ramp 3")
    assert [w for *_, w in calls] == pytest.approx([2, 3, 4, 4])


def test_anima_preset_yields_to_flags_and_adapts_only_attention_and_mlps(tiny_files, skip_previews):
    run_dmd2("--cfg 2 --preset anima --steps 2 --out run")
    stored = common.read_json(Path("run/config.json"))
    expected = dmd2_lora.PRESETS["anima"] | {"cfg": 2, "rank": 2}
    assert {key: stored[key] for key in expected} == expected
    names = common.read_adapter(Path("run")).match_layers(create_tiny_model())
    kinds = {"attn.qkv", "attn.proj", "mlp.w1", "mlp.w2", "mlp.w3"}
    assert {name.split(".", 2)[2] for name in names} == kinds
    run_sampling("--preset anima --lora run --samples again")  # without applying its CFG again
    assert read_tree("again") == read_tree("samples")


def test_other_conditions_start_a_new_run():
    model = create_tiny_model()
    config = dmd2_lora.Config(steps=1, head_start=0, batch_size=1)
    prompts = [Prompts(torch.tensor([y]), torch.tensor(3), (3, 8, 8)) for y in (0, 1, 0)]
    names = [dmd2_lora.distil(model, item, config)[1].name for item in prompts]
    assert names == ["dmd2", "dmd2-2", "dmd2"]


class TextModel(nn.Module):
    """A user's teacher, with masked text, a layer under two names, and checkpointing."""

    def __init__(self):
        super().__init__()
        self.text_projection = nn.Linear(20, 24)
        self.first = self.second = nn.Linear(24, 24)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x, t, condition):
        dtype = self.first.weight.dtype
        assert condition["mask"].dtype == torch.bool and not self.dropout.training
        text = self.text_projection(condition["text"].to(dtype)) * condition["mask"][..., None]
        hidden = self.first((x + t[:, None]).to(dtype)) + text.mean(1)
        return checkpoint(self.second, self.dropout(hidden.tanh()), use_reentrant=False)


def create_text_prompts():
    conditions = {"text": torch.randn(3, 5, 20), "mask": torch.rand(3, 5) < 0.7}
    return Prompts(conditions, {"text": torch.randn(5, 20), "mask": torch.arange(5) < 1}, [24])


def describe_module(module):
    """Everything about `module` that distillation might change."""
    return {
        "modules": [
            (n, id(m), m.training) for n, m in module.named_modules(remove_duplicate=False)
        ],
        "parameters": [(id(p), p.dtype, p.requires_grad, p.grad) for p in module.parameters()],
        "weights": common.hash_weights(module.state_dict()),
    }


def test_condition_indices_select_rows_or_the_null_condition():
    prompts = create_text_prompts()
    selected = prompts.select_conditions(torch.tensor([2, 3, 0]))
    for key, table in prompts.conditions.items():
        expected = torch.stack([table[2], prompts.null[key], table[0]])
        assert_close(selected[key], expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "dtype, is_compiled", [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
def test_distil_leaves_a_users_module_unchanged_and_saves_the_lora_it_returns(dtype, is_compiled):
    model = TextModel().to(dtype)
    model.text_projection.eval().requires_grad_(False)
    teacher = torch.compile(model, backend="eager") if is_compiled else model
    expected = describe_module(teacher)
    prompts = create_text_prompts()
    config = dmd2_lora.Config(steps=3, rank=2, head_start=2, cfg=3, ramp=1, lr=0.05)
    lora, directory = dmd2_lora.distil(teacher, prompts, config)
    assert describe_module(teacher) == expected
    assert all(branch.B.dtype == torch.float32 and branch.B.any() for branch in lora.branches)

    inputs = (torch.randn(3, 24), torch.rand(3), prompts.conditions)
    student_v = run_with_lora(teacher, lora, inputs)
    teacher_v = model.eval()(*inputs)
    dmd2_lora.merge_lora(model, common.read_adapter(directory))
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    assert (model(*inputs) - student_v).norm() < tolerance * (teacher_v - student_v).norm()


def test_layers_that_share_a_weight_are_not_adapted_because_they_cannot_be_merged():
    model = nn.Sequential(*(nn.Linear(20, 20) for _ in range(3)))
    model[1].weight = model[0].weight
    x = torch.randn(2, 20)
    lora, _ = dmd2_lora.create_loras(dmd2_lora.Config(rank=2), model, step_count=4)
    expected = run_with_lora(model, randomize(lora), [x])
    dmd2_lora.merge_lora(model, lora)
    assert_close(model(x), expected)


def test_distil_restores_a_users_module_after_an_error(monkeypatch):
    teacher = TextModel()
    expected = describe_module(teacher)
    monkeypatch.setattr(common.EMA, "update", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dmd2_lora.distil(teacher, create_text_prompts(), dmd2_lora.Config(head_start=1))
    assert describe_module(teacher) == expected


# ---- dmd2_lora.py: LoRA -----------------------------------------------------------------------


def create_lora(model, step_count=0):
    return LoRA(common.find_wide_layers(model), 2, step_count)


def run_with_lora(model, lora, inputs):
    with Backbone(model, student=lora) as backbone, backbone.enable_adapter("student"):
        return model(*inputs)


@pytest.mark.parametrize("create_model", [create_tiny_model, create_tiny_unet])
def test_adapters_start_as_the_teacher_and_never_affect_it_or_each_other(create_model):
    def run_adapter(name):
        with backbone.enable_adapter(name):
            return model(*inputs)

    model = create_model()
    inputs = create_inputs()
    teacher_v = model(*inputs)
    student = create_lora(model)
    critic = randomize(create_lora(model, step_count=4))
    with Backbone(model, student=student, critic=critic) as backbone:
        assert torch.equal(run_adapter("student"), teacher_v)
        randomize(student)
        outputs = [run_adapter("student"), teacher_v]
        for step_indices in ([0, 0], [0, 1]):
            critic.set_step_index(torch.tensor(step_indices))
            outputs.append(run_adapter("critic"))
        assert torch.equal(model(*inputs), teacher_v)
    assert torch.pdist(torch.stack(outputs).flatten(1)).min() > 0.01
    assert_close(outputs[2][0], outputs[3][0])  # each row has its own step index
    outputs[0].sum().backward()
    assert all(p.grad is not None for p in student.parameters())
    assert all(p.grad is None for p in [*critic.parameters(), *model.parameters()])


def test_lora_calls_a_layers_own_forward():
    model = create_tiny_model()
    inputs = create_inputs()
    layer = model.patch_blocks[0].attn.proj
    layer.forward = lambda x: -F.linear(x, layer.weight)  # as accelerate's hooks replace it
    expected = model(*inputs)
    assert_close([run_with_lora(model, create_lora(model), inputs), model(*inputs)], [expected] * 2)


@pytest.mark.parametrize("teacher", ["teacher.safetensors", "ddpm"])
def test_activation_checkpointing_recomputes_with_the_right_adapter(
    tiny_files, skip_previews, monkeypatch, teacher
):
    def record_gradients(flags):
        calls.clear()
        run_dmd2(f"--teacher {teacher} --steps 3 --lr 0.01 --num-samples 1 {flags}")
        return torch.cat([g.flatten() for _, gradients in calls for g in gradients])

    calls = record_calls(monkeypatch, common.Optimizer, "clip_gradients")
    assert_close(record_gradients("--out a --recompute"), record_gradients("--out b"))


def test_compiled_backbone_follows_each_change_of_adapter():
    model = nn.Sequential(nn.Linear(20, 20))
    x = torch.randn(2, 20)
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    loras = {name: randomize(create_lora(model)) for name in ("student", "critic")}
    with Backbone(model, **loras) as backbone:
        for name in [*loras, None] * 3:
            with backbone.enable_adapter(name):
                assert_close(compiled(x), model(x))
    assert 1 <= len(graphs) <= 3


def test_forward_without_gradient_in_the_same_autocast_block_loses_no_gradient():
    def compute_gradient():
        with torch.no_grad():
            run_with_lora(model, lora, inputs)
        lora.zero_grad()
        run_with_lora(model, lora, inputs).square().mean().backward()
        return flatten_gradients(lora)

    model = create_tiny_model()
    inputs = create_inputs()
    lora = randomize(create_lora(model))
    expected = compute_gradient()
    with torch.autocast("cpu", torch.bfloat16):
        assert (compute_gradient() - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("create_model", [create_tiny_model, create_tiny_unet])
def test_merged_adapter_equals_the_attached_one_and_scales_add(create_model):
    model = create_model()
    x, t, y = create_inputs()
    inputs = (x, 0.8 * t, y)
    lora = randomize(create_lora(model))
    expected = run_with_lora(model, lora, inputs)
    dmd2_lora.save_adapter(Path("a:b"), lora)
    for argument in ("a:b:1.5", "a:b/adapter_model.safetensors:-.5"):
        dmd2_lora.merge_lora(model, *dmd2_lora.read_scaled_adapter(argument))
    assert_close(model(*inputs), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2, "padding": 1}, {"dilation": 2, "padding": 2, "padding_mode": "reflect"}],
)
def test_convolution_lora_equals_the_merged_convolution(options):
    model = nn.Sequential(nn.Conv2d(20, 24, (3, 2), **options))
    x = torch.randn(2, 20, 7, 7)
    lora = randomize(create_lora(model))
    actual = run_with_lora(model, lora, [x])
    branch = lora.branches[0]
    model[0].weight.data += torch.einsum("or,rihw->oihw", branch.B[..., 0, 0], branch.A)
    assert_close(actual, model(x))


@pytest.mark.peers
@pytest.mark.parametrize(
    "create_model, targets", [(create_tiny_model, ["qkv"]), (create_tiny_unet, ["conv1", "conv"])]
)
def test_peft_loads_our_adapter_and_we_load_pefts(create_model, targets):
    import peft

    model = create_model()
    x, t, y = create_inputs()
    inputs = (x, 0.8 * t, y)
    lora = randomize(create_lora(model))
    dmd2_lora.save_adapter(Path("ours"), lora)
    peer = peft.PeftModel.from_pretrained(copy.deepcopy(model), "ours")
    assert_close(peer(*inputs), run_with_lora(model, lora, inputs), atol=1e-5, rtol=0)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets, init_lora_weights=False)
    peer = peft.get_peft_model(copy.deepcopy(model), config)
    peer.save_pretrained("peer")
    dmd2_lora.merge_lora(model, common.read_adapter(Path("peer")))
    assert_close(model(*inputs), peer(*inputs), atol=1e-5, rtol=0)


# ---- dmd2_lora.py: sampling -------------------------------------------------------------------


@pytest.mark.parametrize("teacher", ["teacher.safetensors", "ddpm"])
def test_saved_lora_and_merged_model_both_reproduce_the_runs_samples(tiny_files, teacher):
    run_dmd2(f"--teacher {teacher} --steps 3 --lr 0.01 --out run")
    run_sampling("--lora run --infer_steps 4 --cfg 1.0 --samples lora")
    run_sampling("--teacher run --samples merged")
    run_sampling("--teacher run/weights/step-000003.safetensors --samples exported")
    run_sampling("--lora run:0 --samples disabled")
    assert read_tree("lora") == read_tree("samples") != read_tree("disabled")
    assert read_tree("merged") == read_tree("exported")
    assert_same_images("merged", "samples")
    keys = read_saved_weights("run", "adapter_model")
    assert {key.split(".lora_")[1] for key in keys} == {"A.weight", "B.weight"}
    assert {"comparison.png", "step-000003.png", "log.svg"} <= set(read_tree("run"))
    with pytest.raises(UserError, match="other weights"):
        run_sampling("--lora run --teacher run")


def test_sample_does_not_depend_on_the_sample_count(tiny_files):
    flags = "--teacher teacher.safetensors --sampler renoise --infer-steps 3"
    run_sampling(f"{flags} --num-samples 70 --samples many")
    run_sampling(f"{flags} --num-samples 3 --samples few")
    assert np.abs(read_images("many")[:3] - read_images("few")).max() <= 1


def test_sampling_flags_override_the_stored_sampler(tiny_files):
    flags = "--sampler euler --timesteps 1 0.6 0.2 --cfg 3 --cfg-interval 0.5 0.9 --seed 4"
    run_sampling(f"--teacher teacher.safetensors {flags}")
    sampler = Sampler("euler", 3, 3, (0.5, 0.9), timesteps=(1, 0.6, 0.2))
    images = common.generate_images(common.load_model("teacher.safetensors"), sampler, range(6), 4)
    assert (read_images("samples") == np.stack(list(images))).all()


def test_class_names_reach_the_student_and_label_selects_one(skip_previews, capsys):
    for name in ("cat", "dog", "fox"):
        save_image(f"photos/{name}/1.png")
    run_repa("--data photos --size 8 --steps 1 --out teacher")
    assert "cat, dog, fox" in capsys.readouterr().err
    model = randomize(common.load_model("teacher"), 0.3)  # so that its output depends on the label
    common.save_model(Path("teacher/model.safetensors"), model, model.card)
    run_dmd2("--teacher teacher --steps 1 --out run")
    assert common.load_model("run").card.class_names == ["cat", "dog", "fox"]
    run_sampling("--lora run --label dog --samples dogs")
    run_sampling("--lora run --label 1 --samples ones")
    assert read_tree("dogs") == read_tree("ones") and Path("dogs-grid.png").exists()
    is_equal = (read_images("dogs") == read_images("samples")).all((1, 2, 3))
    assert is_equal.tolist() == [False, True, False] * 2


def test_training_a_teacher_further_keeps_its_adapter_usable(tiny_files, skip_previews):
    run_repa("--steps 2 --warmup 0 --out teacher")
    run_dmd2("--teacher teacher --steps 3 --out whole")
    run_dmd2("--teacher teacher --steps 2 --out parts")
    run_repa("--steps 4 --warmup 0 --out teacher")
    run_sampling("--lora parts --samples again")
    assert read_tree("again") == read_tree("samples")
    run_dmd2("--teacher teacher --steps 3 --out parts")
    assert read_model_bytes("parts") == read_model_bytes("whole")


def test_replaced_teacher_starts_a_new_run(tiny_files, skip_previews):
    run_dmd2("--steps 1")
    model = create_tiny_model()
    common.save_model(Path("teacher.safetensors"), model, model.card)
    run_dmd2("--steps 2")
    steps = [read_log_rows(f"runs/dmd2-teacher{suffix}")[-1]["step"] for suffix in ("", "-2")]
    assert steps == [1, 2]


# ---- dmd2_lora.py: a DDPM from diffusers ------------------------------------------------------


def save_ddpm_pipeline(directory, prediction_type="epsilon"):
    import diffusers

    unet = diffusers.UNet2DModel.from_config(TINY_UNET_CONFIG).eval().requires_grad_(False)
    scheduler = diffusers.DDPMScheduler(prediction_type=prediction_type, clip_sample=False)
    pipeline = diffusers.DDPMPipeline(unet, scheduler)
    pipeline.save_pretrained(directory)
    return pipeline


def assert_printed_code_samples_the_student(output, directory):
    """Run the diffusers code in `output`, and our sampler on the same noise."""
    code = output[output.index("import diffusers") :].replace("randn(16,", "randn(2,")
    namespace = {}
    noises = []

    def record_noise(*shape, randn=torch.randn, **options):
        noises.append(randn(*shape, **options))
        return noises[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn", record_noise)
        exec(code, namespace)
    student = common.load_model(directory)
    image_noises = (noise for noise in noises if noise.shape == namespace["x"].shape)
    expected = student.card.sampler(student, image_noises.__next__, torch.zeros(2).long(), None)
    assert (namespace["x"] - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.peers
@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_ddpm_teachers_sampling_equals_diffusers_ddim(prediction_type):
    import diffusers

    pipeline = save_ddpm_pipeline("pipeline", prediction_type)
    scheduler = diffusers.DDIMScheduler.from_config(
        pipeline.scheduler.config, timestep_spacing="trailing"
    )
    scheduler.set_timesteps(5)
    x = noise = torch.randn(2, 3, 8, 8)
    for index in scheduler.timesteps:
        x = scheduler.step(pipeline.unet(x, index).sample, index, x).prev_sample
    model = common.load_model("pipeline")
    timesteps = [model.schedule.timesteps[index] for index in scheduler.timesteps]
    sampler = common.configure_sampler(model.card.sampler, model.schedule, timesteps=timesteps)
    actual = sampler(model, noise.clone, torch.zeros(2).long(), None)
    assert (actual - x).norm() < 1e-3 * x.norm()


@pytest.mark.peers
@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_printed_diffusers_code_gives_the_students_images(skip_previews, capsys, prediction_type):
    save_ddpm_pipeline("my pipeline", prediction_type)
    for steps in (2, 3):
        capsys.readouterr()
        run_dmd2(f"--teacher 'my pipeline' --steps {steps} --lr 0.02 --out run")
    output = capsys.readouterr().err
    assert "Resuming run at step 2" in output
    assert_printed_code_samples_the_student(output, "run")
    run_sampling("--lora run:0 --samples disabled")
    assert np.abs(read_images("disabled") - read_images("samples")).max() > 10


@pytest.mark.downloads
def test_real_ddpm_distils_and_its_adapter_reproduces_the_samples(skip_previews, capsys):
    flags = "--steps 2 --head-start 1 --batch-size 1 --num-samples 2 --device cpu"
    run_script("dmd2_lora", f"--teacher google/ddpm-cifar10-32 {flags}")
    assert float(re.search(r"hold ([\d.]+)% of", capsys.readouterr().err)[1]) > 99
    (row,) = read_log_rows("runs/dmd2-ddpm-cifar10-32")
    assert row["step"] == 2 and row["dm_cos"] > 0.9 and row["critic_loss"] < 0.5
    run_sampling("--lora runs/dmd2-ddpm-cifar10-32 --num-samples 2 --samples again")
    assert_same_images("again", "samples")
    images = read_images("samples")
    assert images.shape == (2, 32, 32, 3) and np.abs(np.diff(images, axis=1)).mean() < 20


# ---- blockcausal_dmd.py -----------------------------------------------------------------------

VIDEO_ARCHITECTURE = PixelDiTConfig(32, 2, 2, 4, 4, 1, classes=4)
VIDEO_FLAGS = {
    "size": 8,
    "patch": 4,
    "frames": 2,
    "window": 1,
    "width": 16,
    "heads": 1,
    "depth": 1,
    "teacher_steps": 2,
    "forcing_steps": 2,
    "steps": 1,
    "flow_batch_size": 2,
    "batch_size": 2,
    "infer_steps": 1,
    "device": "cpu",
}
BLOCK_SAMPLER = Sampler("renoise", 4)


def parse_video_flags(flags, **defaults):
    """`defaults` act as a preset, so they are not rejected when the command does not use them."""
    presets = video.PRESETS | {"test": defaults}
    return common.parse_args(video.Config, f"--preset test {flags}".split(), presets)


def run_video(flags=""):
    return video.train_or_stream(parse_video_flags(flags, **VIDEO_FLAGS))


def create_causal_model(block=1, window=2, pinned=False, frames=4):
    card = ModelMetadata("bounce", 8, BLOCK_SAMPLER, frames, block, window, pinned)
    return randomize(PixelDiT(VIDEO_ARCHITECTURE, card)).requires_grad_(False)


def create_clip_inputs(frame_count):
    return torch.randn(2, frame_count, 3, 8, 8), torch.rand(2) * 0.9 + 0.05, torch.tensor([0, 1])


def save_video_student(**options):
    model = create_causal_model(**options)
    common.save_model(Path("runs/video-bounce/model.safetensors"), model, model.card)


def read_stream_frames(flags=""):
    image = Image.open(run_video(f"--stream 9 {flags}"))
    return np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(image)])


def save_class_clips(frame_count=4):
    for name, index in itertools.product(("run", "walk"), range(frame_count)):
        save_image(f"clips/{name}/1/{index}.png", np.full((8, 8, 3), 10 * index, np.uint8))


@given(SEEDS, st.integers(1, 3), st.integers(1, 3))
def test_kv_cache_equals_block_causal_mask(seed, earlier, later):
    torch.manual_seed(seed)
    model = create_causal_model(block=earlier)
    x, _, y = create_clip_inputs(earlier + later)
    t = torch.rand(2, earlier + later)
    is_later = torch.arange(earlier + later) >= earlier
    masked = model(x, t, y, Frames(visible=is_later[:, None] >= is_later))
    first = model.run(x[:, :earlier], t[:, :earlier], y, Frames(keep_kv=True))
    kv_cache = video.build_kv_cache(model, [first.kv])
    before = copy.deepcopy(kv_cache)
    second = model(x[:, earlier:], t[:, earlier:], y, kv_cache)
    assert_close(torch.cat([first.v, second], 1), masked, atol=1e-5, rtol=0)
    assert_close(kv_cache.prefix, before.prefix, atol=0, rtol=0)


@given(SEEDS, st.integers(1, 2), st.integers(1, 3))
def test_rolling_cache_equals_window_mask_and_ignores_the_future(seed, block, window):
    torch.manual_seed(seed)
    model = create_causal_model(block, window)
    x, t, y = create_clip_inputs(4 * block)
    stream = video.Stream(model, y)
    for earlier_block in x[:, :-block].split(block, 1):
        stream.append_to_cache(earlier_block)
    block_index = torch.arange(4 * block) // block
    age = block_index[:, None] - block_index
    frame_t = t[:, None] * (block_index == 3)
    mask = Frames(visible=(age >= 0) & (age <= window))
    masked = model(x, frame_t, y, mask)
    assert_close(
        stream.predict_velocity(x[:, -block:], t, y), masked[:, -block:], atol=1e-5, rtol=0
    )
    x[:, -1] += 1
    assert torch.equal(model(x, frame_t, y, mask)[:, :-block], masked[:, :-block])


@pytest.mark.parametrize("pinned, indices", [(True, [0, 7, 8]), (False, [7, 8])])
def test_cache_keeps_first_and_recent_blocks_and_prediction_only_reads_it(pinned, indices):
    stream = video.Stream(create_causal_model(pinned=pinned), torch.tensor([0]))
    blocks = [stream.generate_block(BLOCK_SAMPLER) for _ in range(9)]
    cached = [block for block, _ in stream.cached_blocks]
    assert_close(cached, [blocks[index] for index in indices], atol=0, rtol=0)
    assert {keys.shape[1] for keys, _ in stream.kv_cache.prefix} == {4 * len(indices)}
    before = copy.deepcopy(stream.kv_cache.prefix)
    stream.predict_velocity(stream.sample_noise(), torch.ones(1), stream.y)
    assert_close(stream.kv_cache.prefix, before, atol=0, rtol=0)


def test_switch_equals_using_the_new_label_from_the_start():
    model = create_causal_model(pinned=True)
    switched, direct = (video.Stream(model, torch.tensor([y])) for y in (0, 1))
    for block, stream in itertools.product(torch.randn(3, 1, 1, 3, 8, 8), (switched, direct)):
        stream.append_to_cache(block)
    assert not torch.equal(switched.kv_cache.prefix[1][0], direct.kv_cache.prefix[1][0])
    switched.switch_label(direct.y)
    assert_close(switched.kv_cache.prefix, direct.kv_cache.prefix, atol=0, rtol=0)


def test_first_steps_apply_to_the_first_block_and_keep_the_exit_timestep(monkeypatch):
    timesteps = []

    def record_timestep(stream, x_t, t, y):
        timesteps.append(float(t))
        return x_t

    monkeypatch.setattr(video.Stream, "predict_velocity", record_timestep)
    stream = video.Stream(create_causal_model(frames=3), torch.tensor([0]))
    sampler = Sampler("euler", 2, first_steps=4)
    _, exit_inputs = video.generate_rollout(stream, sampler, torch.tensor([1]))
    assert timesteps == [1, 0.75, 0.5, 0.25, 1, 0.5, 1, 0.5]
    assert [float(inputs.t) for inputs in exit_inputs] == [0.5] * 3


@pytest.mark.parametrize("gradient_step", [0, 3])
def test_surrogate_losses_give_the_whole_clip_gradient(gradient_step):
    model = create_causal_model(block=2).requires_grad_()
    y = torch.tensor([0, 1, 2])
    stream = video.Stream(model, y)
    finished, exit_inputs = video.generate_rollout(
        stream, BLOCK_SAMPLER, torch.tensor([gradient_step])
    )
    assert [inputs.t[0] for inputs in exit_inputs] == [1 - gradient_step / 4] * 2
    assert not finished.requires_grad
    blocks = [common.predict_x0(x, t, model(x, t, y, cache)) for x, t, cache in exit_inputs]
    clip = torch.cat(blocks, 1)
    assert torch.allclose(clip, finished, atol=1e-5) == (gradient_step == 3)
    gradient = torch.randn_like(clip)
    expected = torch.autograd.grad(clip, list(model.parameters()), gradient / clip.numel())
    for loss in video.compute_surrogate_losses(model, exit_inputs, y, gradient):
        loss.backward()  # this would fail if two blocks shared a graph
    assert_close([parameter.grad for parameter in model.parameters()], list(expected))


def test_clip_gradient_points_from_teacher_to_critic_with_one_normalizer_per_clip():
    clip = torch.randn(3, 4, 3, 2, 2)
    error = torch.rand(3, 4, 1, 1, 1) + 0.1

    def create_denoiser(x0):
        return lambda x, t, y: (x - x0) / common.broadcast_timestep(t, x)

    strata = (video.sample_dm_timesteps(clip).sort().values - 0.02) / 0.32
    assert strata.floor().tolist() == [0, 1, 2]
    denoisers = (create_denoiser(clip + error), create_denoiser(clip))
    gradient, metrics = video.compute_dmd_gradient(*denoisers, clip, None)
    assert_close(gradient, (-error / error.mean(1, True)).expand_as(clip), atol=1e-4, rtol=0)
    assert_close(metrics["dmd_normalizer"], error.mean())
    assert_close(metrics["dmd_real_fake_gap"], error.mean())


@pytest.mark.parametrize("pinned", [False, True])
def test_teacher_forcing_caches_real_blocks_and_tints_the_unpinned(pinned, monkeypatch):
    contexts = []
    x0, _, y = create_clip_inputs(4)

    def predict_exactly(stream, x, t, y):
        contexts.append(torch.cat([x0[:, :0], *(block for block, _ in stream.cached_blocks)], 1))
        return (x - x0[:, len(contexts) - 1, None]) / common.broadcast_timestep(t, x)

    monkeypatch.setattr(video.Stream, "predict_velocity", predict_exactly)
    model = create_causal_model(window=9, pinned=pinned)
    assert video.compute_forcing_loss(model, x0, y, tint=0.15) < 1e-9
    assert [context.shape[1] for context in contexts] == [0, 1, 2, 3]
    change = contexts[-1] - x0[:, :3]
    assert change.flatten(2).any(-1).tolist() == [[False, pinned, pinned]] * 2
    assert change.mean((3, 4)).abs().max() < 1e-6 and change.std() < 0.5


@pytest.mark.parametrize("gradient_step", [0, 2])
def test_rollout_caches_the_blocks_that_streaming_generates(gradient_step):
    model = create_causal_model()
    training, streaming = (video.Stream(model, torch.tensor([0, 1])) for _ in range(2))
    torch.manual_seed(1)
    video.generate_rollout(training, BLOCK_SAMPLER, torch.tensor([gradient_step]))
    torch.manual_seed(1)
    blocks = [streaming.generate_block(BLOCK_SAMPLER) for _ in range(4)]
    assert_close([block for block, _ in training.cached_blocks], blocks[-2:], atol=0, rtol=0)


def test_distillation_moves_a_stream_to_the_gray_level_of_its_teacher():
    def create_constant_model(level, **causal):
        card = ModelMetadata("bounce", 4, frames=2, **causal)
        model = PixelDiT(replace(VIDEO_ARCHITECTURE, depth=1, predicts="image"), card)
        nn.init.constant_(model.final_layer["linear"].bias, level)
        return model.requires_grad_(False)

    flags = "--clips 1 --lr 0.004 --critic-lr 0.01 --infer-steps 2"
    student = create_constant_model(-0.1, block=1, window=1, pinned=True)
    config = parse_video_flags(flags, **VIDEO_FLAGS)
    trainer = video.DMDTrainer(config, create_constant_model(0.3), student)
    for step in range(1, 26):
        trainer.train_step(step)
    clips = video.generate_clips(trainer.ema.module, trainer.sampler, 4, 6)
    assert clips.mean().item() == pytest.approx(0.3, abs=0.1)


@pytest.mark.parametrize("stage", video.STAGES)
def test_video_step_reads_no_value_from_the_device(stage, monkeypatch):
    """A meta tensor has no value, so reading one raises. A CUDA graph could not capture that."""
    monkeypatch.setattr(common, "prepare_model", lambda model, config: model)
    monkeypatch.setattr(torch.optim, "Adam", lambda weights, **_: torch.optim.SGD(weights))
    config = parse_video_flags("--infer-steps 2 --first-steps 3 --cfg 2", **VIDEO_FLAGS)
    teacher, student = (create_causal_model(block, frames=2).to("meta") for block in (0, 1))
    if stage == "dmd":
        trainer = video.DMDTrainer(config, teacher, student)
    else:
        model = teacher if stage == "teacher" else student
        trainer = video.FlowTrainer(config, video.open_clip_data(model.card), model)
    assert {value.device.type for value in trainer.train_step(1).values()} == {"meta"}


def test_bounce_follows_its_rules_and_the_measures_detect_violations():
    y = torch.arange(40) % 4
    clips = video.render_bounce(y, 32, 24)

    def measure_means(x):
        return {name: v.nanmean().item() for name, v in bench.video.measure_bounce(x, y).items()}

    real = measure_means(clips)
    assert [real[k] for k in ("objects", "area", "speed")] == pytest.approx([2, 0.9, 1], abs=0.12)
    assert real["frozen"] < 0.02 and real["sky"] < 0.01 and real["color"] < 6
    assert measure_means(clips[:, :1].expand_as(clips))["frozen"] > 0.98
    assert measure_means(clips[:, torch.randperm(32)])["speed"] > 3
    clips[:, :, 1] += torch.linspace(0, 0.4, 32)[:, None, None]
    tinted = measure_means(clips)
    assert tinted["color"] > 3 * real["color"] and tinted["sky"] > 5


def test_clip_distance_matches_closed_forms():
    features = torch.randn(50, 4, 6).double().cumsum(1)
    features -= features.mean((0, 1))
    variance = features.flatten(0, 1).var(0).sum().item()
    compute_distance = bench.video.compute_clip_distance
    assert compute_distance(features + 2, features) == pytest.approx((2400 / variance, 0), abs=1e-6)
    assert compute_distance(1.5 * features, features)[0] == pytest.approx(25)
    assert compute_distance(features[:, [0] * 4], features)[1] == pytest.approx(100, abs=3)
    appearance, motion = compute_distance(features[:, [2, 0, 3, 1]], features)
    assert appearance == pytest.approx(0, abs=1e-6) and motion > 15


def test_three_stages_store_the_student_metadata_and_a_comparison(capsys):
    run_video("--frames 4 --block 2 --infer-steps 2 --first-steps 3 --shift 1.5")
    assert "8x8, in 4 classes: navy, plum, teal, brown" in capsys.readouterr().err
    sampler = Sampler("euler", 2, shift=1.5, first_steps=3)
    expected = ModelMetadata("bounce", 8, sampler, 4, 2, 1, True, list(video.SKY_COLORS))
    assert common.load_model("runs/video-bounce").card == expected
    assert Image.open("runs/video-bounce/comparison.gif").n_frames == 32


def test_stream_takes_a_picture_a_label_and_switches():
    save_video_student(block=2)
    plain = read_stream_frames()
    switched = read_stream_frames("--switch 3:teal")
    assert len(plain) == 9 and (plain[:4] == switched[:4]).all() and (plain[4] != switched[4]).any()
    assert (read_stream_frames("--switch 3:2 --gif other.gif") == switched).all()
    assert (read_stream_frames("--label plum") == read_stream_frames("--switch 0:1")).all()
    save_image("first.png", np.full((20, 30, 3), 99, np.uint8))
    assert (read_stream_frames("--picture first.png --fps 25")[:2] == 99).all()
    assert Image.open("stream.gif").info["duration"] == 40


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
def test_stream_writes_and_replaces_an_mp4():
    save_video_student()
    first, second = (run_video(f"--stream {n} --output a.mp4").read_bytes() for n in (2, 20))
    assert first[4:8] == b"ftyp" and len(second) > len(first)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--stream 9 --label 4", "--label .4. must be an index from 0 to 3 or a name: navy"),
        ("--stream 9 --switch 2:pink", "--switch .pink."),
        ("--stream 9 --switch soon", "FRAME:LABEL"),
        ("--stream 9 --switch 9:1", "after the last frame"),
        ("--stream 9 --picture a.gif --gif a.gif", "is also an input"),
        ("--stream 9 --output a.gif", "not marked as ours"),
        ("--stream 9 --output b.gif --gif c.gif", "--output has no effect"),
        ("--stream 9 --model bounce", "cannot stream"),
        ("--stream 9 --model missing", "--model"),
        ("--stream 9 --infer-steps 2", "--infer-steps has no effect with --stream"),
        ("--stream 9 --out b.gif", "--out has no effect with --stream"),
        ("--stream 10000000000", "--stream .* <= 1,000,000"),
        ("--size 100000", "--size .* <= 1,024"),
        ("--infer-steps 100000", "--infer-steps .* <= 100"),
        ("--first-steps 2 --infer-steps 4", "--first-steps"),
        ("--label 1", "--label has no effect without --stream"),
        ("--teacher bounce --size 12", "--size has no effect with --teacher"),
        ("--teacher bounce --stop-after teacher", "--teacher"),
        ("--teacher shapes", "generates images"),
        ("--teacher runs/video-bounce", "already causal"),
        ("--stop-after forcing --lr 0.1", "--lr has no effect with --stop-after forcing"),
        ("--no-pinned --tint 0.1", "--tint has no effect"),
        ("--stride 2", "--stride has no effect"),
        ("--block 3", "--block .3. must divide"),
        ("--size 10", "multiple of --patch"),
        ("--data missing", "--data"),
        ("--out a.gif/run", "not a directory"),
        ("--out .", "holds other files"),
    ],
)
def test_invalid_video_command_fails_before_writing(flags, message):
    save_video_student()
    save_image("a.gif")
    before = read_tree(".")
    with pytest.raises(UserError, match=message):
        run_video(flags)
    assert read_tree(".") == before


@pytest.mark.parametrize("flags", ["", "--size 12", "--teacher-steps 9", "--stop-after teacher"])
def test_shipped_video_teacher_is_used_only_with_its_own_flags(flags, monkeypatch):
    monkeypatch.setattr(video, "train_stage", lambda run, trainer: sys.exit(run.directory.name))
    with pytest.raises(SystemExit, match="teacher" if flags else "forcing"):
        video.train(parse_video_flags(flags))


def test_changing_a_later_stage_keeps_the_earlier_ones():
    run_video()
    run_video("--shift 3")
    run_video("--stop-after forcing --window 2")
    suffixes = ["", "-2", "-forcing", "-forcing-2", "-teacher"]
    assert sorted(read_tree("runs")) == [f"video-bounce{suffix}" for suffix in suffixes]


@pytest.mark.parametrize("stage", ["teacher", "forcing"])
def test_extending_an_earlier_stage_keeps_the_later_ones_resumable(stage):
    run_video("--out run")
    before = read_tree("run")
    with pytest.raises(UserError, match=f"--{stage}-steps 3"):
        run_video(f"--out run --{stage}-steps 3")
    assert read_tree("run")[stage] == before[stage]

    run_video(f"--out run --{stage}-steps 3 --stop-after {stage}")
    extended = read_tree(f"run/{stage}")
    run_video("--out run --steps 2")
    assert read_tree(f"run/{stage}") == extended
    run_video("--out uninterrupted --steps 2")
    assert read_tree("run")["model.safetensors"] == read_tree("uninterrupted")["model.safetensors"]


def test_naming_the_trained_teacher_resumes_the_same_run():
    run_video()
    video.train(
        parse_video_flags("--teacher runs/video-bounce-teacher", **VIDEO_FLAGS | {"size": 24})
    )
    run_video()
    assert len(read_tree("runs")) == 3


def test_video_project_stores_class_names_and_stride_and_can_be_moved(tmp_path, monkeypatch):
    Path("project").mkdir()
    with contextlib.chdir("project"):
        save_class_clips()
        run_video(f"--data {Path('clips').resolve()} --stride 2 --stop-after teacher")
    Path("project").rename("moved")
    monkeypatch.chdir("moved")
    directory = run_video("--teacher runs/video-clips-teacher")
    card = common.load_model(directory).card
    assert (card.class_names, card.stride) == (["run", "walk"], 2)
    records = [json.loads(path.read_text()) for path in Path("runs").glob("*/config.json")]
    assert len(records) == 3 and len({record["images"] for record in records}) == 1
    files = [path for path in Path("runs").rglob("*") if path.is_file()]
    assert not [path for path in files if str(tmp_path).encode() in path.read_bytes()]
    with pytest.raises(UserError, match="the teacher's 2 classes"):
        run_video("--teacher runs/video-clips-teacher --data clips/run")


# ---- fid.py: metrics --------------------------------------------------------------------------


def compute_feature_distance(a, b):
    gaussians = (fid.fit_gaussian(torch.as_tensor(features)) for features in (a, b))
    return fid.compute_frechet_distance(*gaussians)


@given(SEEDS, st.integers(1, 6))
def test_frechet_distance_matches_scipy_sqrtm(seed, width):
    rng = np.random.default_rng(seed)
    a, b = (rng.normal(1, 2, (n, width)) @ rng.normal(size=(width, width)) for n in (30, 2500))
    sigma_a, sigma_b = (np.atleast_2d(np.cov(x.T)) for x in (a, b))
    trace = np.trace(sigma_a + sigma_b - 2 * scipy.linalg.sqrtm(sigma_a @ sigma_b).real)
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + trace
    assert compute_feature_distance(a, b) == pytest.approx(expected, 1e-6)


@given(SEEDS, st.integers(2, 9))
def test_frechet_distance_is_exact_with_fewer_images_than_dimensions(seed, count):
    torch.manual_seed(seed)
    x = torch.randn(count, 64).double()
    assert 0 <= compute_feature_distance(x, x) < 1e-9
    expected = (x.mean(0).square().sum() + x.var(0).sum()).item()  # 2x doubles μ and σ
    assert compute_feature_distance(x, 2 * x) == pytest.approx(expected)
    stored = fid.create_gaussian(x.mean(0), x.T.cov())  # singular, as pytorch-fid would save it
    assert fid.compute_frechet_distance(stored, fid.fit_gaussian(2 * x)) == pytest.approx(expected)


@pytest.mark.parametrize("count", [100, 5001, 10000])
def test_inception_score_counts_confident_classes_even_when_sorted(count):
    logits = 1000 * F.one_hot(torch.arange(count) * 4 // count).float()
    assert fid.compute_inception_score(logits) == pytest.approx(4, abs=0.01)
    assert fid.compute_inception_score(torch.ones(count, 4)) == pytest.approx(1)


@pytest.mark.parametrize("fake_count, real_count", [(4, 4), (30, 45), (50, 21)])
def test_precision_recall_and_kid_follow_their_definitions(monkeypatch, fake_count, real_count):
    def compute_coverage(points, centers):
        radii = scipy.spatial.KDTree(centers).query(centers, 4)[0][:, 3]
        return (scipy.spatial.distance.cdist(points, centers) <= radii).any(1).mean()

    def average_kernel(pairs):
        return np.mean([(x @ y / 5 + 1) ** 3 for x, y in pairs])

    monkeypatch.setattr(fid, "BLOCK_SIZE", 7)
    fake = torch.randn(fake_count, 5) + 0.7
    real = torch.randn(real_count, 5)
    a, b = (features.double().numpy() for features in (fake, real))
    expected = (compute_coverage(a, b), compute_coverage(b, a))
    assert fid.compute_precision_and_recall(fake, real) == expected
    within = sum(average_kernel(itertools.permutations(x, 2)) for x in (a, b))
    expected = within - 2 * average_kernel(itertools.product(a, b))
    assert fid.compute_kernel_distance(fake, real) == pytest.approx(expected, abs=1e-5)


def test_collapsed_samples_have_precision_and_no_recall():
    real = torch.randn(200, 3)
    fake = real[0] + 1e-3 * torch.randn(50, 3)
    assert fid.compute_precision_and_recall(fake, real) == (1, 1 / 200)


@given(SEEDS, st.integers(1, 5))
def test_set_of_duplicates_covers_itself(seed, distinct_count):
    torch.manual_seed(seed)
    x = torch.rand(distinct_count, 2048).repeat(5, 1)
    assert fid.compute_precision_and_recall(x.flip(0), x) == (1, 1)


# ---- fid.py: networks -------------------------------------------------------------------------


def list_inception_layers():
    """The name, the input width in units of one branch, and the kernel size of all 94 layers."""
    stem = ["1a_3x3", "2a_3x3", "2b_3x3", "3b_1x1", "4a_3x3"]
    layers = [(f"Conv2d_{name}", 1, (int(name[-1]),) * 2) for name in stem]
    blocks = [  # each branch lists the kernel sizes of its layers
        ({"5b": 1, "5c": 4, "5d": 4}, "1x1:11 5x5:11,55 3x3dbl:11,33,33 _pool:11"),
        ({"6a": 4}, "3x3:33 3x3dbl:11,33,33"),
        (
            {"6b": 6, "6c": 4, "6d": 4, "6e": 4},
            "1x1:11 7x7:11,17,71 7x7dbl:11,71,17,71,17 _pool:11",
        ),
        ({"7a": 4}, "3x3:11,33 7x7x3:11,17,71,33"),
        ({"7b": 6, "7c": 6}, "1x1:11 3x3:11,13,31 3x3dbl:11,33,13,31 _pool:11"),
    ]
    for input_widths, branches in blocks:
        for block, branch in itertools.product(input_widths, branches.split()):
            name, _, kernels = branch.partition(":")
            sizes = [tuple(map(int, kernel)) for kernel in kernels.split(",")]
            suffixes = [f"_{index + 1}" for index in range(len(sizes))] if "," in kernels else [""]
            if kernels.endswith("13,31"):
                suffixes[-2:] = [f"{suffixes[-2]}a", f"{suffixes[-2]}b"]
            for index, (suffix, size) in enumerate(zip(suffixes, sizes, strict=True)):
                width = 1 if index else input_widths[block]
                layers.append((f"Mixed_{block}.branch{name}{suffix}", width, size))
    return layers


@functools.cache
def create_narrow_inception(class_count, seed, feature_width=2048):
    """Random weights with the real file's keys and output widths, but 8 channels in a branch."""
    randn = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    weights = {"fc.weight": randn(class_count, feature_width), "fc.bias": randn(class_count)}
    for name, input_width, size in list_inception_layers():
        width = 2048 - 5 * 8 if name == "Mixed_7c.branch1x1" else 8
        kernel = randn(width, 3 if name == "Conv2d_1a_3x3" else 8 * input_width, *size)
        weights[f"{name}.conv.weight"] = kernel * math.sqrt(2 / kernel[0].numel())
        weights[f"{name}.bn.weight"] = torch.ones(width)
        weights[f"{name}.bn.bias"] = randn(width) / 10
        weights[f"{name}.bn.running_mean"] = randn(width) / 10
        weights[f"{name}.bn.running_var"] = torch.ones(width)
        weights[f"{name}.bn.num_batches_tracked"] = torch.tensor(0)
    return weights


def save_standard_inception(weights, path, monkeypatch):
    """Write the real file's container, from before torch 1.6, and pin this file's checksum."""
    torch.save(weights, path, _use_new_zipfile_serialization=False)
    monkeypatch.setattr(fid, "STANDARD_SHA256", hashlib.sha256(Path(path).read_bytes()).hexdigest())


@pytest.fixture
def inception_server(monkeypatch):
    """Serve the directory release/ on the loopback interface, as GitHub and as the Hub."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="release")
    Path("release").mkdir()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        name = Path(fid.STANDARD_URL).name
        monkeypatch.setattr(fid, "STANDARD_URL", f"{url}/{name}")
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield Path("release", name)
        server.shutdown()


def create_scored_model(data="data.npz"):
    arch = PixelDiTConfig(8, 1, 1, 4, 4, 1, classes=3)
    card = common.ModelMetadata(str(Path(data).resolve()), 8, common.Sampler(steps=2))
    return randomize(common.PixelDiT(arch, card), 0.3).requires_grad_(False)


def write_scored_samples(model, sampler=None):
    images = common.generate_images(model, sampler or model.card.sampler, range(6), 0)
    metadata = {"data": model.card.data, "size": model.card.size, "seed": 0}
    common.write_samples(Path("samples"), images, 6, metadata)


@pytest.mark.parametrize("is_cache_writable", [True, False])
def test_plain_fid_command_downloads_the_standard_inception_and_prints_fid(
    inception_server, monkeypatch, capsys, is_cache_writable
):
    save_standard_inception(create_narrow_inception(1008, 0), inception_server, monkeypatch)
    np.savez("data.npz", make_pixels(4, 8, 8, 3))
    write_scored_samples(create_scored_model())
    if not is_cache_writable:
        Path(".torch").touch()  # permissions would not stop root
    monkeypatch.setattr(sys, "argv", ["fid.py", "samples/"])
    fid.main()
    scores = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert float(scores["fid"]) > 0
    assert (scores["features"], scores["weights"]) == ("inception", "published")


def test_local_pre_zip_inception_loads_only_with_the_pinned_checksum(monkeypatch):
    config = fid.Config(weights="copy.pth", device="cpu")
    save_standard_inception(create_narrow_inception(1008, 0), "copy.pth", monkeypatch)
    assert fid.load_feature_extractor(config).describe()["weights"] == "published"
    save_standard_inception(create_narrow_inception(1008, 1), "another.pth", monkeypatch)
    with pytest.raises(UserError, match="convert it"):
        fid.load_feature_extractor(config)


def test_inception_with_a_missing_layer_or_non_finite_output_is_an_error():
    weights = create_narrow_inception(1008, 0)
    torch.save({k: v for k, v in weights.items() if "6b.branch7x7_2" not in k}, "missing.pt")
    with pytest.raises(UserError, match="missing.pt does not hold Inception"):
        fid.load_feature_extractor(fid.Config(weights="missing.pt"))
    torch.save(weights | {"Conv2d_1a_3x3.bn.running_var": -torch.ones(8)}, "nan.pt")
    with pytest.raises(UserError, match="NaN"):
        extract_image_features(make_pixels(1, 8, 8, 3), weights="nan.pt")


def test_resize_tf1_has_no_half_pixel_offset():
    row = torch.tensor([[[0, 100]]], dtype=torch.uint8)
    assert fid.resize_tf1(row, 4)[0].tolist() == [[0, 50, 100, 100]] * 4
    assert fid.resize_tf1(row.mT, 4)[0].T.tolist() == [[0, 50, 100, 100]] * 4


def extract_image_features(images, device="cpu", **options):
    extractor = fid.load_feature_extractor(fid.Config(device=device, **options))
    tensors = (torch.from_numpy(image).permute(2, 0, 1) for image in images)
    return extractor.extract_features(tensors, len(images), "test")


def test_features_of_mixed_sizes_do_not_depend_on_batching_or_threads(monkeypatch):
    torch.save(create_narrow_inception(1008, 0), "narrow.pt")
    images = [make_pixels(size, 9, 3, seed=seed) for seed, size in enumerate([8, 8, 400, 8, 5])]
    expected = extract_image_features(images, weights="narrow.pt", batch_size=1)
    assert_close(extract_image_features(images, weights="narrow.pt"), expected)
    monkeypatch.setattr(fid, "MAX_BATCH_BYTES", 1000)
    assert [len(batch) for batch in fid.batch_images(images, 8)] == [3, 2]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    assert_close(extract_image_features(images, weights="narrow.pt"), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_gpu_gives_the_cpu_scores_and_does_not_synchronize_in_a_batch():
    torch.save(create_narrow_inception(1008, 0), "narrow.pt")
    np.savez("fake.npz", make_pixels(20, 8, 8, 3) // 2)
    np.savez("real.npz", make_pixels(12, 8, 8, 3, seed=1))
    config = fid.Config("fake.npz", "real.npz", "cuda", weights="narrow.pt")
    fid.execute_command(
        fid.Config("real.npz", device="cuda", weights="narrow.pt", save_stats="stats.npz")
    )
    actual = fid.score_samples(config)
    assert fid.score_samples(config) == pytest.approx(actual, rel=1e-3, abs=1e-4)  # cached
    stored = fid.score_samples(replace(config, reference="stats.npz"))
    shutil.rmtree(".torch")
    expected = fid.score_samples(replace(config, device="cpu"))
    assert [actual, stored] == [pytest.approx(expected, rel=1e-3, abs=1e-4)] * 2
    extractor = fid.load_feature_extractor(config)
    torch.cuda.set_sync_debug_mode("error")
    try:
        extractor([torch.zeros(3, size, size, dtype=torch.uint8) for size in (8, 8, 16)])
    finally:
        torch.cuda.set_sync_debug_mode("default")


# ---- fid.py: inputs and stored statistics -----------------------------------------------------


@pytest.fixture
def run_fid(monkeypatch):
    """Run fid.py with a network whose features are pixels. `run_fid.batch_sizes` lists the last
    command's forward passes."""

    def extract_pixels(self, images):
        run_fid.batch_sizes.append(len(images))
        x = torch.stack([fid.resize_tf1(image, 2) for image in images]).flatten(1) / 255
        return {"pooled": x[:, :7], "spatial": x[:, 7:]}

    def run_fid(flags, weights="standard"):
        run_fid.batch_sizes = []
        argv = [*shlex.split(flags), "--device", "cpu"]
        if "--save-stats" not in argv:
            argv.append("--json")
        if weights:
            argv += ["--weights", f"{weights}.weights"]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            fid.execute_command(common.parse_args(fid.Config, argv))
        return json.loads(output.getvalue() or "null")

    save_standard_inception(create_narrow_inception(1008, 0, 7), "standard.weights", monkeypatch)
    common.write_weights(Path("other.weights"), create_narrow_inception(1008, 1, 7), {})
    common.write_weights(Path("tv.weights"), create_narrow_inception(1000, 2, 7), {})
    monkeypatch.setattr(fid.Inception, "__call__", extract_pixels)
    monkeypatch.setattr(fid.Inception, "widths", {"pooled": 7, "spatial": 5})
    np.savez("data.npz", images=make_pixels(12, 8, 8, 3), labels=np.arange(12) % 3)
    np.savez("fake.npz", make_pixels(20, 8, 8, 3, seed=1) // 2)
    return run_fid


def test_samples_are_scored_against_the_data_and_size_in_their_manifest(run_fid):
    np.savez("data.npz", make_pixels(12, 16, 24, 3))
    write_scored_samples(create_scored_model())
    scores = run_fid("")
    np.savez("small.npz", common.open_data("data.npz").read_all(8).permute(0, 2, 3, 1))
    assert scores == run_fid("samples data.npz") == run_fid("samples small.npz")
    names = "fid sfid is precision recall kid features weights n_samples n_reference"
    assert list(scores) == names.split() and scores["fid"] > 0
    assert (scores["n_samples"], scores["n_reference"]) == (6, 12)
    assert run_fid("data.npz samples")["fid"] == pytest.approx(scores["fid"])


def test_manifest_follows_a_moved_project_and_missing_data_names_the_argument(run_fid):
    write_scored_samples(create_scored_model())
    expected = run_fid("samples")
    Path("moved").mkdir()
    Path("samples").move_into("moved")
    with pytest.raises(UserError, match="data.npz does not exist.*second argument"):
        run_fid("moved/samples")
    Path("data.npz").move_into("moved")
    assert run_fid("moved/samples") == expected


def test_mixed_directory_scores_as_the_clean_array_at_any_batch_size(run_fid):
    for index, image in enumerate(np.load("fake.npz")["arr_0"]):
        scale = 1 + index % 3  # the network's features do not depend on it
        extension = ["png", "PNG", "Bmp"][index % 3]
        enlarged = image.repeat(scale, 0).repeat(scale, 1)
        save_image(f"my photos/{index % 2}/é/{index}.{extension}", enlarged)
    for name in ("._0.png", "desktop.ini", "manifest.json"):
        Path("my photos", name).write_text('{"size": 3, "data": "missing"}')
    expected = run_fid("fake.npz data.npz")
    for size in (1, 3, 100):
        actual = run_fid(f"'my photos' data.npz --batch-size {size}")
        assert actual == pytest.approx(expected, abs=1e-5)
        assert max(run_fid.batch_sizes) == min(size, 20)


@pytest.mark.parametrize("flags", ["", "--size 16", "--size 64"])
def test_directory_against_itself_has_fid_zero_at_any_size(run_fid, flags):
    for index, extension in enumerate(("png", "png", "jpe", "mpo")):
        save_image(f"photos/{index}.{extension}", make_pixels(150, 200 + index, 3, seed=index))
    scores = run_fid(f"photos photos {flags}")
    assert scores["fid"] < 1e-9 and scores["n_samples"] == scores["n_reference"] == 4


def test_container_and_labels_do_not_affect_the_score(run_fid):
    images = np.load("data.npz")["images"]
    np.save("channels_first.npy", images.transpose(0, 3, 1, 2))
    np.savez("bad_labels.npz", images=images, labels=np.full(5, 0.5))
    for index, image in enumerate(images):
        save_image(f"tree/{['', 'a/', 'b/'][index % 3]}{index}.png", image)
    shutil.make_archive("tree", "zip", "tree")
    for name in ("channels_first.npy", "bad_labels.npz", "tree", "tree.zip"):
        assert run_fid(f"{name} data.npz")["fid"] < 1e-9


def test_two_images_per_side_give_all_scores_except_precision_and_recall(run_fid):
    scores = run_fid("fake.npz data.npz --num-samples 2 --num-reference 2")
    assert all(math.isfinite(scores[name]) for name in ("fid", "sfid", "is", "kid"))
    assert "precision" not in scores and sum(run_fid.batch_sizes) == 4


def test_subsets_of_one_data_set_are_disjoint(run_fid):
    assert run_fid("fake.npz fake.npz --num-samples 10 --num-reference 10")["fid"] > 0.01
    assert 0 <= run_fid("fake.npz fake.npz")["fid"] < 1e-9


def test_only_the_standard_network_reports_the_name_fid(run_fid, inception_server, monkeypatch):
    url = common.get_hub_url("timm/inception_v3.tv_in1k", "model.safetensors")
    path = Path("release", url.split("/", 3)[3])
    path.parent.mkdir(parents=True)
    shutil.copy("tv.weights", path)
    monkeypatch.setattr(fid, "TORCHVISION_SHA256", hashlib.sha256(path.read_bytes()).hexdigest())
    scores = run_fid("fake.npz data.npz", None)
    assert list(scores)[:3] == ["fid_tv", "sfid_tv", "is_tv"]
    assert scores["features"] == "inception-tv"
    with pytest.raises(UserError, match="Cannot download"):
        run_fid("fake.npz data.npz --features inception", None)
    with pytest.raises(UserError, match="holds inception-tv"):
        run_fid("fake.npz data.npz --features inception", "tv")
    assert run_fid("fake.npz data.npz", "other")["weights"] == "unverified"


def test_reference_features_are_cached_by_pixels_and_network(run_fid):
    def count_extracted_images(weights):
        run_fid("fake.npz data.npz", weights)
        return sum(run_fid.batch_sizes)

    counts = [count_extracted_images(name) for name in ("standard", "standard", "other")]
    assert counts == [32, 20, 32]
    np.savez("data.npz", images=make_pixels(12, 8, 8, 3, seed=1))
    assert count_extracted_images("standard") == 32


@pytest.mark.parametrize("weights", ["standard", "tv"])
def test_saved_statistics_score_as_their_images_on_either_side(run_fid, weights):
    for name in ("fake", "data"):
        run_fid(f"{name}.npz --save-stats {name}-stats.npz", weights)
    stored = run_fid("fake-stats.npz data-stats.npz", weights)
    assert not run_fid.batch_sizes
    assert stored == pytest.approx(run_fid("fake.npz data.npz", weights))


def test_statistics_of_another_size_are_an_error(run_fid):
    np.savez("photos.npz", make_pixels(12, 16, 24, 3))
    write_scored_samples(create_scored_model())
    run_fid("photos.npz --save-stats whole.npz")
    for size in (8, 16):
        run_fid(f"photos.npz --save-stats {size}.npz --size {size}")
    statistics = np.load("16.npz")
    np.savez("adm.npz", make_pixels(4, 16, 16, 3), mu=statistics["mu"], sigma=statistics["sigma"])
    for flags in [
        *("samples whole.npz", "samples 16.npz", "samples adm.npz", "whole.npz samples"),
        *("fake.npz whole.npz", "fake.npz 16.npz", "fake.npz adm.npz", "photos.npz 8.npz"),
        *("16.npz 8.npz", "8.npz 16.npz", "16.npz fake.npz", "16.npz 16.npz --size 8"),
    ]:
        with pytest.raises(UserError, match=r"holds statistics of .* images, not .*--size (8|16)"):
            run_fid(flags)
        assert not run_fid.batch_sizes
    assert run_fid("samples 8.npz") == pytest.approx(run_fid("samples photos.npz"))
    assert run_fid("photos.npz 16.npz --size 16")["fid"] < 1e-9
    assert run_fid("photos.npz whole.npz")["fid"] < 1e-9


def test_sizes_that_differ_or_cannot_be_checked_are_reported(run_fid, capsys):
    np.savez("foreign.npz", mu=np.zeros(7), sigma=np.eye(7))
    np.savez("large.npz", make_pixels(4, 16, 16, 3))
    run_fid("fake.npz data.npz")
    assert capsys.readouterr().err == ""
    run_fid("fake.npz foreign.npz")
    assert "foreign.npz records no image size" in capsys.readouterr().err
    run_fid("fake.npz large.npz")
    assert "8x8 and the real images 16x16" in capsys.readouterr().err


def test_stored_samples_set_the_default_reference_count(run_fid, monkeypatch):
    monkeypatch.setattr(fid, "DEFAULT_COUNT", 4)
    run_fid("fake.npz --save-stats stored.npz", "tv")
    assert run_fid("stored.npz shapes --size 8", "tv")["n_reference"] == 20


def test_saved_statistics_use_adm_keys_only_for_the_standard_network(run_fid):
    run_fid("data.npz --save-stats adm.npz --include-images")
    run_fid("data.npz --save-stats tv.npz", "tv")
    saved = np.load("adm.npz")
    images = np.load("data.npz")["images"]
    features = images[:, ::4, ::4].transpose(0, 3, 1, 2).reshape(12, -1) / 255
    for suffix, x in (("", features[:, :7]), ("_s", features[:, 7:])):
        assert saved[f"mu{suffix}"] == pytest.approx(x.mean(0))
        assert saved[f"sigma{suffix}"] == pytest.approx(np.cov(x.T), abs=1e-7)
    assert (saved["arr_0"] == images).all() and "mu" not in np.load("tv.npz")


def test_saved_statistics_hold_no_images_or_paths_by_default(run_fid, tmp_path):
    run_fid(shlex.join([str(tmp_path / "data.npz"), "--save-stats", "stats.npz"]))
    saved = np.load("stats.npz")
    assert set(saved) == {"nanoturbo", "pooled", "mu", "sigma", "mu_s", "sigma_s"}
    assert tmp_path.name not in saved["nanoturbo"].item()


def test_statistics_of_other_tools_give_only_the_scores_that_they_support(run_fid):
    run_fid("data.npz --save-stats saved.npz --include-images")
    saved = np.load("saved.npz")
    expected = run_fid("fake.npz data.npz")
    np.savez_compressed("pytorch-fid.npz", mu=saved["mu"], sigma=saved["sigma"])
    moments = {name: saved[name] for name in ("mu", "sigma", "mu_s", "sigma_s")}
    np.savez("adm.npz", saved["arr_0"][:5], mu_clip=np.ones(3), **moments)
    plain = run_fid("fake.npz pytorch-fid.npz")
    adm = run_fid("fake.npz adm.npz")
    assert plain["fid"] == adm["fid"] == pytest.approx(expected["fid"])
    assert not {"sfid", "precision", "kid"} & set(plain) and plain["n_reference"] is None
    assert adm["sfid"] == pytest.approx(expected["sfid"]) and "recall" in adm
    assert run_fid("pytorch-fid.npz fake.npz")["fid"] == pytest.approx(expected["fid"])


def test_statistics_of_another_network_are_never_used(run_fid):
    np.savez("foreign.npz", mu=np.zeros(7), sigma=np.eye(7))
    np.savez("layer.npz", mu=np.zeros(3), sigma=np.eye(3))
    np.savez("nan.npz", mu=np.full(7, np.nan), sigma=np.eye(7))
    np.savez("mean.npz", mu=np.zeros(7))
    run_fid("data.npz --save-stats tv.npz", "tv")
    run_fid("data.npz --save-stats standard.npz")
    for flags, weights, message in [
        ("fake.npz foreign.npz", "tv", "statistics of inception, not of inception-tv"),
        ("foreign.npz fake.npz", "tv", "statistics of inception, not of inception-tv"),
        ("fake.npz tv.npz", "standard", "statistics of inception-tv, not of inception"),
        ("fake.npz standard.npz", "other", "statistics of other weights"),
        ("fake.npz layer.npz", "standard", "another layer"),
        ("layer.npz fake.npz", "standard", "another layer"),
        ("fake.npz nan.npz", "standard", "not finite"),
        ("fake.npz mean.npz", "standard", "no sigma"),
    ]:
        with pytest.raises(UserError, match=message):
            run_fid(flags, weights)
        assert not run_fid.batch_sizes
    run_fid("data.npz --save-stats adm.npz --include-images")
    for weights in ("tv", "other"):
        assert run_fid("fake.npz adm.npz", weights) == run_fid("fake.npz data.npz", weights)


def test_unusable_images_are_reported_before_feature_extraction(run_fid):
    Path("samples").mkdir()
    with pytest.raises(UserError, match="no images"):
        run_fid("samples")
    save_image("samples/a.png")
    with pytest.raises(UserError, match="two images"):
        run_fid("samples data.npz")
    save_image("samples/b.png")
    with pytest.raises(UserError, match="manifest.*second argument"):
        run_fid("samples")
    Path("samples/z.png").write_bytes(Path("samples/a.png").read_bytes()[:80])
    for flags in ("samples data.npz", "data.npz samples"):
        with pytest.raises(UserError, match="z.png"):
            run_fid(flags)
        assert not run_fid.batch_sizes


# ---- fid.py: curves ---------------------------------------------------------------------------


def write_scored_checkpoint(directory, step, model=None):
    """Add a model's weights and a log row to the run in `directory`."""
    model = model or create_scored_model()
    common.save_model(Path(directory, "weights", f"step-{step:07}.safetensors"), model, model.card)
    with Path(directory, "log.jsonl").open("a") as log:
        print(json.dumps({"step": step, "seconds": 1.5 * step}), file=log)
    return model


def read_curves_table(path="runs/curves.csv"):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_curves_score_each_checkpoint_once_and_as_its_samples_score(run_fid, monkeypatch):
    name = "<b>&'x, y"
    checkpoints = list(itertools.product([name, "student"], [1, 2]))
    models = [write_scored_checkpoint(*checkpoint) for checkpoint in checkpoints]
    write_scored_samples(models[-1])
    Path("student/weights/step-2 copy.safetensors").touch()
    flags = f'--curves "{name}" student --num-samples 6'
    first = run_fid(flags)["points"]
    assert [(row["run"], row["step"]) for row in first] == checkpoints
    assert first[-1]["fid"] == run_fid("samples")["fid"] != first[-2]["fid"]
    assert first[-1]["seconds"] == 3

    write_scored_checkpoint("student", 3)
    loaded_paths = []
    load_model = common.load_model
    monkeypatch.setattr(
        common, "load_model", lambda path, flag: loaded_paths.append(path) or load_model(path, flag)
    )
    second = run_fid(flags)["points"]
    assert second[:4] == first and sum(run_fid.batch_sizes) == 6
    assert len(loaded_paths) == 3  # each run's last checkpoint, for its metadata, and the new one

    table = read_curves_table()
    distances = [row["fid"] for row in second]
    assert table[0]["run"] == name
    assert [float(row["fid"]) for row in table] == pytest.approx(distances, 1e-5)
    svg = ElementTree.parse("runs/curves.svg")
    assert f"● {name}" in [text.text for text in svg.iterfind("{*}text")]
    heights = [float(marker.get("cy")) for marker in svg.iterfind("{*}circle")][:5]
    assert np.corrcoef(heights, distances)[0, 1] < -0.999
    np.savez("data.npz", make_pixels(12, 8, 8, 3, seed=2))
    assert run_fid(flags)["points"][0]["fid"] != first[0]["fid"]


def test_curves_sample_with_the_given_steps_guidance_interval_and_size(run_fid):
    model = write_scored_checkpoint("run", 1)
    distances = []
    for flags, changes in [
        ("", {}),
        ("--infer-steps 3", {"steps": 3}),
        ("--cfg 4", {"cfg": 4}),
        ("--cfg 4 --cfg-interval 0.1 0.9", {"cfg": 4, "interval": (0.1, 0.9)}),
    ]:
        write_scored_samples(model, replace(model.card.sampler, **changes))
        (row,) = run_fid(f"--curves run --num-samples 6 {flags}")["points"]
        assert row["fid"] == run_fid("samples")["fid"]
        distances.append(row["fid"])
    assert len(set(distances)) == 4
    (row,) = run_fid(f"--curves run --num-samples 6 {flags} --size 4")["points"]
    assert row["fid"] == run_fid("samples --size 4")["fid"]


def test_curves_score_a_unet_and_need_no_writable_cache(run_fid):
    config = {"sample_size": 8, "block_out_channels": [8], "norm_num_groups": 4}
    config |= {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = randomize(UNet(config, NoiseSchedule({})), 0.05)
    sampler = common.configure_sampler(common.Sampler("renoise", 4), model.schedule)
    model.card = common.ModelMetadata(None, 8, sampler)
    write_scored_checkpoint("run", 1, model)
    write_scored_samples(model, common.configure_sampler(sampler, model.schedule, steps=2))
    Path(".torch").touch()
    (row,) = run_fid("--curves run --num-samples 6 --infer-steps 2 --data data.npz")["points"]
    assert row["fid"] == run_fid("samples data.npz")["fid"]
    with pytest.raises(UserError, match="give them with --data"):
        run_fid("--curves run")
    with pytest.raises(UserError, match="--cfg has no effect"):
        run_fid("--curves run --data data.npz --cfg 2")


def test_curves_table_holds_no_absolute_path_or_formula(run_fid, tmp_path):
    for name in ("=1+1", "run"):
        write_scored_checkpoint(name, 1)
    run_fid(shlex.join(["--curves", "=1+1", str(tmp_path / "run"), "--num-samples", "4"]))
    rows = [(row["run"], row["reference"]) for row in read_curves_table()]
    assert rows == [("'=1+1", "./data.npz"), ("./run", "./data.npz")]
    assert tmp_path.name not in Path("runs/curves.svg").read_text()


def test_curves_replace_the_output_of_the_first_release(run_fid):
    write_scored_checkpoint("run", 1)
    Path("old.csv").write_text(
        "run,step,seconds,fid_tv,sfid_tv,is_tv,precision,recall,kid,features,weights,n_samples,"
        "n_reference,reference\nruns/a,1,2,3,4,5,1,1,0,inception-tv,published,6,12,shapes\n"
    )
    Path("old.svg").write_text(
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1120 543" style="font-family: '
        'sans-serif; font-size: 12px"><rect width="100%" height="100%" fill="white" />'
        '<text x="10" y="18">inception-tv, 6 samples</text></svg>'
    )
    run_fid("--curves run --num-samples 4 --out old")
    assert [row["run"] for row in read_curves_table("old.csv")] == ["run"]
    assert "4 samples" in Path("old.svg").read_text()


def test_invalid_fid_commands_fail_before_any_work_and_change_no_file(run_fid):
    write_scored_checkpoint("run", 1)
    write_scored_checkpoint("orphan", 1, create_scored_model("missing.npz"))
    run_fid("data.npz --save-stats stats.npz")
    run_fid("data.npz --save-stats large.npz --size 16")
    Path("results.csv").write_text("run,step,seconds,loss\n")
    Path("figure.svg").write_bytes(common.render_chart("loss", {}, [], 1))
    Path("directory.csv").mkdir()
    expected_files = read_tree(".")
    for flags, message in [
        ("--curves run --out results", "did not write results.csv"),
        ("--curves run --out figure", "did not write figure.svg"),
        ("--curves run --out directory", "did not write directory.csv"),
        ("--curves run --out data.npz/curves", "--out: .* not a directory"),
        ("--curves run missing", "missing is not a run"),
        ("--curves run orphan", "missing.npz does not exist.*--data"),
        ("--curves run --data large.npz", "--size 8"),
        ("--curves run --cfg-interval 0.1 0.9", "--cfg-interval has no effect"),
        ("--curves run --cfg 2 --cfg-interval 0.9 0.1", "LOW < HIGH"),
        ("--curves run --infer-steps 1000000", "--infer-steps .* <= 1,000"),
        ("--curves run --num-samples 10000000000", "--num-samples .* <= 1,000,000"),
        ("fake.npz --curves run", "only runs"),
        ("missing data.npz", "missing does not exist.*first argument"),
        ("fake.npz data.npz --size 100000", "--size .* <= 4,096"),
        ("fake.npz data.npz --batch-size 100000", "--batch-size .* <= 1,024"),
        ("fake.npz data.npz --data data.npz", "--data has no effect"),
        ("fake.npz data.npz --out results", "--out has no effect"),
        ("fake.npz data.npz --cfg 2", "--cfg has no effect"),
        ("fake.npz data.npz --include-images", "--include-images has no effect"),
        ("fake.npz stats.npz --num-reference 5", "--num-reference has no effect"),
        ("stats.npz fake.npz --num-samples 5", "--num-samples has no effect"),
        ("fake.npz --save-stats data.npz", "data.npz exists"),
        ("fake.npz --save-stats new.txt", "end in .npz"),
        ("fake.npz --save-stats data.npz/new.npz", "--save-stats: .* not a directory"),
        ("fake.npz --save-stats new.npz --json", "--json has no effect"),
        ("fake.npz --save-stats new.npz --num-reference 5", "--num-reference has no effect"),
        ("fake.npz data.npz --save-stats new.npz", "one set of images"),
        ("stats.npz --save-stats new.npz", "needs images"),
    ]:
        with pytest.raises(UserError, match=message):
            run_fid(flags)
        assert not run_fid.batch_sizes, flags
    assert read_tree(".") == expected_files


# ---- fid.py: against other libraries, on real weights -----------------------------------------


def render_scored_shapes(first_chunk=0, count=2):
    chunks = range(first_chunk, first_chunk + 3)
    return np.concatenate([render_shapes(chunk, count) for chunk in chunks])


@pytest.fixture
def inception_stand_in(monkeypatch):
    """torchvision's real weights in the standard file's layout and container."""
    weights, _ = common.read_weights(fid.download_inception("inception-tv"))
    weights |= {"fc.weight": torch.randn(1008, 2048) / 20, "fc.bias": torch.randn(1008)}
    save_standard_inception(weights, "stand-in.pth", monkeypatch)
    return "stand-in.pth"


@pytest.mark.downloads
def test_narrow_inception_has_the_keys_and_kernel_sizes_of_the_real_one():
    def get_kernel_sizes(weights):
        return {key: tensor.shape[2:] for key, tensor in weights.items()}

    weights, _ = common.read_weights(fid.download_inception("inception-tv"))
    assert get_kernel_sizes(create_narrow_inception(1008, 0)) == get_kernel_sizes(weights)


@pytest.mark.downloads
@pytest.mark.parametrize(
    "name, expected", [("inception-tv", "58b9ecc063c17c22"), ("dinov2", "aa118128b138be6d")]
)
def test_feature_extractor_hash_matches_stored_statistics(name, expected):
    assert fid.load_feature_extractor(fid.Config(features=name)).weights_hash == expected


@pytest.mark.peers
@pytest.mark.downloads
def test_torchvision_inception_matches_timm_at_any_batch_size():
    import timm

    images = render_scored_shapes()
    peer = timm.create_model("inception_v3.tv_in1k", pretrained=True, num_classes=0).eval()
    with torch.no_grad():
        expected = peer(fid.resize_tf1(torch.from_numpy(images).permute(0, 3, 1, 2)) / 127.5 - 1)
    for size in (1, 6):
        actual = extract_image_features(images, features="inception-tv", batch_size=size)
        assert_close(actual["pooled"], expected, atol=2e-4, rtol=0)


@pytest.mark.peers
@pytest.mark.downloads
def test_fd_dinov2_features_match_transformers_and_its_image_processor():
    from transformers import AutoImageProcessor, Dinov2Model

    name = "facebook/dinov2-small"
    images = render_scored_shapes()[:, 4:]
    resized = [Image.fromarray(x).resize((224, 224), Image.Resampling.BICUBIC) for x in images]
    processor = AutoImageProcessor.from_pretrained(name)
    batch = processor(resized, do_resize=False, do_center_crop=False, return_tensors="pt")
    with torch.no_grad():
        expected = Dinov2Model.from_pretrained(name)(**batch).pooler_output
    actual = extract_image_features(images, features="dinov2")
    assert_close(actual["pooled"], expected, atol=2e-3, rtol=0)


@pytest.mark.peers
@pytest.mark.downloads
def test_sfid_features_are_those_of_adm(inception_stand_in):
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    peer = FeatureExtractorInceptionV3(
        "peer", ["2048"], feature_extractor_weights_path=inception_stand_in
    )
    outputs = []
    peer.Mixed_6d.branch1x1.register_forward_hook(lambda module, x, output: outputs.append(output))
    images = make_pixels(2, 333, 500, 3)
    (pooled,) = peer(torch.from_numpy(images).permute(0, 3, 1, 2))
    expected = {"pooled": pooled, "spatial": outputs[0][:, :7].permute(0, 2, 3, 1).flatten(1)}
    actual = extract_image_features(images, weights=inception_stand_in)
    assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.peers
@pytest.mark.downloads
def test_scores_match_torch_fidelity_and_pytorch_fid_reads_saved_statistics(inception_stand_in):
    import torch_fidelity
    from pytorch_fid.fid_score import compute_statistics_of_path

    for directory, first_chunk in (("fake", 0), ("real", 2)):
        for index, image in enumerate(render_scored_shapes(first_chunk, 10)):
            save_image(f"{directory}/{index}.png", image)
    expected = torch_fidelity.calculate_metrics(
        input1="fake",
        input2="real",
        **dict.fromkeys(["fid", "isc", "kid", "prc"], True),
        isc_splits=1,
        kid_subsets=1,
        kid_subset_size=30,
        feature_extractor="inception-v3-compat",
        feature_layer_prc="2048",
        feature_extractor_weights_path=inception_stand_in,
        cuda=False,
        cache=False,
    )
    actual = fid.score_samples(fid.Config("fake", "real", weights=inception_stand_in))
    assert actual["fid"] == pytest.approx(expected["frechet_inception_distance"], abs=0.01)
    assert actual["is"] == pytest.approx(expected["inception_score_mean"], abs=1e-4)
    assert actual["kid"] == pytest.approx(expected["kernel_inception_distance_mean"], abs=1e-5)
    for name in ("precision", "recall"):
        assert actual[name] == pytest.approx(expected[name], abs=1e-6)
    assert actual["precision"] != actual["recall"]

    fid.execute_command(fid.Config("real", weights=inception_stand_in, save_stats="real.npz"))
    mu, sigma = compute_statistics_of_path("real.npz", None, 1, 2048, "cpu")
    features = extract_image_features(render_scored_shapes(2, 10), weights=inception_stand_in)
    pooled = features["pooled"].double()
    assert_close((mu, sigma), (pooled.mean(0).numpy(), pooled.T.cov().numpy()), atol=1e-4, rtol=0)


# ---- Every trainer: errors, resuming, signals and processes -----------------------------------

SCRIPT_FLAGS = {
    "repa": f"{TEACHER_FLAGS} {ARCHITECTURE_FLAGS}",
    "sra": f"{TEACHER_FLAGS} {ARCHITECTURE_FLAGS}",
    "dmd2_lora": f"{DMD2_FLAGS} --teacher teacher.safetensors --num-samples 5",
    "blockcausal_dmd": f"{BLOCKCAUSAL_FLAGS} --frames 2 --clips 1 --critic-updates 1",
}
# For scripts in other processes, where the `skip_previews` fixture has no effect.
SKIP_PREVIEWS_CODE = """
import blockcausal_dmd, common, dmd2_lora
common.Run.is_preview_due = lambda run: False
dmd2_lora.save_comparison = blockcausal_dmd.save_comparison = lambda *arguments: None
"""


def run_probe(flags):
    return run_script("repa", f"--probe teacher.safetensors {DINO_FLAG} {flags}")


def run_tiny_script(name, flags):
    return run_script(name, f"{SCRIPT_FLAGS[name]} {flags}")


@pytest.mark.parametrize(
    "command, flags, cause",
    [
        # Invalid values.
        (run_repa, "--steps 0", "--steps"),
        (run_repa, "--lr nan", "--lr"),
        (run_repa, "--ema 2", "--ema"),
        (run_repa, "--variant best", "--variant"),
        (run_repa, "--size 10", "--patch"),
        (run_repa, "--heads 3", "--heads"),
        (run_repa, "--device cuda:99", "--device"),
        (run_repa, "--init teacher.safetensors --size 10", "--size"),
        (run_sra, "--variant staged --refresh 0", "--refresh"),
        (run_dmd2, "--critic-rank 1", "--critic-rank"),
        (run_dmd2, "--mistake no-dm --cfg 1", "nothing to train"),
        (run_dmd2, "--mistake no-dm --ca coupled", "nothing to train"),
        (run_dmd2, "--layers (", r"--layers \("),
        (run_dmd2, "--layers no-such-layer", "--layers no-such-layer"),
        (run_dmd2, "--timesteps 0.5 1", "--timesteps"),
        (run_dmd2, "--timesteps 1 0.5 --infer-steps 3", "--timesteps"),
        (run_dmd2, "--teacher ddpm --cfg 2", "--cfg"),
        (run_sampling, "--teacher ddpm --cfg 2", "--cfg"),
        (run_sampling, "--cfg-interval 0.9 0.1", "--cfg-interval"),
        (run_sampling, "--label unicorn", "--label"),
        # Absurd sizes.
        (run_repa, "--size 40000", "--size .* must be <="),
        (run_repa, "--batch-size 1000000000", "--batch-size .* must be <="),
        (run_repa, "--width 1000000", "--width .* must be <="),
        (run_dmd2, "--rank 1000000", "--rank .* must be <="),
        (run_dmd2, "--infer-steps 1000000000", "--infer-steps .* must be <="),
        (run_sampling, "--num-samples 1000000000000", "--num-samples .* must be <="),
        # Flags that would be ignored.
        (run_repa, "--dino-weight 1", "--dino-weight has no effect with --variant none"),
        (run_repa, "--variant dino --vae-weight 1", "--vae-weight has no effect"),
        (run_repa, "--init teacher.safetensors --depth 3", "--depth has no effect with --init"),
        (run_probe, "--steps 3", "--steps has no effect with --probe"),
        (run_sra, "--refresh 3", "--refresh has no effect with --variant ema"),
        (run_dmd2, "--lora x", "--lora has no effect without --sample"),
        (run_dmd2, "--label 1", "--label has no effect without --sample"),
        (run_dmd2, "--frechet-weight 2", "--frechet-weight has no effect without --data"),
        (run_dmd2, "--cfg 1 --ramp 5", "--ramp has no effect"),
        (run_dmd2, "--teacher ddpm --ramp 5", "--ramp has no effect"),
        (run_dmd2, "--teacher ddpm --ca coupled", "--ca has no effect"),
        (run_sampling, "--rank 4", "--rank has no effect with --sample"),
        # Inputs.
        (run_repa, "--data nowhere", "nowhere.*--data"),
        (run_repa, "--init nowhere", "nowhere.*--init"),
        (run_repa, "--variant dit --dit nowhere", "nowhere.*--dit"),
        (run_dmd2, "--teacher nowhere", "nowhere.*--teacher"),
        (run_dmd2, "--data nowhere", "nowhere.*--data"),
        (run_dmd2, "--teacher bounce", "--teacher .* video model"),
        (run_repa, "--init bounce", "--init .* for images"),
        (run_repa, "--init ddpm", "--init .* PixelDiT"),
        (run_repa, "--variant dit --dit bounce", "--dit .* video model"),
        (run_repa, "--variant dit --dit ddpm", "--dit .* not a UNet"),
        # Output locations.
        (run_repa, "--out data.npz/run", "--out"),
        (run_sra, "--out data.npz", "--out"),
        (run_dmd2, "--out data.npz/run", "--out"),
        (run_blockcausal, "--out data.npz/run", "--out"),
        (run_probe, "--out data.npz", "--out"),
        (run_dmd2, "--out samples/run", "--samples"),
        (run_dmd2, "--samples data.npz", "--samples"),
        (run_dmd2, "--samples data.npz/samples", "--samples"),
        (run_dmd2, "--samples ddpm", "did not write"),
    ],
)
def test_invalid_command_is_rejected_before_anything_is_written(
    tiny_files, monkeypatch, command, flags, cause
):
    monkeypatch.setattr(common.Optimizer, "step", lambda *_: pytest.fail("training began"))
    expected = read_tree(".")
    with pytest.raises(UserError, match=cause):
        command(flags)
    assert read_tree(".") == expected


def test_unreadable_image_is_named_before_a_run_is_created():
    save_image("photos/good.png")
    Path("photos/truncated.png").write_bytes(Path("photos/good.png").read_bytes()[:80])
    with pytest.raises(UserError, match="truncated.png"):
        run_repa("--data photos")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "script, flags",
    [
        ("repa", f"--variant dino {DINO_FLAG} --align-until 12 --mirror"),
        ("repa", "--precision fp16"),
        ("sra", "--variant staged --refresh 3"),
        ("dmd2_lora", "--sampler ab2"),
        ("dmd2_lora", "--inputs data"),
        ("dmd2_lora", f"--teacher ddpm --layers mid_block {FRECHET_FLAGS}"),
        ("blockcausal_dmd", ""),
    ],
)
def test_resumed_and_extended_run_equals_an_uninterrupted_one(
    tiny_files, skip_previews, monkeypatch, script, flags
):
    def train(steps, out):
        run_tiny_script(script, f"{flags} --steps {steps} --save-every 4 --out {out}")

    train(13, "whole")
    train(4, "parts")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        update = common.EMA.update
        patch.setattr(common.EMA, "update", lambda *args: update(*args) or 1 / (args[2] - 11))
        train(13, "parts")
    assert read_log_rows("parts")[-1]["step"] == 10  # after the checkpoint at 8
    train(13, "parts")
    assert read_model_bytes("parts") == read_model_bytes("whole")
    parts, whole = ([r | {"seconds": 0} for r in read_log_rows(d)] for d in ("parts", "whole"))
    assert parts == whole


@pytest.mark.parametrize("train", [run_repa, run_dmd2])
def test_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(
    tiny_files, skip_previews, monkeypatch, train
):
    train("--steps 2 --out run")
    expected = read_tree("run")
    monkeypatch.setattr(common, "flow_loss", lambda v, *_: v.mean() * math.nan)
    with pytest.raises(UserError, match="not finite"):
        train("--steps 30 --out run")
    assert read_tree("run") | {"config.json": None} == expected | {"config.json": None}


def test_each_trainer_saves_its_ema_and_not_its_last_weights(tiny_files, skip_previews):
    """After one step, the EMA has moved nine tenths of the distance."""
    head = "final_layer.linear.weight"  # starts at zero, as a LoRA's B does
    for train in (run_repa, run_sra):
        directory = train("--steps 1 --warmup 0")
        last = read_checkpoint(directory)["state"]["weights"][f"model.{head}"]
        assert_close(read_saved_weights(directory)[head], 0.9 * last)
    run_dmd2("--steps 1 --lr 0.01 --out lora")
    b = read_saved_weights("lora", "adapter_model")[
        "base_model.model.t_embedder.mlp.0.lora_B.weight"
    ]
    assert_close(b, 0.9 * read_checkpoint("lora")["state"]["student"]["branches.0.B"])
    run_blockcausal("--steps 1 --lr 1 --out video")
    first = read_saved_weights("video/forcing")[head]
    last = read_checkpoint("video")["state"]["student"][head]
    assert_close(read_saved_weights("video")[head], first.lerp(last, 0.9))
    assert min(b.abs().max(), (last - first).abs().max()) > 1e-3


@pytest.mark.parametrize(
    "script, number",
    [("repa", signal.SIGINT), *((script, signal.SIGTERM) for script in SCRIPT_FLAGS)],
)
def test_signal_saves_a_checkpoint_after_the_current_step(
    tiny_files, skip_previews, monkeypatch, script, number
):
    def update_with_signal(ema, model, step, update=common.EMA.update):
        if step == 3:
            signal.raise_signal(number)
        update(ema, model, step)

    handler = signal.getsignal(number)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + number)):
        patch.setattr(common.EMA, "update", update_with_signal)
        patch.setattr(sys, "argv", f"{script} {SCRIPT_FLAGS[script]} --steps 5 --out parts".split())
        importlib.import_module(script).main()
    assert read_checkpoint("parts")["step"] == 3 and signal.getsignal(number) is handler
    run_tiny_script(script, "--steps 3 --out whole")
    if script == "dmd2_lora":
        run_sampling("--lora parts --num-samples 5 --samples stopped")
        assert read_tree("stopped") == read_tree("samples")
    for out in ("parts", "whole"):
        run_tiny_script(script, f"--steps 5 --out {out}")
    assert read_model_bytes("parts") == read_model_bytes("whole")


@pytest.mark.parametrize("script", SCRIPT_FLAGS)
def test_full_disk_or_wrong_checkpoint_is_named_and_loses_nothing(
    tiny_files, skip_previews, capsys, script
):
    """`capsys` keeps the messages in memory, where the limit on file sizes does not apply."""
    resource = pytest.importorskip("resource")
    train = partial(run_tiny_script, script)
    for flags in ("--out whole --steps 3", "--out run --steps 2", "--out other --steps 1 --seed 1"):
        train(flags)
    path = Path("run/checkpoint.pt")
    valid = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for max_file_size in (100, len(valid) // 2, len(valid) - 100):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, limits[1]))
        try:
            with pytest.raises(UserError, match="No disk space to write run"):
                train("--out run --steps 3")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert path.read_bytes() == valid
    torch.save({"model": torch.ones(3)}, "foreign.pt")
    other_files = [Path(name).read_bytes() for name in ("other/checkpoint.pt", "foreign.pt")]
    for invalid in (valid[:-99], b"", *other_files):
        path.write_bytes(invalid)
        expected = read_tree("run")
        with pytest.raises(UserError, match="checkpoint.pt"):
            train("--out run --steps 3")
        assert read_tree("run") == expected
    path.write_bytes(valid)
    train("--out run --steps 3")
    assert read_model_bytes("run") == read_model_bytes("whole")


KILL_CODE = """
import importlib, itertools, json, multiprocessing, random, sys, time, torch._dynamo

def run_until_timeout(out, timeout):
    sys.argv[1:] = [*flags.split(), "--steps", "6", "--save-every", "1", "--out", out]
    child = multiprocessing.get_context("fork").Process(target=script.main)
    child.start()
    child.join(timeout)
    child.kill()
    child.join()
    assert child.exitcode in (0, -9)
    return child.exitcode == 0

rng = random.Random(0)
for name, flags in json.loads(sys.argv[1]).items():
    script = importlib.import_module(name)
    start_time = time.monotonic()
    run_until_timeout(f"{name}/whole", None)
    max_timeout = (time.monotonic() - start_time) / 3
    timeouts = [rng.uniform(0, max_timeout) for _ in range(20)]
    for index in itertools.takewhile(lambda _: timeouts, itertools.count()):
        while not run_until_timeout(f"{name}/parts-{index}", timeouts.pop() if timeouts else None):
            pass
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses fork")
def test_run_that_is_killed_twenty_times_ends_with_the_same_files(tiny_files):
    result = run_python("-c", SKIP_PREVIEWS_CODE + KILL_CODE, json.dumps(SCRIPT_FLAGS))
    assert result.returncode == 0, result.stderr
    for script in SCRIPT_FLAGS:
        directories = list(Path(script).glob("parts-*"))
        assert set(map(read_model_bytes, directories)) == {read_model_bytes(f"{script}/whole")}
        assert all(len(read_log_rows(directory)) == 6 for directory in directories)
    assert not list(Path().rglob(".*.partial"))


@pytest.fixture
def meta_device(monkeypatch):
    """Train on the meta device, whose tensors have no values, so that reading one is an error.
    On a GPU, a read synchronizes with the host and cannot be part of a CUDA graph."""
    for module in ("nanoturbo.device", "nanoturbo.teacher"):
        monkeypatch.setattr(f"{module}.select_device", lambda name: torch.device("meta"))
    monkeypatch.setattr(torch, "autocast", lambda *arguments, **options: contextlib.nullcontext())
    for module in ("nanoturbo.weights", "common"):
        monkeypatch.setattr(f"{module}.hash_tensors", lambda tensors: "")
    monkeypatch.setattr(dmd2_lora.FrechetTerm, "fit_real_images", lambda *arguments: None)
    monkeypatch.setattr(torch.optim, "Adam", lambda parameters, **_: torch.optim.SGD(parameters))


@pytest.mark.parametrize(
    "script, flags",
    [
        ("repa", f"--variant dino {DINO_FLAG} --cache-gb 0 --mirror"),
        ("sra", ""),
        ("dmd2_lora", "--head-start 0"),
        ("dmd2_lora", "--head-start 0 --preset anima"),
        ("dmd2_lora", f"--head-start 0 --teacher ddpm --layers mid {FRECHET_FLAGS}"),
    ],
)
def test_no_image_training_step_reads_a_value_from_the_device(
    tiny_files, meta_device, monkeypatch, script, flags
):
    monkeypatch.setattr(common.Run, "log", lambda run, step, metrics: sys.exit(f"step {step} ran"))
    with pytest.raises(SystemExit, match="step 1 ran"):
        run_tiny_script(script, f"{flags} --precision fp16")  # fp16 adds the loss scale


def test_no_video_training_step_reads_a_value_from_the_device(meta_device):
    config = common.parse_args(
        blockcausal_dmd.Config, f"{BLOCKCAUSAL_FLAGS} --precision fp16".split()
    )
    teacher, student = (
        common.prepare_model(create_tiny_model(replace(TINY_ARCH, depth=1, pixel_depth=1)), config)
        for _ in range(2)
    )
    teacher.card = ModelMetadata("bounce", 8, frames=2)
    student.card = replace(teacher.card, block=1, window=1, pinned=True)
    data = blockcausal_dmd.open_clip_data(teacher.card)
    trainers = [blockcausal_dmd.FlowTrainer(config, data, model) for model in (teacher, student)]
    for trainer in [*trainers, blockcausal_dmd.DMDTrainer(config, teacher, student)]:
        assert all(value.is_meta for value in trainer.train_step(10).values())


def test_project_stores_no_absolute_path_and_works_after_it_is_moved(
    tiny_files, skip_previews, monkeypatch, tmp_path
):
    def run_project(steps):
        root = Path.cwd()  # users may give absolute paths too
        flags = f"--data {root}/data.npz --dino {root}/dino.safetensors"
        run_repa(f"--variant dino {flags} --steps 2 --out {root}/teacher")
        flags += " --frechet-weight 1"
        run_dmd2(f"--teacher {root}/teacher {flags} --steps {steps} --samples {root}/samples")
        run_dmd2(f"--teacher {root}/ddpm --layers mid_block --steps {steps} --samples ddpm-samples")
        run_blockcausal(f"--data {root}/clips --steps {steps} --out {root}/video")

    Path("old").mkdir()
    for name in ("data.npz", "dino.safetensors", "ddpm"):
        shutil.move(name, "old")
    for index in range(4):
        save_image(f"old/clips/a/{index}.png", make_pixels(8, 8, 3, seed=index))
    monkeypatch.chdir("old")
    run_project(steps=1)
    for path in Path().rglob("*"):
        assert path.is_dir() or os.fsencode(tmp_path) not in path.read_bytes(), path

    monkeypatch.chdir(tmp_path)
    Path("old").rename("new")
    for run, samples in [("teacher", "samples"), ("ddpm", "ddpm-samples")]:
        run_sampling(f"--lora new/runs/dmd2-{run}")
        assert_same_images("samples", f"new/{samples}")
    data = str(Path("new/data.npz").resolve())
    assert common.load_model("new/teacher").card.data == data
    assert common.read_manifest(Path("new/samples"))["data"] == data
    monkeypatch.chdir("new")
    run_project(steps=2)
    for directory in (*Path("runs").iterdir(), "video"):
        assert [row["step"] for row in read_log_rows(directory)] == [1, 2]

    Path("teacher").rename("renamed")
    with pytest.raises(UserError, match="no model at .*teacher.*--teacher"):
        run_sampling("--lora runs/dmd2-teacher")
    run_sampling("--lora runs/dmd2-teacher --teacher renamed --samples again")
    assert_same_images("again", "samples")
    Path("data.npz").unlink()
    with pytest.raises(UserError, match="data.npz does not exist; set --data"):
        run_dmd2("--teacher renamed --preset anima")


TWO_PROCESS_CODE = """
import json, os, signal, sys
from conftest import run_script
from nanoturbo.distributed import gather_objects

def step_and_compare(optimizer, lr, step=common.Optimizer.step):
    gradients = common.hash_tensors(p.grad for p in optimizer.parameters if p.grad is not None)
    norm = step(optimizer, lr)
    assert len(set(gather_objects(common.hash_tensors(optimizer.parameters)))) == 1
    assert len(set(gather_objects(gradients))) == 2 or norm == 0
    comparisons.append(norm > 0)
    return norm

def update_with_signal(ema, model, step, update=common.EMA.update):
    if step == signal_step and common.get_rank() == 1:
        signal.raise_signal(signal.SIGTERM)
    update(ema, model, step)

def forbid_writes(event, arguments):
    if event == "open" and arguments[2] & os.O_CREAT:
        assert not str(arguments[0]).endswith((".partial", ".jsonl", ".png", ".lock"))

comparisons = []
common.Optimizer.step = step_and_compare
common.EMA.update = update_with_signal
if os.environ["RANK"] == "1":
    sys.addaudithook(forbid_writes)
for name, flags in json.loads(sys.argv[1]).items():
    for out, signal_step in [("parts", 3), ("parts", None), ("whole", None)]:
        is_stopped = False
        try:
            run_script(name, f"{flags} --steps 5 --out {out}-{name}")
        except KeyboardInterrupt:
            is_stopped = True
        assert is_stopped == bool(signal_step)
        gather_objects(None)
assert sum(comparisons) > 70  # of 82 updates; some first ones have no gradient
"""


def test_two_processes_have_different_data_and_equal_weights_and_stop_and_resume(tiny_files):
    Path("script.py").write_text(SKIP_PREVIEWS_CODE + TWO_PROCESS_CODE)
    result = run_torchrun("--nproc-per-node=2", "script.py", json.dumps(SCRIPT_FLAGS))
    assert result.returncode == 0, result.stderr
    for script in SCRIPT_FLAGS:
        assert [row["step"] for row in read_log_rows(f"parts-{script}")] == [3, 5]
        assert read_model_bytes(f"parts-{script}") == read_model_bytes(f"whole-{script}")
    run_sampling("--teacher whole-dmd2_lora --num-samples 5 --samples single")
    assert_same_images("samples", "single")
    with pytest.raises(UserError, match="--nproc-per-node 2"):
        run_tiny_script("repa", "--steps 6 --out whole-repa")


SIGNAL_LAUNCHER_CODE = """
import os, signal

def update_with_signal(ema, model, step, update=common.EMA.update):
    if step == 2 and common.get_rank() == 0:
        os.kill(os.getppid(), signal.SIGTERM)  # torchrun, which forwards it to every process
    update(ema, model, step)

common.EMA.update = update_with_signal
dmd2_lora.main()
"""


@pytest.mark.skipif(os.name == "nt", reason="SIGTERM cannot be handled")
def test_sigterm_to_torchrun_saves_a_distillation_that_can_be_sampled(tiny_files):
    Path("script.py").write_text(SKIP_PREVIEWS_CODE + SIGNAL_LAUNCHER_CODE)
    flags = f"{SCRIPT_FLAGS['dmd2_lora']} --steps 1000 --save-every 1000 --out run"
    result = run_torchrun("--nproc-per-node=2", "script.py", *flags.split())
    assert "Stopped. The same command resumes" in result.stderr
    assert 2 <= read_checkpoint("run")["step"] < 1000
    run_sampling("--lora run")
    assert len(read_images("samples")) == 6


# ---- The commands, as users run them ----------------------------------------------------------


def test_user_error_ends_in_one_line():
    result = run_python(ROOT / "fid.py", "nowhere")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "nowhere" in result.stderr


@pytest.mark.parametrize("teacher, data", [("shapes", "shapes"), ("fashion", "fashion-mnist")])
def test_shipped_teacher_distils_with_no_other_input(skip_previews, teacher, data):
    run_script("dmd2_lora", f"--teacher {teacher} --steps 2 --head-start 1 --num-samples 3")
    assert common.read_manifest(Path("samples"))["data"] == data
    assert common.read_adapter(Path(f"runs/dmd2-{teacher}")).metadata["teacher"] == teacher


@pytest.mark.downloads
def test_fid_scores_the_default_teachers_samples_as_one_json_object():
    assert run_python(ROOT / "dmd2_lora.py", "--sample", "--num-samples", "10").returncode == 0
    flags = "samples/ --features inception-tv --num-reference 10 --json"
    scores = json.loads(run_python(ROOT / "fid.py", *flags.split()).stdout)
    assert 0 < scores["fid_tv"] < 400 and scores["is_tv"] > 1 and scores["n_samples"] == 10


# ---- The documentation ------------------------------------------------------------------------

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These are appended to each documented command, except those that the script would reject as
# having no effect in that command.
TINY_TEACHER_FLAGS = "--steps=2 --size=8 --patch=4 --width=32 --heads=2 --depth=1 --batch-size=2"
TINY_FLAGS = {
    "repa.py": TINY_TEACHER_FLAGS,
    "sra.py": TINY_TEACHER_FLAGS,
    "dmd2_lora.py": "--steps=1 --head-start=1 --batch-size=2 --num-samples=5",
    "blockcausal_dmd.py": f"{TINY_TEACHER_FLAGS} --steps=1 --frames=4 --teacher-steps=1 "
    "--forcing-steps=1 --flow-batch-size=2",
    "fid.py": "--num-samples=5",
}
# These replace a value only in commands that have the flag, because it selects a mode.
TINY_VALUES = {"--stream": "3", "--switch": "1:1", "--size": "8", "--device": "cpu"}
# The reader's own files that the documentation mentions.
EXAMPLE_IMAGE_DIRECTORIES = ["photos", "cifar/cat", "cifar10/cat", "clips/a/1", "clips/b/1"]
EXAMPLE_ARRAY_FILES = ["train.npz", "test.npz", "admnet_guided_upsampled_imagenet256.npz"]
SETUP_WORDS = {"venv", "pip", "source", "pytest", "cd", "git", "export", "ruff", "mypy"}


def read_code_blocks(language, pages=PAGES):
    text = "\n".join(page.read_text() for page in pages)
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def list_documented_commands():
    """Each distinct command as a list of words, except those that set up an environment."""
    text = "\n".join(read_code_blocks("sh")).replace("\\\n", " ").replace(".venv/bin/", "")
    commands = []
    for line in text.splitlines():
        groups = itertools.groupby(shlex.split(line, comments=True), lambda word: word == "&&")
        commands += [tuple(words) for is_separator, words in groups if not is_separator]
    return [list(words) for words in dict.fromkeys(commands) if not SETUP_WORDS & set(words)]


@pytest.fixture
def documentation_files(tiny_files, skip_previews, monkeypatch):
    """Tiny replacements for the teachers, the built-in data, the downloads and a reader's files."""

    def load_tiny_extractor(config, load=fid.load_feature_extractor):
        return load(replace(config, features="dinov2", weights=str(dino_path)))

    def open_tiny_data(name):
        data = create_array_dataset(name, make_pixels(20, 8, 8, 3), np.arange(20) % 10)
        return replace(data, class_names=BUILT_IN_CLASS_NAMES[name])

    for name, data in [("shapes", "shapes"), ("fashion", "fashion-mnist"), ("bounce", "bounce")]:
        class_count, frame_count = (4, 4) if name == "bounce" else (10, 1)
        model = create_tiny_model(replace(TINY_ARCH, depth=2, pixel_depth=1, classes=class_count))
        card = ModelMetadata(data, 8, Sampler(steps=2), frame_count)
        common.save_model(Path("shipped", name, "model.safetensors"), model, card)
    monkeypatch.setattr("nanoturbo.model_files.TEACHERS_DIRECTORY", Path("shipped"))
    for function, name in [("open_shapes", "shapes"), ("open_fashion_mnist", "fashion-mnist")]:
        monkeypatch.setattr(f"nanoturbo.datasets.{function}", partial(open_tiny_data, name))
    dino_path = Path("dino.safetensors").resolve()
    monkeypatch.setattr("nanoturbo.dinov2.download_file", lambda *arguments: dino_path)
    monkeypatch.setattr(fid, "load_feature_extractor", load_tiny_extractor)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(
        "nanoturbo.download.download_with_retries",
        lambda url, *_: pytest.fail(f"documentation_files has no replacement for {url}"),
    )
    shutil.copytree("ddpm", "google/ddpm-cifar10-32")  # a directory takes precedence over the Hub
    for directory, index in itertools.product(EXAMPLE_IMAGE_DIRECTORIES, range(8)):
        save_image(f"{directory}/{index}.png", make_pixels(8, 8, 3, seed=index))
    for name in EXAMPLE_ARRAY_FILES:
        shutil.copy("data.npz", name)
    dmd2_lora.save_adapter(Path("gold"), create_lora(common.load_model("shapes")))


def run_documented_command(words):
    """Run a script's command at a tiny size in this process. Return its error message, if any."""
    script = next(word for word in words if word in TINY_FLAGS)
    flags = words[words.index(script) + 1 :]
    flags = [TINY_VALUES.get(previous, word) for previous, word in itertools.pairwise(["", *flags])]
    tiny_flags = {flag.partition("=")[0]: flag for flag in TINY_FLAGS[script].split()}
    while True:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", [script, *flags, *tiny_flags.values()])
            print(shlex.join(sys.argv))  # shown after a failure
            try:
                return importlib.import_module(script.removesuffix(".py")).main()
            except SystemExit as error:
                message = str(error.code)
        if not tiny_flags.pop(message.partition(" has no effect")[0], None):
            return None if message == "0" else message


def test_every_documented_command_runs_at_a_tiny_size(documentation_files):
    """A command may need another page's output, so failed ones run again after the others."""
    from torch.distributed.run import parse_args as parse_torchrun_args

    pending = []
    for words in list_documented_commands():
        if words[0] == "torchrun":  # its script runs in one process here
            assert parse_torchrun_args(words[1:]).training_script in TINY_FLAGS
        if TINY_FLAGS.keys() & words:
            pending.append(words)
        else:  # bench/ and examples/ have tests of their own
            path = f"{words[2].replace('.', '/')}.py" if words[1] == "-m" else words[1]
            assert (ROOT / path).is_file(), words
    assert TINY_FLAGS.keys() <= set(itertools.chain(*pending))
    while pending:
        errors = {shlex.join(words): run_documented_command(words) for words in pending}
        assert not all(errors.values()), errors
        pending = [words for words in pending if errors[shlex.join(words)]]


@pytest.mark.peers
def test_documented_benchmarks_exist_and_accept_their_flags():
    commands = [words[2:] for words in list_documented_commands() if words[1] == "-m"]
    for name, *flags in commands:
        common.parse_args(importlib.import_module(name).Config, flags)
    paths = [path for path in ROOT.glob("bench/*.py") if "__main__" in path.read_text()]
    assert {name for name, *_ in commands} == {f"bench.{path.stem}" for path in paths}


def list_python_pages():
    """The pages with Python blocks, except those that a file in tests/ names and executes."""
    tests = "".join(path.read_text() for path in ROOT.glob("tests/test_*.py"))
    pages = [page for page in PAGES if read_code_blocks("python", [page])]
    return [page for page in pages if f'"{page.relative_to(ROOT).as_posix()}"' not in tests]


@pytest.mark.peers
@pytest.mark.parametrize("page", list_python_pages(), ids=lambda page: page.name)
def test_each_pages_python_blocks_run_in_order(documentation_files, monkeypatch, page):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    code = "\n".join(read_code_blocks("python", [page]))
    for teacher in ("shapes", "fashion", "google/ddpm-cifar10-32"):
        if f"runs/dmd2-{Path(teacher).name}" in code:
            run_dmd2(f"--teacher {teacher} --steps 1")
    namespace = {"steps": 2, "device": "cpu"}  # the names that a page may leave to the reader
    exec(code, namespace)
    assert all(value.isfinite().all() for value in namespace.values() if torch.is_tensor(value))


@pytest.mark.peers
def test_documented_concept_lora_composes_with_the_four_step_one(skip_previews):
    exec(next(block for block in read_code_blocks("python") if "gold" in block), {"steps": 30})
    run_dmd2("--teacher shapes --steps 1 --out turbo")
    blue_means = []
    for scale in (0, 0.5, 1):
        run_sampling(f"--lora turbo gold:{scale}")
        blue_means.append(read_images("samples")[..., 2].mean())
    assert blue_means[0] > blue_means[1] + 5 > blue_means[2] + 10
