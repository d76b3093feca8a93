"""PixelDiT, against its formulas and outputs recorded from NVIDIA's code."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import common
from conftest import ROOT, SEEDS, TINY_ARCH, create_inputs, create_tiny_model
from nanoturbo.pixeldit import Frames, apply_rope, compute_rope


def compute_reference_velocity(model, image, t, label):
    """PixelDiT for one image, in NumPy, with its authors' direction of time."""
    weights = {key: value.double().numpy() for key, value in model.state_dict().items()}
    p = model.arch.patch
    d = model.arch.pixel_width
    rows, columns = (side // p for side in image.shape[1:])
    cells = [(row, column) for row in range(rows) for column in range(columns)]

    def apply_linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def apply_norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

    def apply_silu(x):
        return x * scipy.special.expit(x)

    def apply_attention(name, x):
        qkv = apply_linear(f"{name}.qkv", x).reshape(len(x), 3, model.arch.heads, -1)
        q, k, v = qkv.transpose(1, 2, 0, 3)
        q = apply_norm(f"{name}.q_norm", q)
        k = apply_norm(f"{name}.k_norm", k)
        head_width = q.shape[-1]
        for token, (row, column) in enumerate(cells):
            for i in range(0, head_width, 2):
                position = 16 * row / (rows - 1) if i % 4 else 16 * column / (columns - 1)
                a = position * 10000 ** (-4 * (i // 4) / head_width)
                for z in (q, k):
                    z[:, token, i : i + 2] @= [[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]]
        output = scipy.special.softmax(q @ k.transpose(0, 2, 1) / head_width**0.5, -1) @ v
        return apply_linear(f"{name}.proj", np.concatenate(list(output), -1))

    angle = t * 10 ** (-np.arange(128) / 128)
    time = apply_linear("t_embedder.mlp.0", np.r_[np.cos(angle), np.sin(angle)])
    time = apply_linear("t_embedder.mlp.2", apply_silu(time))
    c = apply_silu(time + weights["y_embedder.embedding_table.weight"][label])
    s = np.stack([image[:, r * p : r * p + p, k * p : k * p + p].ravel() for r, k in cells])
    s = apply_linear("s_embedder.proj", s)
    for block in (f"patch_blocks.{i}" for i in range(model.arch.depth)):
        m = apply_linear(f"{block}.adaLN_modulation.0", c).reshape(6, -1)
        u = apply_norm(f"{block}.norm1", s) * (1 + m[1]) + m[0]
        s = s + m[2] * apply_attention(f"{block}.attn", u)
        u = apply_norm(f"{block}.norm2", s) * (1 + m[4]) + m[3]
        u = apply_silu(apply_linear(f"{block}.mlp.w1", u)) * apply_linear(f"{block}.mlp.w3", u)
        s = s + m[5] * apply_linear(f"{block}.mlp.w2", u)
    s = apply_silu(s + time)

    positions = [[(r * p + i, k * p + j) for i in range(p) for j in range(p)] for r, k in cells]
    ys, xs = np.moveaxis(positions, -1, 0)
    ax, ay = (index[..., None] * 10000 ** (-np.arange(d // 4) / (d // 4)) for index in (xs, ys))
    z = apply_linear("pixel_embedder.proj", image.transpose(1, 2, 0)[ys, xs])
    z = z + np.concatenate([np.sin(ax), np.cos(ax), np.sin(ay), np.cos(ay)], -1)
    for block in (f"pixel_blocks.{i}" for i in range(model.arch.pixel_depth)):
        m = apply_linear(f"{block}.adaLN_modulation.0", s).reshape(len(s), p * p, 6, d)
        m = np.moveaxis(m, 2, 0)
        u = (apply_norm(f"{block}.norm1", z) * (1 + m[1]) + m[0]).reshape(len(s), -1)
        u = apply_attention(f"{block}.attn", apply_linear(f"{block}.compress_to_attn", u))
        z = z + m[2] * apply_linear(f"{block}.expand_from_attn", u).reshape(z.shape)
        u = apply_linear(f"{block}.mlp.fc1", apply_norm(f"{block}.norm2", z) * (1 + m[4]) + m[3])
        z = z + m[5] * apply_linear(f"{block}.mlp.fc2", u * scipy.stats.norm.cdf(u))
    v = np.zeros_like(image)
    z = apply_norm("final_layer.norm", z)
    v.transpose(1, 2, 0)[ys, xs] = apply_linear("final_layer.linear", z)
    return v


def test_pixeldit_follows_its_formulas_with_time_reversed():
    model = create_tiny_model()
    x, t, y = create_inputs(2, (3, 8, 12))
    expected = compute_reference_velocity(model, x[1].numpy(), 1 - t[1].item(), y[1].item())
    assert_close(model(x, t, y)[1], -torch.from_numpy(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["pixeldit_vectors.npz", "pixeldit_vectors_postmod.npz"])
def test_pixeldit_matches_outputs_recorded_from_nvidias_code(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip("the recorded outputs are not distributed")
    recorded = {key: torch.from_numpy(value) for key, value in np.load(path).items()}
    weights = {f"ema_denoiser.{k[2:]}": v for k, v in recorded.items() if k.startswith("w.")}
    torch.save({"state_dict": weights}, "released.ckpt")
    model = common.load_model("released.ckpt")
    output = model.run(recorded["x"], 1 - recorded["t"], recorded["y"], taps=[1])
    assert_close(output.v, -recorded["v"], atol=1e-4, rtol=0)
    assert_close(output.features[0], recorded["block1"], atol=1e-4, rtol=0)


def test_model_that_predicts_the_image_has_its_last_layers_output_as_x0():
    model = create_tiny_model()
    x, t, y = create_inputs()
    output = -model(x, t, y)  # as a velocity it is negated, since PixelDiT's time is reversed
    model.arch = replace(TINY_ARCH, predicts="image")
    assert_close(common.predict_x0(x, t, model(x, t, y)), output)
    assert model(x, 0 * t, y).isfinite().all()


def test_stopping_early_gives_the_same_features_and_runs_no_later_block():
    model = create_tiny_model()
    inputs = create_inputs()
    second, first = model.run(*inputs, taps=[2, 1]).features
    model.patch_blocks[1].register_forward_hook(lambda *_: pytest.fail("block 2 ran"))
    output = model.run(*inputs, taps=[1], stop=True)
    assert len(output.v) == 0
    assert torch.equal(output.features[0], first) and not torch.equal(first, second)


def test_image_equals_a_one_frame_clip():
    model = create_tiny_model()
    x, t, y = create_inputs()
    assert torch.equal(model(x[:, None], t[:, None], y)[:, 0], model(x, t, y))


@given(SEEDS, st.integers(1, 2), st.integers(1, 2))
def test_kv_prefix_equals_a_block_causal_mask(seed, prefix_length, block_length):
    torch.manual_seed(seed)
    model = create_tiny_model()
    frame_count = prefix_length + block_length
    x, _, y = create_inputs(2, (frame_count, 3, 8, 8))
    t = torch.rand(2, frame_count)
    is_late = torch.arange(frame_count) >= prefix_length
    expected = model(x, t, y, Frames(visible=is_late[:, None] >= is_late))
    early = model.run(x[:, ~is_late], t[:, ~is_late], y, Frames(keep_kv=True))
    rope = compute_rope(range(prefix_length), 2, 2, 16, x.device)
    prefix = [(apply_rope(keys, rope), values) for keys, values in early.kv]
    initial_prefix = copy.deepcopy(prefix)
    late_v = model(x[:, is_late], t[:, is_late], y, Frames(prefix))
    assert_close(torch.cat([early.v, late_v], 1), expected, atol=1e-5, rtol=0)
    assert_close(prefix, initial_prefix, atol=0, rtol=0)


def test_output_depends_on_frame_order_but_not_on_absolute_position():
    model = create_tiny_model()
    x, t, y = create_inputs(2, (5, 3, 8, 8))
    is_late = torch.arange(5) >= 2  # these attend only to each other, at positions 2, 3 and 4
    shifted = model(x, t, y, Frames(visible=is_late[:, None] == is_late))[:, 2:]
    assert_close(shifted, model(x[:, 2:], t, y), atol=1e-5, rtol=0)
    assert (model(x.flip(1), t, y).flip(1) - model(x, t, y)).abs().max() > 1e-3


def test_rope_is_the_same_under_torch_compile(monkeypatch):
    x = torch.randn(2, 12, 2, 16)
    rope = compute_rope(range(1, 3), 2, 3, 16, x.device)
    expected = apply_rope(x, rope)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert_close(apply_rope(x, rope), expected)


def test_tables_cached_in_inference_mode_can_be_used_in_training():
    model = create_tiny_model().requires_grad_()
    inputs = create_inputs(1, (3, 20, 4))  # no other test caches tables of this size
    with torch.inference_mode():
        model(*inputs)
    model(*inputs).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
