"""Finding, reading and writing a model's weights together with its metadata."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanoturbo.datasets import BUILT_IN_CLASS_NAMES
from nanoturbo.download import download_file, get_hub_url
from nanoturbo.files import decode_stored_path, encode_stored_path
from nanoturbo.messages import UserError, check_condition, log_message, wrap_read_errors
from nanoturbo.model import DiffusionModel
from nanoturbo.noise_schedule import NoiseSchedule
from nanoturbo.pixeldit import PixelDiT, PixelDiTConfig
from nanoturbo.run_directory import list_saved_weights
from nanoturbo.unet import UNet, is_diffusers_directory, load_unet
from nanoturbo.weights import (
    Weights,
    check_keys,
    count_blocks,
    hash_weights,
    read_weights,
    write_weights,
)

TEACHERS_DIRECTORY = Path(__file__).parent.parent / "teachers"
SHIPPED_MODELS = ("shapes", "fashion", "bounce")
NAMED_MODELS = (*SHIPPED_MODELS, "pixeldit-xl")
PIXELDIT_XL_FILE = "imagenet256_pixeldit_xl_epoch320.ckpt"


def is_hub_id(source: str | Path) -> bool:
    """Whether `source` is OWNER/NAME, and OWNER is not a local directory."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        return False
    is_file_name = source.endswith((".safetensors", ".ckpt", ".pt", ".pth", ".bin"))
    return not (is_file_name or source.startswith("runs/") or Path(source).parent.exists())


def resolve_model_source(source: str) -> str:
    """A form of `source` that is valid in any working directory."""
    is_name = source in NAMED_MODELS or is_hub_id(source)
    return source if is_name else str(Path(source).resolve())


def read_model(source: str | Path, flag: str) -> tuple[DiffusionModel, dict[str, Any]]:
    """A frozen fp32 model on the CPU, and its metadata. Errors name `flag`."""
    if is_hub_id(source) or (source not in NAMED_MODELS and is_diffusers_directory(Path(source))):
        unet = load_unet(source)
        return unet, {"size": unet.arch.size, "class_names": ["0"]}
    path = find_weights_file(source, flag)
    weights, metadata = read_weights(path)
    for prefix in ("ema_denoiser.", "denoiser."):  # NVIDIA's files hold several networks
        selected = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        weights = selected or weights
    with wrap_read_errors(path, "a diffusion model"):
        model = create_empty_model(path, weights, metadata)
        check_keys(path, weights, {key: value.shape for key, value in model.state_dict().items()})
        model.load_state_dict(weights, assign=True)
    if "size" not in metadata:
        metadata = get_nvidia_metadata(path.name)
    metadata["data"] = decode_stored_path(metadata.get("data"), path)
    if not metadata.get("class_names"):
        indices = [str(index) for index in range(model.arch.classes)]
        names = BUILT_IN_CLASS_NAMES.get(metadata["data"], indices)
        metadata["class_names"] = names if len(names) == len(indices) else indices
    return model.float().requires_grad_(False), metadata


def find_weights_file(source: str | Path, flag: str) -> Path:
    if source == "pixeldit-xl":
        url = get_hub_url("nvidia/PixelDiT-ImageNet", PIXELDIT_XL_FILE)
        return download_file(url, PIXELDIT_XL_FILE)
    path = TEACHERS_DIRECTORY / source if source in SHIPPED_MODELS else Path(source)
    check_condition(path.exists(), f"There is no model at {source}; give its location with {flag}.")
    if not path.is_dir():
        return path
    if not (path / "model.safetensors").exists() and (saved := list_saved_weights(path)):
        raise UserError(
            f"{path} is an unfinished run; resume it, or use {flag} {saved[max(saved)]}"
        )
    return path / "model.safetensors"


