"""The flags that several scripts share."""

from dataclasses import dataclass, field
from typing import Any

from nanoturbo.cli import Presets, check_flags, define_flag
from nanoturbo.images import MAX_IMAGE_SIZE
from nanoturbo.messages import check_condition

MAX_BATCH_SIZE = 65_536


def define_mutable_flag(default: Any, help: str, **rules: Any) -> Any:
    """A flag that may change when a run resumes."""
    return define_flag(default, help, mutable_on_resume=True, **rules)


@dataclass
class TrainingConfig:
    """The flags of every trainer."""

    device: str = define_mutable_flag("auto", "auto, cpu, mps, cuda or cuda:N")
    steps: int = define_mutable_flag(
        5000, "train until this step; raise it to continue a run", minimum=1, group="training"
    )
    out: str | None = define_mutable_flag(
        None, "the run's directory (default: one under runs/)", group="training"
    )
    seed: int = define_flag(0, "seeds the weights, the batches and the noise")
    save_every: int = define_mutable_flag(
        250, "steps between checkpoints and previews", minimum=1, group="training"
    )
    precision: str = define_mutable_flag(
        "auto", "the dtype of matrix products", choices=("auto", "fp32", "bf16", "fp16")
    )
    recompute: bool | None = define_mutable_flag(
        None, "activation checkpointing (default: from 100M parameters)", group="training"
    )
    compile: bool = define_mutable_flag(False, "compile each block with torch.compile")
    given_flags: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        check_flags(self)


def define_size_flag(default: int, help: str, minimum: int, maximum: int) -> Any:
    return define_flag(default, help, minimum=minimum, maximum=maximum, group="architecture")


@dataclass
class ArchitectureConfig:
    """The shape of a new PixelDiT."""

    width: int = define_size_flag(96, "channels of a patch token", 4, 8192)
    heads: int = define_size_flag(3, "attention heads", 1, 256)
    depth: int = define_size_flag(4, "patch blocks", 1, 256)
    patch: int = define_size_flag(4, "a patch's side, in pixels", 1, 64)
    pixel_width: int = define_size_flag(8, "channels of a pixel token", 4, 256)
    pixel_depth: int = define_size_flag(1, "pixel blocks", 1, 64)
    position_table: bool = define_flag(
        True, "learn an absolute position embedding, in addition to RoPE", group="architecture"
    )
    post_modulation: bool = define_flag(
        True, "modulate the pixel blocks' outputs, not their inputs", group="architecture"
    )
    predicts: str = define_flag(
        "image", "the last layer's output", choices=("image", "velocity"), group="architecture"
    )

    def check_architecture(self, size: int) -> None:
        for name, value, divisor, divisor_name in [
            ("--width", self.width, 4 * self.heads, f"4 x --heads ({self.heads})"),
            ("--pixel-width", self.pixel_width, 4, "4"),
            ("--size", size, self.patch, f"--patch ({self.patch})"),
        ]:
            message = f"{name} ({value}) must be a multiple of {divisor_name}."
            check_condition(value % divisor == 0, message)


def define_training_flag(default: Any, help: str, **rules: Any) -> Any:
    return define_flag(default, help, group="training", **rules)


@dataclass
class TeacherConfig(ArchitectureConfig, TrainingConfig):
    """The flags of repa.py and sra.py."""

    data: str | None = define_mutable_flag(
        None, "shapes (the default), fashion-mnist, or a directory, .zip, .npz or .npy of images"
    )
    size: int | None = define_training_flag(
        None, "image side (default: an array's own, or 32)", minimum=1, maximum=MAX_IMAGE_SIZE
    )
    mirror: bool = define_training_flag(False, "flip half of the images from left to right")
    init: str | None = define_training_flag(
        None, "fine-tune this model, with its architecture", mutable_on_resume=True
    )
    batch_size: int = define_training_flag(
        32, "images per step, in each process", minimum=1, maximum=MAX_BATCH_SIZE
    )
    micro_batch: int = define_training_flag(
        256, "images per forward pass; the gradient is the same", minimum=1, mutable_on_resume=True
    )
    optimiser: str = define_training_flag("muon", "for the wide matrices", choices=("muon", "adam"))
    lr: float = define_training_flag(6e-3, "peak learning rate")
    warmup: int = define_training_flag(100, "steps of linear warm-up")
    decay_from: int = define_training_flag(1000, "step from which lr decays as 1/sqrt; 0 is never")
    ema: float = define_training_flag(0.999, "the EMA's decay", maximum=1)
    ema_warmup: bool = define_training_flag(True, "start with a lower decay")
    t_mean: float = define_training_flag(0.6, "mean of logit(t)", minimum=-5, maximum=5)
    t_std: float = define_training_flag(1.3, "standard deviation of logit(t)", maximum=5)
    knee: float = define_training_flag(0.4, "below this t, the loss is on x0, not v", maximum=1)
    cfg: float = define_training_flag(
        1.5, "CFG scale of the previews and of the saved sampler", mutable_on_resume=True
    )

    dino: str = define_mutable_flag("small", "DINOv2's weights: small, base, large or a file")
    dino_weight: float = define_flag(
        0.25, "weight of the alignment loss for DINOv2 or a DiT", group="alignment"
    )
    projector: str = define_flag(
        "linear",
        "maps a block's tokens to the target",
        choices=("linear", "mlp"),
        group="alignment",
    )
    centre: float = define_flag(
        0.8, "fraction of an image's mean DINOv2 token to subtract", maximum=1, group="alignment"
    )
    cache_gb: float = define_mutable_flag(4.0, "GPU memory or disk for targets", group="alignment")


IMAGENET_FLAGS = {
    "size": 256,
    "patch": 16,
    "pixel_width": 16,
    "batch_size": 256,
    "micro_batch": 16,
    "dino": "base",
    "lr": 1e-3,
    "warmup": 1000,
    "decay_from": 20_000,
    "steps": 70_000,
    "save_every": 2000,
}
TEACHER_PRESETS: Presets = {
    "cifar10": {
        "size": 32,
        "mirror": True,
        "width": 256,
        "heads": 4,
        "depth": 8,
        "batch_size": 512,
        "micro_batch": 512,
        "lr": 3e-3,
        "warmup": 200,
        "ema": 0.9995,
        "cache_gb": 8.0,
        "steps": 20_000,
        "save_every": 2000,
    },
    "s": {
        "size": 64,
        "width": 384,
        "heads": 6,
        "depth": 12,
        "pixel_depth": 2,
        "batch_size": 64,
        "lr": 2e-3,
    },
    "b": IMAGENET_FLAGS | {"width": 768, "heads": 12, "depth": 12, "pixel_depth": 2},
    "l": IMAGENET_FLAGS | {"width": 1024, "heads": 16, "depth": 22, "pixel_depth": 4},
    "xl": IMAGENET_FLAGS | {"width": 1152, "heads": 16, "depth": 26, "pixel_depth": 4},
    "original": {  # PixelDiT's published recipe
        "optimiser": "adam",
        "lr": 1e-4,
        "warmup": 0,
        "decay_from": 0,
        "ema": 0.9999,
        "ema_warmup": False,
        "t_mean": 0.0,
        "t_std": 1.0,
        "knee": 0.0,
        "dino_weight": 0.5,
        "projector": "mlp",
        "centre": 0.0,
        "position_table": False,
        "post_modulation": False,
        "predicts": "velocity",
    },
}
