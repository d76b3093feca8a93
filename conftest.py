"""Fixtures and helpers that test_all.py and tests/ share."""

import importlib
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from PIL import Image

import common
from nanoturbo.files import write_json
from nanoturbo.noise_schedule import NoiseSchedule
from nanoturbo.pixeldit import PixelDiT, PixelDiTConfig
from nanoturbo.unet import UNet
from nanoturbo.weights import write_weights

ROOT = Path(__file__).parent
CPU = torch.device("cpu")
SEEDS = st.integers(0, 2**31)
settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# The peers' HTTP client raises OverflowError on a timeout above 24 days; one day is long enough.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch, request):
    """Start each test seeded in an empty directory; offline tests get an empty cache too."""
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("downloads"):
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / ".torch"))
    common.select_device.cache_clear()
    torch.manual_seed(0)


def randomize(module, scale=0.1):
    """Perturb every parameter: new models and adapters output 0, which passes any comparison."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += scale * torch.randn_like(parameter)
    return module


def make_pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def save_image(path, array=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_pixels(8, 8, 3) if array is None else array).save(path, **options)


def read_tree(directory):
    """The bytes of every file below `directory`, as nested dictionaries."""
    paths = Path(directory).iterdir()
    return {path.name: read_tree(path) if path.is_dir() else path.read_bytes() for path in paths}


def write_tiny_dinov2(path):
    """Write a one-block, width-64 random DINOv2 with all the keys of facebook/dinov2-small."""
    block = "encoder.layer.0"
    layers = {"embeddings.patch_embeddings.projection": (64, 3, 14, 14), "layernorm": (64,)}
    layers |= {f"{block}.mlp.fc1": (256, 64), f"{block}.mlp.fc2": (64, 256)}
    for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
        layers[f"{block}.attention.{name}"] = (64, 64)
    shapes = {"embeddings.cls_token": (1, 1, 64), "embeddings.mask_token": (1, 64)}
    shapes["embeddings.position_embeddings"] = (1, 5, 64)
    for index in (1, 2):
        layers[f"{block}.norm{index}"] = (64,)
        shapes[f"{block}.layer_scale{index}.lambda1"] = (64,)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    weights = {key: torch.randn(shape, generator=generator) / 4 for key, shape in shapes.items()}
    write_weights(Path(path), weights, {})


# ---- Tiny models and files --------------------------------------------------------------------

TINY_ARCH = PixelDiTConfig(
    width=32, heads=2, depth=2, patch=4, pixel_width=8, pixel_depth=2, classes=3
)
TINY_UNET_CONFIG = {
    "_class_name": "UNet2DModel",
    "sample_size": 8,
    "block_out_channels": [24, 24],
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["UpBlock2D", "UpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 4,
}


def create_tiny_model(arch=TINY_ARCH):
    return randomize(PixelDiT(arch, common.ModelMetadata("data.npz", 8))).requires_grad_(False)


def create_tiny_unet():
    return UNet(TINY_UNET_CONFIG, NoiseSchedule({})).requires_grad_(False)


def write_tiny_ddpm(directory):
    """Write a random UNet in the layout of a saved `DDPMPipeline`."""
    directory = Path(directory)
    index = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDPMScheduler"]}
    write_json(directory / "model_index.json", {"_class_name": "DDPMPipeline", **index})
    write_json(directory / "unet/config.json", TINY_UNET_CONFIG)
    write_json(directory / "scheduler/scheduler_config.json", {"_class_name": "DDPMScheduler"})
    weights = create_tiny_unet().state_dict()
    write_weights(directory / "unet/diffusion_pytorch_model.safetensors", weights, {})


def create_inputs(batch_size=2, shape=(3, 8, 8)):
    """x_t, t and y for a tiny model. The fourth label is the null label."""
    return torch.randn(batch_size, *shape), torch.rand(batch_size), torch.arange(batch_size) % 4


def flatten_gradients(module):
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])


@pytest.fixture
def tiny_files():
    """data.npz, teacher.safetensors, dino.safetensors and ddpm/."""
    np.savez("data.npz", images=make_pixels(12, 8, 8, 3), labels=np.arange(12) % 3)
    model = create_tiny_model()
    common.save_model(Path("teacher.safetensors"), model, model.card)
    write_tiny_dinov2("dino.safetensors")
    write_tiny_ddpm("ddpm")


@pytest.fixture
def skip_previews(monkeypatch):
    """At a tiny size, previews and comparisons take longer than training."""
    monkeypatch.setattr(common.Run, "is_preview_due", lambda run: False)
    for name in ("dmd2_lora", "blockcausal_dmd"):
        monkeypatch.setattr(f"{name}.save_comparison", lambda *arguments: None)


def record_calls(monkeypatch, owner, name):
    """Wrap the function `owner.name`, and return a list of each call's positional arguments."""
    calls = []
    function = getattr(owner, name)

    def record_call(*arguments, **options):
        calls.append(arguments)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, record_call)
    return calls


def read_images(directory):
    paths = sorted(Path(directory).glob("*.png"))
    return np.stack([np.array(Image.open(path)) for path in paths]).astype(int)


def read_log_rows(directory):
    return common.read_log(Path(directory))


# ---- Running the scripts at a tiny size, on `tiny_files`. A repeated flag overrides. -----------

TEACHER_FLAGS = "--data data.npz --batch-size 4 --device cpu"
ARCHITECTURE_FLAGS = "--width 32 --heads 2 --depth 1"
DMD2_FLAGS = "--rank 2 --batch-size 2 --head-start 2 --num-samples 6 --device cpu"
BLOCKCAUSAL_FLAGS = (
    f"{ARCHITECTURE_FLAGS} --size 8 --patch 4 --frames 4 --window 1 --teacher-steps 2 "
    "--forcing-steps 2 --flow-batch-size 2 --batch-size 2 --clips 2 --infer-steps 2 --device cpu"
)
DINO_FLAG = "--dino dino.safetensors"
FRECHET_FLAGS = f"--data data.npz --frechet-weight 1 {DINO_FLAG}"
COMMAND_NAMES = {
    "repa": "train_or_probe",
    "sra": "train",
    "dmd2_lora": "train_or_sample",
    "blockcausal_dmd": "train_or_stream",
}


def run_script(name, flags):
    """Like the script's `main`, but a `UserError` propagates."""
    script = importlib.import_module(name)
    presets = getattr(script, "PRESETS", common.TEACHER_PRESETS)
    config = common.parse_args(script.Config, shlex.split(flags), presets)
    return getattr(script, COMMAND_NAMES[name])(config)


def run_repa(flags=""):
    architecture_flags = "" if "--init" in flags else ARCHITECTURE_FLAGS
    return run_script("repa", f"{TEACHER_FLAGS} {architecture_flags} {flags}")


def run_sra(flags=""):
    architecture_flags = "" if "--init" in flags else f"{ARCHITECTURE_FLAGS} --depth 4"
    return run_script("sra", f"{TEACHER_FLAGS} {architecture_flags} {flags}")


def run_dmd2(flags=""):
    return run_script("dmd2_lora", f"{DMD2_FLAGS} --teacher teacher.safetensors {flags}")


def run_sampling(flags=""):
    return run_script("dmd2_lora", f"--sample --num-samples 6 --device cpu {flags}")


def run_blockcausal(flags=""):
    return run_script("blockcausal_dmd", f"{BLOCKCAUSAL_FLAGS} {flags}")


def run_python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)


def run_torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return run_python("-m", "torch.distributed.run", *address, *arguments)
