"""The model and the batches that repa.py and sra.py train on."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanoturbo.configs import ArchitectureConfig, TeacherConfig
from nanoturbo.datasets import TrainingSet, open_data
from nanoturbo.device import prepare_model, select_device, set_seed
from nanoturbo.distributed import get_rank
from nanoturbo.images import normalize_pixels
from nanoturbo.messages import UserError, check_condition, log_message
from nanoturbo.model_files import read_model
from nanoturbo.optimizer import Optimizer
from nanoturbo.pixeldit import PixelDiT, PixelDiTConfig
from nanoturbo.weights import hash_weights


def create_pixeldit(config: ArchitectureConfig, class_count: int, size: int) -> PixelDiT:
    config.check_architecture(size)
    arch = PixelDiTConfig(
        width=config.width,
        heads=config.heads,
        depth=config.depth,
        patch=config.patch,
        pixel_width=config.pixel_width,
        pixel_depth=config.pixel_depth,
        classes=class_count,
        post_modulation=config.post_modulation,
        positions=(size // config.patch) ** 2 if config.position_table else 0,
        predicts=config.predicts,
    )
    return PixelDiT(arch)


def resize_pixeldit(model: PixelDiT, class_count: int, size: int) -> PixelDiT:
    """A copy of `model` for another number of classes or another image size."""
    arch = model.arch
    weights = model.state_dict()
    message = f"--size ({size}) must be a multiple of the patch size of --init ({arch.patch})."
    check_condition(size % arch.patch == 0, message)
    if class_count != arch.classes:  # each new class starts as the null label
        key = "y_embedder.embedding_table.weight"
        weights[key] = weights[key][-1].repeat(class_count + 1, 1)
    if arch.positions:
        side = size // arch.patch
        grid = weights["positions"].T.unflatten(1, (math.isqrt(arch.positions), -1))
        weights["positions"] = F.interpolate(grid[None], side, mode="bicubic")[0].flatten(1).T
        arch = replace(arch, positions=side**2)
    with torch.device("meta"):
        resized = PixelDiT(replace(arch, classes=class_count))
    resized.load_state_dict({k: v.contiguous() for k, v in weights.items()}, assign=True)
    return resized


def create_teacher(config: TeacherConfig) -> tuple[TrainingSet, PixelDiT, str]:
    """The training images, a model for them on the device, and the hash of its --init weights."""
    select_device(config.device)
    set_seed(config.seed)
    data = open_data(config.data or "shapes")
    class_count = len(data.class_names)
    if config.init:
        initial_model, metadata = read_model(config.init, "--init")
        if not isinstance(initial_model, PixelDiT) or metadata.get("frames", 1) > 1:
            raise UserError(f"--init ({config.init}) must be a PixelDiT for images.")
        size = config.size or metadata["size"]
        initial_hash = hash_weights(initial_model.state_dict())
        model = resize_pixeldit(initial_model, class_count, size)
    else:
        size = config.size or data.size
        initial_hash = "random"
        model = create_pixeldit(config, class_count, size)
    images = TrainingSet(data, size)
    log_message(images.describe())
    return images, prepare_model(model.requires_grad_(), config), initial_hash


def create_teacher_optimizer(
    config: TeacherConfig, module: nn.Module, precision: torch.dtype
) -> Optimizer:
    if config.optimiser == "muon":
        return Optimizer(module, precision, betas=(0.9, 0.99), muon=True)
    return Optimizer(module, precision, betas=(0.9, 0.999))


class Batch(NamedTuple):
    x0: Tensor
    labels: Tensor
    keys: np.ndarray  # identifies each image: twice its index, plus 1 if it is mirrored


def load_batch(config: TeacherConfig, images: TrainingSet, step: int) -> Batch:
    device = select_device(config.device)
    pixels, labels = images.batch(config.batch_size, config.seed, step)
    x0 = normalize_pixels(pixels, device)
    keys = 2 * images.sample_indices(config.batch_size, config.seed, step)
    if config.mirror:
        flips = np.random.default_rng([config.seed, step, get_rank(), 1]).integers(2, size=len(x0))
        is_flipped = torch.from_numpy(flips == 1).to(device, non_blocking=True)
        x0 = torch.where(is_flipped.view(-1, 1, 1, 1), x0.flip(-1), x0)
        keys += flips
    return Batch(x0, labels.to(device, non_blocking=True), keys)
