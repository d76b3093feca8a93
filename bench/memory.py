"""Each preset's peak GPU memory under a 16 GB cap, on random weights: python -m bench.memory

Each command trains for a few steps, previews and saves. It then resumes for one more step.
"""

import gc
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import blockcausal_dmd
import common
import dmd2_lora
import repa
import sra
from common import define_flag
from nanoturbo.unet import UNet

IMAGE_FLAGS = "--data images.npz --batch-size 32"
DINO_FLAGS = "--cache-gb 0 --dino {dino}"
DMD_FLAGS = "--head-start 1 --num-samples 8"
JOBS: dict[str, tuple[Any, str]] = {
    "repa-cifar10": (repa, "--preset cifar10 --data images.npz"),
    "repa-s": (repa, "--preset s --data images.npz"),
    "repa-b": (repa, f"--preset b {IMAGE_FLAGS}"),
    "repa-l": (repa, f"--preset l {IMAGE_FLAGS}"),
    "repa-xl": (repa, f"--preset xl {IMAGE_FLAGS} --variant dino {DINO_FLAGS}"),
    "sra-xl-hybrid": (sra, f"--preset xl {IMAGE_FLAGS} --variant hybrid {DINO_FLAGS}"),
    "sra-xl-staged": (sra, f"--preset xl {IMAGE_FLAGS} --variant staged"),
    "dmd2-xl": (dmd2_lora, f"--preset xl --teacher xl.safetensors {DMD_FLAGS}"),
    "dmd2-ddpm-256": (dmd2_lora, f"--teacher unet.safetensors {DMD_FLAGS}"),
    "video": (blockcausal_dmd, "--preset gpu --teacher-steps 2 --forcing-steps 2"),
}
DDPM_256_CONFIG = {  # the shape of google/ddpm-ema-celebahq-256
    "sample_size": 256,
    "block_out_channels": [128, 128, 256, 256, 512, 512],
    "down_block_types": [*["DownBlock2D"] * 4, "AttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "AttnUpBlock2D", *["UpBlock2D"] * 4],
    "attention_head_dim": None,
}


@dataclass
class Config:
    jobs: Sequence[str] = define_flag((), "(default: all)", choices=tuple(JOBS))
    dino: str = define_flag("base", "DINOv2's weights")
    precision: str = define_flag("bf16", "of matrix products", choices=("bf16", "fp16"))

    def __post_init__(self) -> None:
        common.check_flags(self)


def write_inputs(flags: str) -> None:
    """A thousand classes of noise, and any teacher that `flags` names, with random weights."""
    pixels = np.random.default_rng(0).integers(0, 256, (1000, 8, 8, 3), np.uint8)
    np.savez("images.npz", images=pixels, labels=np.arange(1000))
    card = common.ModelMetadata(size=256)
    if "xl.safetensors" in flags:
        words = ["--preset", "xl", "original"]
        config = common.parse_args(common.TeacherConfig, words, common.TEACHER_PRESETS)
        common.save_model(Path("xl.safetensors"), common.create_pixeldit(config, 1000, 256), card)
    if "unet.safetensors" in flags:
        unet = UNet(DDPM_256_CONFIG, common.NoiseSchedule({}))
        common.save_model(Path("unet.safetensors"), unet, card)


def measure_peak_bytes(script: Any, flags: str) -> int:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with mock.patch.object(sys, "argv", [script.__name__, *flags.split()]):
        script.main()
    return torch.cuda.max_memory_reserved()


def main(config: Config) -> None:
    device = common.select_device("cuda")
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, 16e9 / total_bytes))
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for name in config.jobs or JOBS:
            script, flags = JOBS[name]
            write_inputs(flags)
            flags = f"{flags.format(dino=config.dino)} --precision {config.precision} --out run"
            first, resumed = (measure_peak_bytes(script, f"{flags} --steps {n}") for n in (4, 5))
            print(f"{name} | {first / 1e9:.1f} GB | resumed: {resumed / 1e9:.1f} GB", flush=True)
            shutil.rmtree("run")


if __name__ == "__main__":
    common.run_command(Config, main, __doc__)
