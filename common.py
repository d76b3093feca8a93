"""The mathematics that the scripts share: flow matching, guidance, samplers and the EMA.

One notation everywhere. t=0 is data and t=1 is noise:

    x_t = (1 - t)·x0 + t·ε        the straight path from an image to noise
    v   = ε - x0                  its velocity, which `model(x_t, t, y)` predicts
    x0  = x_t - t·v               so a velocity is also a prediction of the clean image

Images are floats in [-1, 1], shaped [B, 3, H, W]; clips are [B, F, 3, H, W].
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

# The rest of what the scripts use: networks, files, data and devices. No method lives there.
# fmt: off
from nanoturbo.adapter_files import AdapterFile, read_adapter, write_adapter
from nanoturbo.arrays import StoredArray, open_arrays
from nanoturbo.charts import render_chart, render_csv
from nanoturbo.cli import (apply_defaults, check_flags, define_flag, get_flag_names, is_flag_set,
                           parse_args, reject_flags, run_command)
from nanoturbo.configs import (MAX_BATCH_SIZE, MAX_IMAGE_SIZE, TEACHER_PRESETS, ArchitectureConfig,
                               TeacherConfig, TrainingConfig, define_mutable_flag,
                               define_training_flag)
from nanoturbo.cuda_graph import Metrics, Scalar, capture_cuda_graph
from nanoturbo.datasets import BUILT_IN_DATA, Dataset, TrainingSet, open_data
from nanoturbo.device import (prepare_model, select_batch_size, select_device, select_precision,
                              set_seed)
from nanoturbo.dinov2 import DINOV2_SHA256, compute_attention, load_dinov2, run_dinov2
from nanoturbo.distributed import get_rank, get_world_size, is_main_process
from nanoturbo.download import download_file, get_cache_directory, get_hub_url
from nanoturbo.feature_cache import Encoder, FeatureCache
from nanoturbo.files import (FORMAT, check_writable, decode_stored_path, encode_stored_path,
                             read_json, write_atomically, write_json)
from nanoturbo.images import (convert_to_pil, convert_to_tensor, is_own_image, make_image_grid,
                              normalize_pixels, quantize_pixels, read_image, save_image_grid)
from nanoturbo.messages import (UserError, check_condition, log_message, show_progress,
                                wrap_read_errors)
from nanoturbo.model import DiffusionModel, autocast, count_parameters, find_wide_layers
from nanoturbo.model_files import (find_model_version, parse_label, read_model,
                                   resolve_model_source, write_model)
from nanoturbo.noise_schedule import NoiseSchedule
from nanoturbo.optimizer import Optimizer, get_learning_rate
from nanoturbo.pixeldit import KV, Frames, PixelDiT, apply_rope, compute_rope
from nanoturbo.run import Run, read_log
from nanoturbo.run_directory import list_saved_weights
from nanoturbo.samples import MAX_SAMPLES, check_samples_directory, read_manifest, write_samples
from nanoturbo.scheduler_files import format_diffusers_usage, write_scheduler
from nanoturbo.teacher import create_pixeldit, create_teacher, create_teacher_optimizer, load_batch
from nanoturbo.threads import map_in_threads
from nanoturbo.videos import check_video_output, load_clips, write_video
from nanoturbo.weights import (Weights, check_keys, count_blocks, get_layer, hash_tensors,
                               hash_weights, read_weights, strip_wrapper_prefixes, write_weights)
# fmt: on

type Velocity = Callable[[Tensor, Tensor, Any], Tensor]  # (x_t, t, condition) -> v
KNEE = 0.4  # for `flow_loss`, when the model outputs the image
MAX_SAMPLER_STEPS = 1000


# ---- Flow matching ----------------------------------------------------------------------------


def broadcast_timestep(t: Tensor, x: Tensor) -> Tensor:
    """Align `t` with the leading dimensions of `x`: [B] -> [B, 1, 1, 1]."""
    return t.reshape(t.shape + (1,) * (x.ndim - t.ndim))


def add_noise(x0: Tensor, t: Tensor, noise: Tensor) -> Tensor:
    return torch.lerp(x0, noise, broadcast_timestep(t, x0))


def predict_x0(x_t: Tensor, t: Tensor, v: Tensor) -> Tensor:
    return x_t - broadcast_timestep(t, x_t) * v


def flow_loss(v: Tensor, x0: Tensor, noise: Tensor, t: Tensor, knee: float = 0) -> Tensor:
    """The mean squared error in v. Below t = `knee` it becomes that of x0 / `knee`, whose error
    is t / `knee` times v's: at low t, v is mostly noise to be copied, and would dominate."""
    weight = broadcast_timestep(t / knee, v).clamp(max=1) if knee else 1
    return (weight * (v - (noise - x0))).square().mean()


