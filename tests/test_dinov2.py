import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from conftest import CPU, ROOT, randomize, write_tiny_dinov2
from nanoturbo.dinov2 import compute_attention, load_dinov2, run_dinov2
from nanoturbo.messages import UserError
from nanoturbo.weights import hash_weights, read_weights, write_weights

PATH = Path("dino.safetensors")
TINY_CONFIG = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}


@pytest.fixture
def weights():
    write_tiny_dinov2(PATH)
    return load_dinov2(str(PATH), CPU)


def assert_matches_transformers(model, name, grid, tolerance):
    x = torch.rand(2, 3, 14 * grid, 14 * grid)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    with torch.no_grad():
        expected = model.eval()((x - mean) / std).last_hidden_state
    actual = run_dinov2(load_dinov2(name, CPU), 2 * x - 1, grid)
    assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.peers
@pytest.mark.downloads
@pytest.mark.parametrize("grid", [8, 16])
def test_real_weights_match_transformers(grid):
    from transformers import Dinov2Model

    model = Dinov2Model.from_pretrained("facebook/dinov2-small")
    assert_matches_transformers(model, "small", grid, 2e-3)


@pytest.mark.downloads
def test_real_weights_have_the_released_hash_and_the_keys_of_the_tiny_file(weights):
    real_weights = load_dinov2("small", CPU)
    assert hash_weights(real_weights) == "aa118128b138be6d"
    assert weights.keys() == {k for k in real_weights if "layer." not in k or "layer.0." in k}


@pytest.mark.peers
@pytest.mark.parametrize("options", [{}, {"mlp_ratio": 2, "use_mask_token": False}])
def test_directory_saved_by_transformers_gives_its_result(options):
    from transformers import Dinov2Config, Dinov2Model

    model = randomize(Dinov2Model(Dinov2Config(**TINY_CONFIG, image_size=56, **options)))
    model.save_pretrained("saved")
    for grid in (3, 4):
        assert_matches_transformers(model, "saved", grid, 1e-4)


@pytest.mark.peers
@pytest.mark.parametrize(
    "class_name, options, cause",
    [
        ("Dinov2WithRegistersModel", {}, "registers"),
        ("Dinov2ForImageClassification", {}, "classifier"),
        ("Dinov2Model", {"use_swiglu_ffn": True}, "SwiGLU"),
        ("Dinov2Model", {"patch_size": 16}, "patch size 16"),
        ("Dinov2Model", {"hidden_size": 96}, "width 96"),
        ("Dinov2Model", {"num_attention_heads": 4}, "num_attention_heads=4"),
        ("Dinov2Model", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("Dinov2Model", {"layer_norm_eps": 0.1}, "layer_norm_eps=0.1"),
        ("Dinov2Model", {"qkv_bias": False}, "query.bias is missing"),
        ("ViTModel", {}, "does not hold DINOv2"),
    ],
)
def test_unsupported_variant_is_named(class_name, options, cause):
    import transformers

    model_class = getattr(transformers, class_name)
    model_class(model_class.config_class(**TINY_CONFIG | options)).save_pretrained("saved")
    with pytest.raises(UserError, match=cause):
        load_dinov2("saved/model.safetensors", CPU)


@pytest.mark.peers
def test_original_layout_is_named():
    import timm

    model = timm.create_model("vit_small_patch14_dinov2", depth=1, img_size=28)
    torch.save(model.state_dict(), "dinov2_vits14_pretrain.pth")
    with pytest.raises(UserError, match="Meta's or timm's own layout"):
        load_dinov2("dinov2_vits14_pretrain.pth", CPU)


def test_every_tensor_is_accounted_for(weights):
    for key in weights.keys() - {"embeddings.mask_token"}:
        write_weights(PATH, {k: v for k, v in weights.items() if k != key}, {})
        with pytest.raises(UserError, match="dino.safetensors"):
            load_dinov2(str(PATH), CPU)
    write_weights(PATH, weights | {"pooler.weight": torch.ones(1)}, {})
    with pytest.raises(UserError, match="pooler.weight is unexpected"):
        load_dinov2(str(PATH), CPU)


def test_format1_file_loads_unchanged():
    with tarfile.open(ROOT / "tests/fixtures/format1.tar.xz") as archive:
        archive.extract(PATH.name)
    assert_close(load_dinov2(str(PATH), CPU), read_weights(PATH)[0], atol=0, rtol=0)


def test_gradient_matches_finite_differences(weights):
    weights = {key: value.double() for key, value in weights.items()}
    images = torch.rand(1, 3, 4, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: run_dinov2(weights, x, 2), images, fast_mode=True)


def test_autocast_is_close_to_fp32(weights):
    images = 2 * torch.rand(2, 3, 8, 8) - 1
    with torch.autocast("cpu", torch.bfloat16):
        actual = run_dinov2(weights, images, 3)
    assert actual.shape == (2, 10, 64)
    assert_close(actual.float(), run_dinov2(weights, images, 3), atol=0.1, rtol=0)


def test_forward_uses_no_host_tensor(weights):
    devices = set()

    class DeviceRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            devices.update(value.device.type for value in args if torch.is_tensor(value))
            return function(*args, **(kwargs or {}))

    weights = {key: value.to("meta") for key, value in weights.items()}
    with DeviceRecorder():
        run_dinov2(weights, torch.empty(2, 3, 8, 8, device="meta"), 2)
    assert devices == {"meta"}


@given(st.integers(1, 3), st.integers(1, 5), st.integers(1, 4))
def test_attention_matches_its_definition(heads, token_count, head_width):
    q, k, v = torch.randn(3, 2, token_count, heads * head_width)
    per_head = zip(*(z.chunk(heads, -1) for z in (q, k, v)), strict=True)
    expected = [(q @ k.mT / head_width**0.5).softmax(-1) @ v for q, k, v in per_head]
    assert_close(compute_attention(q, k, v, heads), torch.cat(expected, -1))
