"""Frozen DINOv2 (Oquab et al., 2023), as a function of the weights in facebook/dinov2-*."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoturbo.download import download_file, get_hub_url
from nanoturbo.files import read_json
from nanoturbo.messages import check_condition, wrap_read_errors
from nanoturbo.weights import Weights, check_keys, count_blocks, get_layer, read_weights

DINOV2_SHA256 = {
    "small": "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    "base": "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
    "large": "399fba97a95f22c36834418bc69373364a99af3a1153da1c0fb31db567c92e23",
}
PATCH_SIZE = 14
HEAD_WIDTH = 64
NORM_EPSILON = 1e-6
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
PATCH_PROJECTION = "embeddings.patch_embeddings.projection"
UNSUPPORTED_VARIANTS = {  # by a substring of a key that only that variant has
    "patch_embed.proj": "Meta's or timm's own layout",
    "register_tokens": "registers",
    "mlp.weights_in": "a SwiGLU MLP (dinov2-giant)",
    "classifier.": "a classifier head",
}
REMEDY = "use small, base, large, or a file laid out as facebook/dinov2-small."


def load_dinov2(name: str, device: torch.device) -> Weights:
    """fp32 weights. `name` is small, base, large, or a file or directory saved by transformers."""
    path = Path(name)
    if name in DINOV2_SHA256:
        url = get_hub_url(f"facebook/dinov2-{name}", "model.safetensors")
        path = download_file(url, f"dinov2-{name}.safetensors", DINOV2_SHA256[name])
    elif path.is_dir():
        path /= "model.safetensors"
    weights, _ = read_weights(path)
    with wrap_read_errors(path, "DINOv2"):
        check_variant(path, weights)
        check_keys(path, weights, get_expected_shapes(weights))
    return {key: value.to(device, torch.float32) for key, value in weights.items()}


def check_variant(path: Path, weights: Weights) -> None:
    """Raise for any network that `run_dinov2` would compute differently from transformers."""
    for substring, variant in UNSUPPORTED_VARIANTS.items():
        is_variant = any(substring in key for key in weights)
        check_condition(not is_variant, f"{path} has {variant}, which is not supported; {REMEDY}")
    is_dinov2 = "encoder.layer.0.layer_scale1.lambda1" in weights
    check_condition(is_dinov2, f"{path} does not hold DINOv2; {REMEDY}")
    width, _, _, patch_size = weights[f"{PATCH_PROJECTION}.weight"].shape
    message = f"{path} has patch size {patch_size}, not {PATCH_SIZE}; {REMEDY}"
    check_condition(patch_size == PATCH_SIZE, message)
    message = f"{path} has width {width}, not a multiple of {HEAD_WIDTH}; {REMEDY}"
    check_condition(width % HEAD_WIDTH == 0, message)

    # These options change the result but no tensor's shape, so only config.json records them.
    expected_options = {
        "num_attention_heads": width // HEAD_WIDTH,
        "hidden_act": "gelu",
        "layer_norm_eps": NORM_EPSILON,
    }
    config_path = path.with_name("config.json")
    if path.stem in ("model", "pytorch_model") and config_path.exists():
        config = read_json(config_path)
        for option, expected in expected_options.items():
            actual = config.get(option, expected)
            message = f"{config_path} has {option}={actual}, not {expected}; {REMEDY}"
            check_condition(actual == expected, message)


def get_expected_shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    """The shapes of a DINOv2 with the width, depth and position grid of `weights`."""
    _, position_count, width = weights["embeddings.position_embeddings"].shape
    mlp_width = len(weights["encoder.layer.0.mlp.fc1.weight"])
    shapes: dict[str, tuple[int, ...]] = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 1 + math.isqrt(position_count - 1) ** 2, width),
    }
    if "embeddings.mask_token" in weights:  # used only in pretraining
        shapes["embeddings.mask_token"] = (1, width)
    layers = {PATCH_PROJECTION: (width, 3, PATCH_SIZE, PATCH_SIZE), "layernorm": (width,)}
    for block in list_blocks(weights):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{name}"] = (width, width)
        layers[f"{block}.mlp.fc1"] = (mlp_width, width)
        layers[f"{block}.mlp.fc2"] = (width, mlp_width)
        for index in (1, 2):
            layers[f"{block}.norm{index}"] = (width,)
            shapes[f"{block}.layer_scale{index}.lambda1"] = (width,)
    for name, shape in layers.items():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[:1]
    return shapes


def list_blocks(weights: Weights) -> list[str]:
    return [f"encoder.layer.{index}" for index in range(count_blocks(weights, "encoder.layer."))]


def compute_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """Multi-head attention. `q`, `k`, `v` and the result are [B, tokens, width]."""
    q, k, v = (z.unflatten(-1, (heads, -1)).transpose(1, 2) for z in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def embed_images(weights: Weights, images: Tensor, grid: int) -> Tensor:
    # Python scalars need no host-to-device copy, which a CUDA graph cannot capture.
    channels = zip(((images + 1) / 2).unbind(1), IMAGENET_MEAN, IMAGENET_STD, strict=True)
    x = torch.stack([(channel - mean) / std for channel, mean, std in channels], 1)
    x = F.interpolate(x, size=PATCH_SIZE * grid, mode="bicubic")
    x = F.conv2d(x, *get_layer(weights, PATCH_PROJECTION), stride=PATCH_SIZE)

    table = weights["embeddings.position_embeddings"]
    position_embedding = table[:, 1:].mT.unflatten(-1, (math.isqrt(table.shape[1] - 1), -1))
    patch_tokens = (x + F.interpolate(position_embedding, size=grid, mode="bicubic")).flatten(2).mT
    class_token = weights["embeddings.cls_token"] + table[:, :1]
    return torch.cat([class_token.expand(len(x), -1, -1), patch_tokens], 1)


def run_dinov2(weights: Weights, images: Tensor, grid: int) -> Tensor:
    """The class token, then the patch tokens, of `images` in [-1, 1]: [B, 1 + grid², width]."""

    def apply_linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, *get_layer(weights, name))

    def apply_norm(name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *get_layer(weights, name), eps=NORM_EPSILON)

    x = embed_images(weights, images, grid)
    for block in list_blocks(weights):
        hidden = apply_norm(f"{block}.norm1", x)
        q = apply_linear(f"{block}.attention.attention.query", hidden)
        k = apply_linear(f"{block}.attention.attention.key", hidden)
        v = apply_linear(f"{block}.attention.attention.value", hidden)
        hidden = compute_attention(q, k, v, heads=x.shape[-1] // HEAD_WIDTH)
        hidden = apply_linear(f"{block}.attention.output.dense", hidden)
        x = x + hidden * weights[f"{block}.layer_scale1.lambda1"]

        hidden = apply_linear(f"{block}.mlp.fc1", apply_norm(f"{block}.norm2", x))
        hidden = apply_linear(f"{block}.mlp.fc2", F.gelu(hidden))
        x = x + hidden * weights[f"{block}.layer_scale2.lambda1"]
    return apply_norm("layernorm", x)