def sample_logit_normal(n: int, mean: float, std: float, device: torch.device) -> Tensor:
    """Training timesteps in (0, 1), concentrated around sigmoid(mean)."""
    return (mean + std * torch.randn(n, device=device)).sigmoid()


def sample_stratified(n: int, device: torch.device) -> Tensor:
    """One value from each n-th of (0, 1), in random order, so a small batch covers the range."""
    return (torch.rand(n, device=device).argsort() + torch.rand(n, device=device)) / n


def drop_labels(y: Tensor, null: int) -> Tensor:
    """Replace each label in `y` with `null` with probability 0.1, to train the unconditional
    prediction for CFG."""
    return y.masked_fill(torch.rand(len(y), device=y.device) < 0.1, null)


# ---- Guidance and sampling --------------------------------------------------------------------


def predict_cond_and_uncond(model: Velocity, x: Tensor, t: Tensor, y: Any, null: Any) -> Tensor:
    """The velocities for the condition `y` and for `null`, from one call: [2, B, ...]."""
    v = model(torch.cat([x, x]), torch.cat([t, t]), torch.cat([y, null.expand_as(y)]))
    return v.unflatten(0, (2, -1))


def predict_with_cfg(model: Velocity, x: Tensor, t: Tensor, y: Any, null: Any, w: float) -> Tensor:
    """Classifier-free guidance (CFG): scale the condition's effect on v by `w`."""
    if w == 1:
        return model(x, t, y)
    cond, uncond = predict_cond_and_uncond(model, x, t, y, null)
    return uncond + w * (cond - uncond)


@dataclass(frozen=True)
class Sampler:
    """Integrates from noise to an image at t=0. The methods are:

    euler    follow v. For a DDPM this is DDIM.
    ab2      two-step Adams-Bashforth: extrapolate from the last two velocities
    renoise  predict x0, then add fresh noise at the next timestep (for distilled models)
    """

    method: str = "ab2"
    steps: int = 28
    cfg: float = 1.0
    interval: Sequence[float] | None = None  # (low, high): apply CFG only where low < t < high
    shift: float = 1.0  # above 1, more of the steps are at high noise
    timesteps: Sequence[float] = ()  # where each step starts, in place of a uniform grid
    first_steps: int = 0  # for the first block of a video stream; 0 is `steps`

    def get_timesteps(self) -> list[float]:
        """Where each step starts, and then 0."""
        if self.timesteps:
            return [*self.timesteps, 0.0]
        uniform = [(self.steps - index) / self.steps for index in range(self.steps + 1)]
        return [self.shift * u / (1 + (self.shift - 1) * u) for u in uniform]

    def get_noise_scale(self) -> float:
        """The standard deviation of the first x_t, for data of unit variance. It is 1 at t=1."""
        t = self.get_timesteps()[0]
        return math.hypot(t, 1 - t)

    def take_step(
        self, x: Tensor, v: Tensor, v_previous: Tensor, t: Any, t_next: Any, noise: Tensor | None
    ) -> Tensor:
        if self.method == "renoise" and noise is not None:
            return torch.lerp(x - t * v, noise, t_next)
        if self.method == "ab2":
            v = 1.5 * v - 0.5 * v_previous
        return x + (t_next - t) * v

    @torch.no_grad()
    def __call__(self, model: Velocity, noise: Callable[[], Tensor], y: Any, null: Any) -> Tensor:
        """Each call of `noise` returns a new batch of it. `null` is the empty condition."""
        low, high = self.interval or (0, math.inf)
        x = self.get_noise_scale() * noise()
        v_previous = None
        for t, t_next in itertools.pairwise(self.get_timesteps()):
            w = self.cfg if low < t < high else 1
            v = predict_with_cfg(model, x, x.new_full((len(x),), t), y, null, w)
            fresh_noise = noise() if self.method == "renoise" and t_next > 0 else None
            x = self.take_step(
                x, v, v if v_previous is None else v_previous, t, t_next, fresh_noise
            )
            v_previous = v
        return x


