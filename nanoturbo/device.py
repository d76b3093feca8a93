"""Selecting the device and the precision, seeding, and preparing a model to run there."""

import ctypes
import functools
import os
import platform
import warnings

import numpy as np
import torch
import torch.distributed as dist

from nanoturbo.configs import TrainingConfig
from nanoturbo.messages import UserError, check_condition, log_message
from nanoturbo.model import DiffusionModel, count_parameters

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@functools.cache
def select_device(name: str) -> torch.device:
    """The device for --device `name`. Under torchrun, this also joins the process group."""
    gpu_count = torch.cuda.device_count()
    names = [f"cuda:{index}" for index in range(gpu_count)]
    if gpu_count:
        names.append("cuda")
    if torch.backends.mps.is_available():
        names.append("mps")
    names.append("cpu")
    message = f"--device {name} is not available; choose from {', '.join(names)}."
    check_condition(name in ("auto", *names), message)
    device = torch.device(names[0] if name == "auto" else name)

    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if device.type == "cuda" and is_distributed:
        process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        message = f"--nproc-per-node ({process_count}) must be <= the GPU count ({gpu_count})."
        check_condition(process_count <= gpu_count, message)
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if device.type == "cuda" and (reason := find_cuda_error(device)):
        if name != "auto":
            raise UserError(f"--device {name}: torch cannot use this GPU ({reason}).")
        log_message(f"Using the CPU, because torch cannot use this GPU ({reason}).")
        device = torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    if is_distributed and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    retain_freed_memory()
    return device


def find_cuda_error(device: torch.device) -> str | None:
    """Run one kernel. That fails with an old driver, or on a GPU that torch was not built for."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0].partition(". ")[0]
    return None


def retain_freed_memory() -> None:
    """Stop glibc returning freed tensors to the kernel, which then page-faults them in again.
    It saves 18% of the time of `dmd2_lora.py --steps 40` on two AVX2 cores."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(m_trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 32 << 20)


def select_precision(name: str, device: torch.device, parameter_count: int) -> torch.dtype:
    if name != "auto":
        return PRECISIONS[name]
    if device.type == "cuda":  # cards before Ampere, such as the T4, only emulate bf16
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    # On a CPU, bf16 is faster only with native instructions and with wide matrices.
    if device.type == "cpu" and parameter_count > 5e6 and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32


def prepare_model[M: DiffusionModel](model: M, config: TrainingConfig) -> M:
    """Move `model` to the device, and apply --precision, --recompute and --compile to it."""
    device = select_device(config.device)
    parameter_count = count_parameters(model)
    model.precision = select_precision(config.precision, device, parameter_count)
    model.recompute = parameter_count > 1e8 if config.recompute is None else config.recompute
    if config.compile:
        model.compile_blocks()
    return model.to(device)


def select_batch_size(device: torch.device, pixel_count: int) -> int:
    """How many images of `pixel_count` pixels to sample at a time."""
    if device.type == "cuda":
        return max(8, min(1024, 2**19 // pixel_count))
    return max(2, min(64, 2**16 // pixel_count))


def set_seed(*numbers: int) -> None:
    """Seed torch from several integers, such as (seed, step, rank)."""
    torch.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))
