"""PixelDiT's speed, as a fraction of this device's matrix peak: python -m bench.backbone"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import common
from bench.timing import measure_seconds
from common import define_flag


@dataclass
class Config:
    device: str = define_flag("auto", "auto, cpu, mps, cuda or cuda:N")
    shape: str = define_flag("", "flags of repa.py that size the model, such as '--preset b'")
    batch_size: int = define_flag(16, "images per call", minimum=1)
    rounds: int = define_flag(30, "turns for each job", minimum=1)
    compile: bool = define_flag(False, "compile the blocks")


@torch.no_grad()
def run_forward(model: nn.Module, *batch: Tensor) -> None:
    model(*batch)


def run_backward(model: nn.Module, *batch: Tensor) -> None:
    model.zero_grad()
    model(*batch).square().mean().backward()


def main(config: Config) -> None:
    flags = common.parse_args(common.TeacherConfig, config.shape.split(), common.TEACHER_PRESETS)
    flags = replace(flags, device=config.device, recompute=False)
    size = flags.size or 32
    n = config.batch_size
    model = common.prepare_model(common.create_pixeldit(flags, 10, size), flags)
    side = 1024 if model.device.type == "cpu" else 8192
    with model.device:
        matrix = torch.randn(side, side, dtype=model.precision)
        batch = torch.randn(n, 3, size, size), torch.rand(n), torch.arange(n) % 10
    with FlopCounterMode(display=False) as counter:
        model(*batch)
    if config.compile:
        model.compile_blocks()

    jobs = [partial(run_forward, model, *batch), partial(run_backward, model, *batch)]
    measure_seconds(*jobs, rounds=2)
    *times, product_seconds = measure_seconds(*jobs, lambda: matrix @ matrix, rounds=config.rounds)
    peak = 2 * side**3 / product_seconds
    for name, pass_count, seconds in zip(["Forward", "With backward"], [1, 3], times, strict=True):
        fraction = pass_count * counter.get_total_flops() / seconds / peak
        print(f"{name} | {n / seconds:.1f} images/s | {fraction:.0%} of {peak / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    common.run_command(Config, main, __doc__)