def configure_sampler(sampler: Sampler, schedule: NoiseSchedule | None, **changes: Any) -> Sampler:
    """`sampler` with the `changes` that are not None or empty, on timesteps that suit the model.

    A DDPM's `schedule` has no t=1, and x0 = (x_t - t·ε)/(1 - t) multiplies its error in ε by
    t/(1 - t). So its grid starts lower, and lies on the timesteps that it was trained on.
    """
    changes = {name: value for name, value in changes.items() if value not in (None, (), [])}
    timesteps = changes.get("timesteps", ())
    steps = changes.get("steps", len(timesteps) or sampler.steps)
    needs_new_grid = schedule and changes.get("method", sampler.method) != sampler.method
    if not timesteps and steps == sampler.steps and not needs_new_grid:
        timesteps = sampler.timesteps
    sampler = replace(sampler, **changes | {"steps": steps})
    if schedule and timesteps:
        timesteps = schedule.round_timesteps(timesteps)
    elif schedule and sampler.method == "renoise":
        first = schedule.timesteps[-1] if schedule.timesteps[-1] < 0.95 else 0.9
        timesteps = schedule.round_timesteps([first * (1 - i / steps) for i in range(steps)])
    elif schedule:
        timesteps = schedule.get_ddim_timesteps(steps)
    is_descending = all(t > t_next for t, t_next in itertools.pairwise([*timesteps, 0]))
    message = f"--timesteps must be {steps} (--infer-steps) distinct, descending values above 0."
    check_condition(is_descending and len(timesteps) in (0, steps), message)
    message = "--sampler ab2 assumes equal steps; with --timesteps or a DDPM, use euler."
    check_condition(sampler.method != "ab2" or not timesteps, message)
    message = "--cfg-interval has no effect with --cfg 1; remove it."
    check_condition(sampler.cfg != 1 or "interval" not in changes, message)
    interval = sampler.interval or (0, 1)
    message = f"--cfg-interval {interval} must be LOW HIGH, with LOW < HIGH."
    check_condition(len(interval) == 2 and interval[0] < interval[1], message)
    return replace(sampler, timesteps=tuple(timesteps))


def generate_images(
    model: DiffusionModel, sampler: Sampler, indices: range, seed: int, label: int | None = None
) -> Iterator[Image]:
    """Image i has class `label` or i % classes, and noise that depends only on (seed, i)."""
    is_guided = sampler.cfg != 1 or sampler.interval
    message = f"--cfg ({sampler.cfg}) must be 1, with no interval, for an unconditional model."
    check_condition(isinstance(model, PixelDiT) or not is_guided, message)
    shape = (model.channels, model.card.size, model.card.size)

    def sample_noise(generators: list[np.random.Generator]) -> Tensor:
        noise = [generator.standard_normal(shape, np.float32) for generator in generators]
        return torch.from_numpy(np.stack(noise)).to(model.device)

    null = torch.tensor(model.arch.classes, device=model.device)
    batch_size = select_batch_size(model.device, model.card.size**2)
    for batch in itertools.batched(indices, batch_size, strict=False):
        generators = [np.random.default_rng([seed, index]) for index in batch]
        labels = [index % model.arch.classes if label is None else label for index in batch]
        y = torch.tensor(labels, device=model.device)
        yield from convert_to_pil(sampler(model, partial(sample_noise, generators), y, null))


# ---- Training ---------------------------------------------------------------------------------


class EMA[M: nn.Module](nn.Module):
    """An exponential moving average of a module's weights, which samples better than they do."""

    def __init__(self, module: M, decay: float, warmup: bool = True) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).requires_grad_(False)
        self.decay = decay
        self.warmup = warmup

    @torch.no_grad()
    def update(self, module: M, step: int) -> None:
        # At a constant decay of 0.9999, the random initial weights would still be 37% of the
        # average after 10,000 steps, and its samples would be noise.
        decay = min(self.decay, step / (step + 9)) if self.warmup else self.decay
        torch._foreach_lerp_([*self.module.parameters()], [*module.parameters()], 1 - decay)