def create_empty_model(path: Path, weights: Weights, metadata: dict[str, Any]) -> DiffusionModel:
    """A model on the meta device, which allocates no memory for weights that will be replaced."""
    if "unet" in metadata:
        schedule = NoiseSchedule(metadata["scheduler"])
        with torch.device("meta"):
            return UNet(metadata["unet"], schedule)
    message = (
        f"{path} does not hold a PixelDiT. For a diffusers UNet, give its pipeline's directory."
    )
    check_condition("s_embedder.proj.weight" in weights, message)
    predicts = metadata.get("architecture", {}).get("predicts", "velocity")
    with torch.device("meta"):
        return PixelDiT(infer_pixeldit_config(weights, predicts))


def infer_pixeldit_config(weights: Weights, predicts: str = "velocity") -> PixelDiTConfig:
    width, patch_values = weights["s_embedder.proj.weight"].shape
    pixel_count = patch_values // 3
    pixel_width = len(weights["pixel_embedder.proj.weight"])
    modulation_width = len(weights["pixel_blocks.0.adaLN_modulation.0.weight"])
    return PixelDiTConfig(
        width=width,
        heads=width // len(weights["patch_blocks.0.attn.q_norm.weight"]),
        depth=count_blocks(weights, "patch_blocks."),
        patch=math.isqrt(pixel_count),
        pixel_width=pixel_width,
        pixel_depth=count_blocks(weights, "pixel_blocks."),
        classes=len(weights["y_embedder.embedding_table.weight"]) - 1,
        post_modulation=modulation_width == 4 * pixel_width * pixel_count,
        positions=len(weights.get("positions", ())),
        predicts=predicts,
    )


def get_nvidia_metadata(file_name: str) -> dict[str, Any]:
    """NVIDIA's files hold no metadata. These are the settings that it publishes for each."""
    sampler = {"method": "ab2", "steps": 100, "cfg": 2.75, "interval": (0.1, 0.9)}
    if file_name.startswith("imagenet512"):
        return {"size": 512, "sampler": sampler | {"cfg": 3.5, "interval": (0, 0.9), "shift": 2}}
    if re.search(r"epoch(80|160)\b", file_name):
        return {"size": 256, "sampler": sampler | {"cfg": 3.25, "interval": (0, 0.9)}}
    return {"size": 256, "sampler": sampler}


def write_model(
    path: Path,
    model: DiffusionModel,
    metadata: dict[str, Any],
    transform: Callable[[str, Tensor], Tensor] | None = None,
) -> None:
    """`transform` changes each tensor as it is written, so no second model is held in memory."""
    if isinstance(model, UNet) and model.schedule:
        architecture = {"unet": model.diffusers_config, "scheduler": model.schedule.config}
    else:
        architecture = {"architecture": asdict(model.arch)}
    metadata = architecture | metadata | {"data": encode_stored_path(metadata["data"], path)}
    # While LoRA layers are attached, the model's own weights are those of their base layers.
    weights = {
        key.replace(".base_layer.", "."): value
        for key, value in model.state_dict().items()
        if ".adapters." not in key
    }
    write_weights(path, weights, metadata, transform)


def find_model_version(source: str, weights_hash: str | None) -> str:
    """`source`, or if it is a run that was trained further, its earlier weights with that hash."""
    directory = Path(source).parent if Path(source).name == "model.safetensors" else Path(source)
    if weights_hash is None or source in NAMED_MODELS:
        return source
    for age, path in enumerate(reversed(list_saved_weights(directory).values())):
        if hash_weights(read_weights(path)[0]) == weights_hash:
            if age > 0:
                log_message(f"{source} has been trained further; using its earlier {path.name}.")
            return str(path)
    return source


def parse_label(text: str, class_names: Sequence[str], flag: str = "--label") -> int:
    """The index of a class that is given by its name or, failing that, by its index."""
    if text in class_names:
        return class_names.index(text)
    if text.isdecimal() and int(text) < len(class_names):
        return int(text)
    examples = ", ".join(class_names[:20])
    limit = len(class_names) - 1
    raise UserError(f"{flag} ({text}) must be an index from 0 to {limit} or a name: {examples}.")