def accumulate_gradients(
    optimizer: Optimizer,
    compute_loss: Callable[..., tuple[Tensor, Metrics]],
    batch: Sequence[Tensor],
    micro_batch: int,
) -> Metrics:
    """Backpropagate the mean loss over `batch`, `micro_batch` rows at a time."""
    means: Metrics = {}
    for part in zip(*(tensor.split(micro_batch) for tensor in batch), strict=True):
        fraction = len(part[0]) / len(batch[0])
        loss, metrics = compute_loss(*part)
        optimizer.backward(fraction * loss)
        for name, value in metrics.items():
            means[name] = means.get(name, 0) + fraction * value.detach()
    return means


def normalize_spatially(tokens: Tensor, strength: float = 1.0) -> Tensor:
    """For alignment targets, [B, patches, channels]: subtract `strength` times each image's mean
    token, and divide each channel by its standard deviation over the image; 0 disables both. If all
    tokens point the same way, a constant matches them, and the alignment loss teaches nothing."""
    if not strength or tokens.shape[1] == 1:
        return tokens
    centered = tokens - tokens.mean(1, keepdim=True)
    std = centered.square().mean(1, keepdim=True).sqrt()
    return torch.lerp(tokens, centered, strength) / (std + 1e-6)


def create_mlp(*widths: int) -> nn.Sequential:
    layers = [*(nn.Linear(*pair), nn.SiLU()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*layers[:-1])


def normalize_dmd_gradient(gradient: Tensor, residual: Tensor, minimum: float = 0.005) -> Tensor:
    """Divide each sample's gradient by the mean of |`residual`|, its distance from the teacher's
    prediction, so that all samples and timesteps contribute about equally (DMD, equation 8)."""
    magnitude = residual.abs().flatten(1).mean(1)
    return gradient / broadcast_timestep(magnitude.clamp(min=minimum), gradient)


# ---- Models -----------------------------------------------------------------------------------


@dataclass(frozen=True)
class ModelMetadata:
    """What a model generates, and how to sample it. It is stored with the weights as `card`."""

    data: str | None = None  # the training data's name or path
    size: int = 256
    sampler: Sampler = Sampler()
    frames: int = 1  # per training clip
    block: int = 0  # frames that a causal model generates at a time; 0 if it is bidirectional
    window: int = 0  # recent blocks in a causal model's cache
    pinned: bool = False  # whether the cache also keeps the first block
    class_names: Sequence[str] = ()
    stride: int = 1  # a training clip holds every stride-th frame of its video


def load_model(source: str | Path, flag: str = "--teacher") -> Any:
    """A frozen fp32 model on the CPU: a `PixelDiT` or a `UNet`. `source` is a shipped teacher's
    name, a Hugging Face id, a run's or a diffusers pipeline's directory, or a weights file."""
    model, metadata = read_model(source, flag)
    sampler = Sampler(**metadata.get("sampler", {"method": "euler", "steps": 50}))
    values = {f.name: metadata[f.name] for f in fields(ModelMetadata) if f.name in metadata}
    values["sampler"] = configure_sampler(sampler, model.schedule)
    model.card = ModelMetadata(**values)
    return model


def load_image_model(source: str | Path, flag: str = "--teacher") -> DiffusionModel:
    model = load_model(source, flag)
    message = f"{flag} ({source}) is a video model; use it with blockcausal_dmd.py."
    check_condition(model.card.frames == 1, message)
    return model


def save_model(
    path: Path,
    model: DiffusionModel,
    card: ModelMetadata,
    transform: Callable[[str, Tensor], Tensor] | None = None,
) -> None:
    if is_main_process():
        write_model(path, model, asdict(card), transform)


def create_teacher_metadata(config: TeacherConfig, images: TrainingSet) -> ModelMetadata:
    sampler = Sampler(cfg=config.cfg)
    return ModelMetadata(
        images.data.name, images.size, sampler, class_names=images.data.class_names
    )
