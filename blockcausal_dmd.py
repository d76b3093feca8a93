"""Distil a video model that generates whole clips into one that streams without end (causal DMD).

The teacher denoises all of a clip's frames together, in 28 steps. The student generates a block
(one frame, or a few) in two to four steps, attends only to earlier blocks, and never has to stop.
There are three stages (Self-Forcing, github.com/guandeh17/Self-Forcing):

    teacher   flow matching on whole clips
    forcing   a copy learns to denoise a block, given the real frames before it (teacher forcing)
    dmd       it generates from its own frames, and its clips are matched to the teacher's

The last stage is distribution matching (DMD; Yin et al., arXiv 2311.18828). Let x be a clip from
the student θ, and x_τ = (1 - τ)·x + τ·ε. Minimize the reverse KL at every noise level τ:

    KL(p_student ‖ p_teacher) = E[log p_student(x_τ) - log p_teacher(x_τ)]          equation 1
    ∇θ KL = E[(s_student(x_τ) - s_teacher(x_τ))·(1 - τ)·dx/dθ]                      equations 2, 7

Only the scores s = ∇ log p appear, and a denoiser gives one: s = ((1 - τ)·x0 - x_τ)/τ², where x0 is
its prediction. The teacher is its own denoiser. A critic, trained on the student's clips with the
flow loss (equation 6), is the student's. So s_student - s_teacher ∝ x0_critic - x0_teacher, and

    g = (x0_critic - x0_teacher) / mean|x - x0_teacher|                             equation 8
    θ ← θ - lr·g·dx/dθ

Teacher and critic only score finished clips, so they may attend to the future.

    python blockcausal_dmd.py
    python blockcausal_dmd.py --stream 500 --model runs/video-bounce --output stream.gif

Judge a run by its comparison.gif: the student's shapes keep their color, size and speed long after
the teacher's clip has ended. `flow` falls in the first two stages; in the last, no loss need fall.
The loss follows github.com/JonathanColetti/LiveWan; docs/video.md lists the differences.
"""

import copy
import itertools
import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

import common
from common import (
    KNEE,
    KV,
    Frames,
    Metrics,
    ModelMetadata,
    PixelDiT,
    Sampler,
    Velocity,
    add_noise,
    check_condition,
    define_flag,
    define_mutable_flag,
    flow_loss,
    predict_x0,
)

STAGES = ("teacher", "forcing", "dmd")
define_count_flag = partial(define_flag, minimum=1, maximum=1024)
define_stream_flag = partial(define_mutable_flag, group="stream")


@dataclass
class Config(common.ArchitectureConfig, common.TrainingConfig):
    """A flag in the group "forcing" or "dmd" does not affect the stages before that one."""

    data: str | None = define_mutable_flag(
        None, "bounce, or a directory of clips (default: the teacher's)", group="training"
    )
    stride: int | None = define_mutable_flag(
        None, "use every n-th frame (default: the teacher's, or 1)", minimum=1, group="training"
    )
    teacher: str | None = define_mutable_flag(
        None, "a trained one (default: the shipped one, unless its flags differ)", group="training"
    )
    stop_after: str = define_mutable_flag("dmd", "the last stage", choices=STAGES, group="training")
    flow_batch_size: int = define_count_flag(16, "clips per step before DMD", group="training")

    size: int = define_flag(24, "a frame's side", minimum=4, maximum=1024, group="teacher")
    frames: int = define_flag(8, "frames per clip", minimum=2, maximum=256, group="teacher")
    patch: int = define_flag(6, "a patch's side, in pixels", minimum=1, maximum=64, group="teacher")
    teacher_steps: int = define_mutable_flag(6000, "training steps", minimum=1, group="teacher")
    teacher_lr: float = define_flag(6e-3, "peak learning rate", group="teacher")

    forcing_steps: int = define_mutable_flag(1000, "training steps", minimum=1, group="forcing")
    forcing_lr: float = define_flag(3e-3, "peak learning rate", group="forcing")
    block: int = define_count_flag(1, "frames generated at a time", group="forcing")
    window: int = define_count_flag(3, "recent blocks in the cache", group="forcing")
    pinned: bool = define_flag(True, "keep the first block in the cache too", group="forcing")
    tint: float = define_flag(0.15, "color noise on the unpinned cached blocks", group="forcing")

    steps: int = define_mutable_flag(200, "training steps", minimum=1, group="dmd")
    batch_size: int = define_count_flag(8, "streams per step", group="dmd")
    clips: int = define_count_flag(2, "clips per stream, with an update for each", group="dmd")
    infer_steps: int = define_count_flag(4, "sampler steps per block", maximum=100, group="dmd")
    first_steps: int = define_flag(
        0, "steps of the first block; 0 is --infer-steps", maximum=100, group="dmd"
    )
    shift: float = define_flag(2.0, "above 1, steps move to high noise", minimum=0.1, group="dmd")
    cfg: float = define_flag(1.0, "the teacher's CFG scale, which the student learns", group="dmd")
    lr: float = define_flag(3e-5, "the student's learning rate", group="dmd")
    critic_lr: float = define_flag(2e-4, "the critic's learning rate", group="dmd")
    critic_updates: int = define_count_flag(2, "critic updates per student update", group="dmd")
    ema: float = define_flag(0.99, "decay of the student's EMA", maximum=1, group="dmd")
    save_every: int = define_mutable_flag(
        100, "steps between checkpoints in DMD; 5 times as many before", minimum=1, group="training"
    )

    stream: int | None = define_stream_flag(
        None, "do not train; generate this many frames", minimum=1, maximum=1_000_000
    )
    model: str = define_stream_flag("runs/video-bounce", "the student")
    output: str = define_stream_flag("stream.gif", "a .gif, or with ffmpeg a .mp4, .webm or .mov")
    gif: str | None = define_stream_flag(None, "another name for --output")
    fps: float = define_stream_flag(12.5, "the output's frame rate", minimum=1, maximum=240)
    picture: str | None = define_stream_flag(None, "an image to use as the first block")
    label: str | None = define_stream_flag(None, "a class name or index (default: the first)")
    switch: Sequence[str] = define_stream_flag((), "changes of class, each FRAME:LABEL")


PRESETS: dict[str, dict[str, Any]] = {
    "two-step": {"infer_steps": 2, "first_steps": 8, "shift": 1.0},
    "gpu": {
        "size": 64,
        "frames": 16,
        "patch": 8,
        "width": 384,
        "heads": 6,
        "depth": 12,
        "pixel_depth": 2,
        "block": 2,
        "teacher_steps": 30_000,
        "teacher_lr": 2e-3,
        "forcing_steps": 3000,
        "forcing_lr": 1e-3,
        "batch_size": 16,
        "lr": 1e-5,
        "critic_lr": 5e-5,
        "recompute": True,
    },
}


# ---- Streaming with a K/V cache ---------------------------------------------------------------


class Stream:
    """A causal model's state: the keys and values of its first block and its most recent ones.

    Keys are stored before RoPE, and their positions restart from 0 after each block. So the first
    block is always just before the window, and frame 2,000 has the positions of frame 5.
    """

    def __init__(self, model: PixelDiT, y: Tensor) -> None:
        self.model = model
        self.y = y
        self.cached_blocks: list[tuple[Tensor, list[KV]]] = []  # each with its K/V in every layer
        self.kv_cache = Frames()

    def predict_velocity(self, x_t: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """For a new block, [B, block, 3, H, W]. It reads the cache and never writes to it."""
        return self.model(x_t, t, y, self.kv_cache)

    def append_to_cache(self, block: Tensor) -> None:
        """Run a finished block once more, at t=0, so that later blocks can attend to it."""
        t = block.new_zeros(len(block))
        kv = self.model.run(block, t, self.y, replace(self.kv_cache, keep_kv=True)).kv
        self.cached_blocks.append((block, kv))
        pinned_count = 1 if self.model.card.pinned else 0
        if len(self.cached_blocks) > pinned_count + self.model.card.window:
            del self.cached_blocks[pinned_count]
        self.kv_cache = build_kv_cache(self.model, [kv for _, kv in self.cached_blocks])

    @torch.no_grad()
    def switch_label(self, y: Tensor) -> None:
        """Encode the cached blocks again under `y`. Their old K/V would carry the old class, and
        an empty cache would start a new scene."""
        blocks = [block for block, _ in self.cached_blocks]
        self.y = y
        self.cached_blocks = []
        self.kv_cache = Frames()
        for block in blocks:
            self.append_to_cache(block)

    def sample_noise(self) -> Tensor:
        card = self.model.card
        return torch.randn(len(self.y), card.block, 3, card.size, card.size, device=self.y.device)

    @torch.no_grad()
    def generate_block(self, sampler: Sampler, velocity: Velocity | None = None) -> Tensor:
        if not self.cached_blocks:  # with no frame to continue, it is the hardest block
            sampler = replace(sampler, steps=sampler.first_steps or sampler.steps)
        block = sampler(velocity or self.predict_velocity, self.sample_noise, self.y, null=None)
        self.append_to_cache(block)
        return block


def build_kv_cache(model: PixelDiT, block_kvs: list[list[KV]]) -> Frames:
    """Concatenate the blocks' K/V in each layer, with the keys at frame positions 0, 1, 2, ..."""
    positions = range(len(block_kvs) * model.card.block)
    side = model.card.size // model.arch.patch
    head_width = model.arch.width // model.arch.heads
    rope = common.compute_rope(positions, side, side, head_width, model.device)
    layers = []
    for layer_kvs in zip(*block_kvs, strict=True):
        keys, values = (torch.cat(parts, 1) for parts in zip(*layer_kvs, strict=True))
        layers.append((common.apply_rope(keys, rope).to(values.dtype), values))
    return Frames(layers)


def generate_clips(model: PixelDiT, sampler: Sampler, count: int, length: int) -> Tensor:
    """[count, length, 3, H, W]; clip i has class i % classes. A teacher's clip is looped."""
    card = model.card
    y = torch.arange(count, device=model.device) % model.arch.classes
    if card.block:
        stream = Stream(model, y)
        blocks = [stream.generate_block(sampler) for _ in range(0, length, card.block)]
        return torch.cat(blocks, 1)[:, :length]
    noise = partial(torch.randn, count, card.frames, 3, card.size, card.size, device=y.device)
    clips = sampler(model, noise, y, null=y.new_tensor(model.arch.classes))
    return clips[:, torch.arange(length) % card.frames]


# ---- Stages 1 and 2: flow matching ------------------------------------------------------------


class ClipData(NamedTuple):
    name: str
    class_names: list[str]
    fingerprint: str
    sample_batch: Callable[[int], tuple[Tensor, Tensor]]  # n -> clips and labels, on the CPU


def compute_teacher_loss(model: PixelDiT, x0: Tensor, y: Tensor) -> Tensor:
    """Plain flow matching. With no cache, each of a clip's frames attends to all the others."""
    t = common.sample_logit_normal(len(y), 0.6, 1.3, x0.device)
    noise = torch.randn_like(x0)
    v = model(add_noise(x0, t, noise), t, common.drop_labels(y, null=model.arch.classes))
    return flow_loss(v, x0, noise, t, KNEE)


def compute_forcing_loss(model: PixelDiT, x0: Tensor, y: Tensor, tint: float) -> Tensor:
    """Denoise each block after the real ones before it, through the cache that streaming uses.
    The gradient flows through the cache too, so the model learns what to store there."""
    stream = Stream(model, y)
    blocks = x0.split(model.card.block, 1)
    color_matrix = tint * torch.randn(len(y), 3, 3, device=x0.device)
    losses = []
    for index, block in enumerate(blocks):
        t = common.sample_logit_normal(len(y), 1.0, 1.5, x0.device)
        noise = torch.randn_like(block)
        v = stream.predict_velocity(add_noise(block, t, noise), t, y)
        losses.append(flow_loss(v, block, noise, t, KNEE))
        # Perturb the colors of all but the pinned block, so that the model takes them from that
        # one. If it copies them from the previous frame, its errors accumulate.
        if index > 0 and model.card.pinned:
            contrast = block - block.mean((-2, -1), keepdim=True)
            block = block + torch.einsum("bij,bfjhw->bfihw", color_matrix, contrast)
        if index < len(blocks) - 1:
            stream.append_to_cache(block)
    return torch.stack(losses).mean()


class FlowTrainer:
    """Trains a bidirectional `model` as the teacher, or a causal one by teacher forcing."""

    def __init__(self, config: Config, data: ClipData, model: PixelDiT) -> None:
        self.config = config
        self.data = data
        self.model = model.requires_grad_()
        self.sampler = model.card.sampler
        self.optimizer = common.Optimizer(model, model.precision, muon=True)
        self.ema = common.EMA(model, 0.999)
        self.state = {"model": model, "ema": self.ema, "optimiser": self.optimizer}
        self.update = common.capture_cuda_graph(self.update_weights, model)

    def update_weights(self, lr: common.Scalar, x0: Tensor, y: Tensor) -> Metrics:
        if self.model.card.block:
            loss = compute_forcing_loss(self.model, x0, y, self.config.tint)
        else:
            loss = compute_teacher_loss(self.model, x0, y)
        self.optimizer.backward(loss)
        return {"flow": loss.detach(), "grad_norm": self.optimizer.step(lr)}

    def train_step(self, step: int) -> Metrics:
        batch = self.data.sample_batch(self.config.flow_batch_size)
        x0, y = (tensor.to(self.model.device, non_blocking=True) for tensor in batch)
        peak_lr = self.config.forcing_lr if self.model.card.block else self.config.teacher_lr
        lr = common.get_learning_rate(peak_lr, step, warmup=100, decay_from=1000)
        metrics = self.update(lr, x0, y)
        self.ema.update(self.model, step)
        return metrics


# ---- Stage 3: distribution matching -----------------------------------------------------------


class ForwardInputs(NamedTuple):
    """The inputs of one of the student's forward passes, recorded to repeat it with a gradient."""

    x_t: Tensor
    t: Tensor
    kv_cache: Frames


def generate_rollout(
    stream: Stream, sampler: Sampler, gradient_step: Tensor
) -> tuple[Tensor, list[ForwardInputs]]:
    """The stream's next clip, [B, F, 3, H, W], and each block's inputs at `gradient_step`, [1].

    Every block runs all its steps, as in streaming. Stopping at that step would fill the cache
    with dim early predictions, and the student would learn to brighten whatever it attends to.
    """
    records = []

    def record_forward(x_t: Tensor, t: Tensor, y: Tensor) -> Tensor:
        records.append(ForwardInputs(x_t, t, stream.kv_cache))
        return stream.predict_velocity(x_t, t, y)

    blocks = []
    exit_inputs = []
    for _ in range(stream.model.card.frames // stream.model.card.block):
        records.clear()
        blocks.append(stream.generate_block(sampler, record_forward))
        index = gradient_step * len(records) // sampler.steps  # the first block may have more steps
        x_t = torch.stack([record.x_t for record in records])[index][0]
        t = torch.stack([record.t for record in records])[index][0]
        exit_inputs.append(ForwardInputs(x_t, t, records[0].kv_cache))
    return torch.cat(blocks, 1), exit_inputs


def sample_dm_timesteps(clip: Tensor) -> Tensor:
    """One τ for each clip, stratified over (0.02, 0.98)."""
    return 0.02 + 0.96 * common.sample_stratified(len(clip), clip.device)


@torch.no_grad()
def compute_dmd_gradient(
    teacher: Velocity, critic: Velocity, clip: Tensor, y: Tensor
) -> tuple[Tensor, Metrics]:
    """g, the gradient of the KL with respect to `clip`, and metrics for the log."""
    tau = sample_dm_timesteps(clip)
    x_tau = add_noise(clip, tau, torch.randn_like(clip))
    x0_teacher = predict_x0(x_tau, tau, teacher(x_tau, tau, y))
    x0_critic = predict_x0(x_tau, tau, critic(x_tau, tau, y))
    # One normalizer per clip. One per block would rescale each block by its own error, and with
    # one per batch the noisiest clip would dominate.
    gradient = common.normalize_dmd_gradient(x0_critic - x0_teacher, clip - x0_teacher)
    return gradient, {
        "dmd_grad_norm": gradient.square().mean().sqrt(),
        "dmd_normalizer": (clip - x0_teacher).abs().mean(),
        "dmd_real_fake_gap": (x0_teacher - x0_critic).abs().mean(),
    }


def compute_surrogate_losses(
    student: PixelDiT, exit_inputs: list[ForwardInputs], y: Tensor, gradient: Tensor
) -> Iterator[Tensor]:
    """Repeat each block's exit step with autograd, so only one block's activations are stored.

    The derivative of the losses' sum with respect to the predicted x0 is g / g.numel(). The later
    steps follow that prediction, so moving it moves the finished block.
    """
    block_gradients = gradient.split(student.card.block, 1)
    for (x_t, t, kv_cache), block_gradient in zip(exit_inputs, block_gradients, strict=True):
        x0 = predict_x0(x_t, t, student(x_t, t, y, kv_cache))
        yield (block_gradient * x0).sum() / gradient.numel()


class DMDTrainer:
    def __init__(self, config: Config, teacher: PixelDiT, student: PixelDiT) -> None:
        self.config = config
        self.student = student.requires_grad_()
        self.critic = common.prepare_model(copy.deepcopy(teacher), config).requires_grad_()
        null = torch.tensor(teacher.arch.classes, device=teacher.device)
        self.guided_teacher = partial(common.predict_with_cfg, teacher, null=null, w=config.cfg)
        # Euler steps with no fresh noise, unlike dmd2_lora.py: the earlier frames determine most
        # of a block, so a few such steps are nearly right before any distillation.
        self.sampler = Sampler(
            "euler", config.infer_steps, shift=config.shift, first_steps=config.first_steps
        )
        self.student_optimizer = common.Optimizer(student, student.precision, betas=(0.5, 0.99))
        self.critic_optimizer = common.Optimizer(self.critic, teacher.precision, betas=(0.8, 0.99))
        self.ema = common.EMA(student, config.ema)
        self.state = {
            "student": student,
            "critic": self.critic,
            "ema": self.ema,
            "student_adam": self.student_optimizer,
            "critic_adam": self.critic_optimizer,
        }
        self.update = common.capture_cuda_graph(self.update_weights, student)

    def update_student(self, stream: Stream, lr: common.Scalar) -> tuple[Tensor, Metrics]:
        gradient_step = torch.randint(self.sampler.steps, (1,), device=stream.y.device)
        clip, exit_inputs = generate_rollout(stream, self.sampler, gradient_step)
        gradient, metrics = compute_dmd_gradient(self.guided_teacher, self.critic, clip, stream.y)
        for loss in compute_surrogate_losses(self.student, exit_inputs, stream.y, gradient):
            self.student_optimizer.backward(loss)
        self.student_optimizer.step(lr)
        return clip, metrics

    def update_critic(self, clip: Tensor, y: Tensor) -> Tensor:
        tau = sample_dm_timesteps(clip)
        noise = torch.randn_like(clip)
        loss = flow_loss(self.critic(add_noise(clip, tau, noise), tau, y), clip, noise, tau, KNEE)
        self.critic_optimizer.backward(loss)
        self.critic_optimizer.step(self.config.critic_lr)
        return loss.detach()

    def update_weights(self, lr: common.Scalar) -> Metrics:
        """The teacher knows only short clips, so a long stream is scored one clip at a time."""
        config = self.config
        class_count = self.student.arch.classes
        y = torch.randint(class_count, (config.batch_size,), device=self.student.device)
        stream = Stream(self.student, y)
        rows = []
        for index in range(config.clips):
            if index > 0 and index == config.clips // 2:  # train a change of class too
                stream.switch_label(torch.randint_like(y, class_count))
            clip, metrics = self.update_student(stream, lr)
            for _ in range(config.critic_updates):  # the critic tracks a moving distribution
                metrics["critic_loss"] = self.update_critic(clip, stream.y)
            rows.append(metrics | {"motion": clip.diff(dim=1).abs().mean()})
        return {name: torch.stack([row[name] for row in rows]).mean() for name in rows[0]}

    def train_step(self, step: int) -> Metrics:
        # The critic starts as the teacher, so the student's rate warms up while the critic adapts.
        lr = common.get_learning_rate(self.config.lr, step, warmup=20, decay_from=100)
        metrics = self.update(lr)
        self.ema.update(self.student, step)
        return metrics


# ---- Running the stages -----------------------------------------------------------------------


def train_stage(run: common.Run[Config], trainer: FlowTrainer | DMDTrainer) -> Path:
    """Train until the stage's last step, and return the location of its weights at that step."""
    config = run.config
    if run.step > config.steps:  # later stages may have been built on those earlier weights
        return common.list_saved_weights(run.directory)[config.steps]
    ema_model = trainer.ema.module
    card = replace(ema_model.card, sampler=trainer.sampler)
    preview_length = 2 * card.frames if card.block else card.frames
    with run.open(trainer.state):
        for step in range(run.step + 1, config.steps + 1):
            common.set_seed(config.seed, step, common.get_rank())
            run.log(step, trainer.train_step(step))
            if run.is_preview_due():
                common.set_seed(0)
                clips = generate_clips(ema_model, trainer.sampler, 4, preview_length)
                run.save_preview(common.convert_to_pil(clips.flatten(0, 1)), preview_length)
            if run.is_export_due():
                common.save_model(run.weights_path, ema_model, card)
            if run.is_checkpoint_due():
                run.save_checkpoint()
        common.save_model(run.directory / "model.safetensors", ema_model, card)
    return run.directory


def train(config: Config) -> Path:
    common.select_device(config.device)
    teacher_source: str | Path | None = config.teacher or find_shipped_teacher(config)
    card = ModelMetadata("bounce", config.size, Sampler(cfg=1.5), config.frames)
    if teacher_source:
        teacher = load_video_model(teacher_source, config)
        card = teacher.card
        check_condition(not card.block, f"--teacher ({teacher_source}) is already causal.")
    else:
        config.check_architecture(config.size)
    message = f"--block ({config.block}) must divide the {card.frames} frames of a clip."
    check_condition(card.frames % config.block == 0, message)
    message = f"--first-steps ({config.first_steps}) must be >= --infer-steps, or 0."
    check_condition(config.first_steps == 0 or config.first_steps >= config.infer_steps, message)
    card = replace(card, data=config.data or card.data, stride=config.stride or card.stride)
    data = open_clip_data(card)
    card = replace(card, data=data.name, class_names=data.class_names)

    if not teacher_source:
        run = create_run(config, "teacher", data, [])
        common.set_seed(config.seed)
        model = common.create_pixeldit(config, len(data.class_names), card.size)
        model.card = card
        model = common.prepare_model(model, config)
        teacher_source = train_stage(run, FlowTrainer(config, data, model))
        if config.stop_after == "teacher":
            common.log_message(f"Distil it with --teacher {shlex.quote(str(teacher_source))}")
            return teacher_source
        teacher = load_video_model(teacher_source, config)
    message = f"--data ({data.name}) must have the teacher's {teacher.arch.classes} classes."
    check_condition(len(data.class_names) == teacher.arch.classes, message)

    model = load_video_model(teacher_source, config)
    model.card = replace(
        card, sampler=Sampler(), block=config.block, window=config.window, pinned=config.pinned
    )
    run = create_run(config, "forcing", data, [model])
    forcing_source = train_stage(run, FlowTrainer(config, data, model))
    if config.stop_after == "forcing":
        return forcing_source

    student = load_video_model(forcing_source, config)
    run = create_run(config, "dmd", data, [teacher, student])
    trainer = DMDTrainer(run.config, teacher, student)
    train_stage(run, trainer)
    if common.is_main_process():
        baseline = load_video_model(forcing_source, config)
        save_comparison(run.directory / "comparison.gif", teacher, baseline, trainer)
    common.log_message(
        f"Stream from it with --stream 500 --model {shlex.quote(str(run.directory))}"
    )
    return run.directory


def find_shipped_teacher(config: Config) -> str | None:
    names = common.get_flag_names(config, "architecture", "teacher")
    is_default = all(getattr(config, name) == getattr(Config, name) for name in names)
    use_shipped = is_default and config.data in (None, "bounce") and config.stop_after != "teacher"
    return "bounce" if use_shipped else None


def load_video_model(
    source: str | Path, config: common.TrainingConfig, flag: str = "--teacher"
) -> PixelDiT:
    model = common.load_model(source, flag)
    check_condition(model.card.frames > 1, f"{flag} ({source}) generates images, not video.")
    if model.card.data == "bounce":
        model.card = replace(model.card, class_names=list(SKY_COLORS))
    return common.prepare_model(model, config)


def create_run(
    config: Config, stage: str, data: ClipData, models: list[PixelDiT] | None
) -> common.Run[Config]:
    """Each stage is a run of its own, so a change to a later stage keeps the earlier ones.

    `models` are those that it starts from. With None, only its flags and directory are checked.
    """
    later_stages = STAGES[STAGES.index(stage) + 1 :]
    later_flags = [name for name in common.get_flag_names(config, *later_stages) if name != "steps"]
    inputs = dict.fromkeys(later_flags, "for a later stage")
    inputs["images"] = data.fingerprint
    unused_flags = [*later_flags, *find_unused_flags(config)]
    if stage != "teacher":  # the hash of the initial weights identifies the teacher
        unused_flags += common.get_flag_names(config, "architecture", "teacher")
    if models is not None:
        inputs["initial_weights"] = " ".join(common.hash_weights(m.state_dict()) for m in models)
    name = f"video-{Path(data.name).stem}"
    if stage == "dmd":
        return common.Run(config, name, inputs, None, unused_flags)

    stage_config = replace(
        config,
        steps=getattr(config, f"{stage}_steps"),
        out=None if config.out is None else str(Path(config.out, stage)),
        save_every=5 * config.save_every,
    )
    name += f"-{stage}"
    run = common.Run(stage_config, name, inputs, None, unused_flags, reuse_weights=True)
    if config.out is not None and stage != config.stop_after and run.step < stage_config.steps:
        next_run = create_run(config, later_stages[0], data, None)
        check_condition(
            not (next_run.directory / "config.json").exists(),
            f"{next_run.directory} was built on other {stage} weights than --{stage}-steps "
            f"{stage_config.steps} would give; use its earlier value, or another --out.",
        )
    return run


# ---- Video output -----------------------------------------------------------------------------


def enlarge_frames(frames: Tensor) -> list[Image]:
    side = frames.shape[-1] * max(1, 128 // frames.shape[-1])
    return common.convert_to_pil(F.interpolate(frames.cpu(), side, mode="bicubic"))


def save_comparison(path: Path, teacher: PixelDiT, baseline: PixelDiT, trainer: DMDTrainer) -> None:
    sampler = trainer.sampler
    rows = {
        f"Teacher, {teacher.card.sampler.steps} steps, looped": (teacher, teacher.card.sampler),
        f"Teacher forcing alone, {sampler.steps} steps": (baseline, sampler),
        f"Student, {sampler.steps} steps": (trainer.ema.module, sampler),
    }
    length = 8 * teacher.card.frames
    common.set_seed(trainer.config.seed)
    videos = {title: generate_clips(*row, 4, length) for title, row in rows.items()}
    panels = (
        {title: enlarge_frames(x[:, i]) for title, x in videos.items()} for i in range(length)
    )
    common.write_video(path, (common.make_image_grid(panel, 4) for panel in panels), Config.fps)
    common.log_message(f"Compare teacher and student in {path}")


def parse_switches(config: Config, card: ModelMetadata) -> dict[int, int]:
    """The new label for each block at which --switch takes effect: the next one to begin."""
    labels = {}
    for text in config.switch:
        frame, _, label = text.partition(":")
        check_condition(frame.isdecimal() and label, f"--switch ({text}) must be FRAME:LABEL.")
        index = math.ceil(int(frame) / card.block)
        message = f"--switch ({text}) would take effect after the last frame of --stream."
        check_condition(index * card.block < (config.stream or 0), message)
        labels[index] = common.parse_label(label, card.class_names, "--switch")
    return labels


@torch.inference_mode()
def generate_frames(config: Config, model: PixelDiT) -> Iterator[Image]:
    card = model.card
    switches = parse_switches(config, card)
    label = 0 if config.label is None else common.parse_label(config.label, card.class_names)
    common.set_seed(config.seed)
    stream = Stream(model, torch.tensor([label], device=model.device))
    for index in itertools.count():
        if index in switches:
            stream.switch_label(torch.full_like(stream.y, switches[index]))
        if index == 0 and config.picture:
            pixels = common.convert_to_tensor(common.read_image(Path(config.picture), card.size))
            block = common.normalize_pixels(pixels, model.device).repeat(1, card.block, 1, 1, 1)
            stream.append_to_cache(block)
        else:
            block = stream.generate_block(card.sampler)
        yield from enlarge_frames(block[0])


def save_stream(config: Config, frame_count: int) -> Path:
    path = Path(config.gif or config.output)
    common.check_video_output(
        path, "--gif" if config.gif else "--output", config.fps, config.picture
    )
    model = load_video_model(config.model, config, "--model")
    check_condition(model.card.block, f"--model ({config.model}) is a teacher, and cannot stream.")
    frames = itertools.islice(generate_frames(config, model), frame_count)
    common.write_video(path, common.show_progress(frames, "Streaming", frame_count), config.fps)
    common.log_message(f"Wrote {frame_count} frames to {path}")
    return path


# ---- Data -------------------------------------------------------------------------------------

RADIUS = 0.3  # in a frame that spans -1 to 1
SPEED = 0.15  # per frame
SKY_COLORS = {
    "navy": (20, 30, 90),
    "plum": (85, 20, 60),
    "teal": (10, 75, 60),
    "brown": (70, 50, 15),
}


def sample_uniform(*shape: int) -> Tensor:
    return 2 * torch.rand(shape) - 1


def simulate_bounces(count: int, frames: int) -> Tensor:
    """Positions, [count, frames, 2 objects, 2 axes]. An object leaves a wall at a random angle, so
    the future is uncertain, and a model that predicts its mean will blur."""
    wall = 1 - RADIUS
    position = wall * sample_uniform(count, 2, 2)
    direction = F.normalize(torch.randn(count, 2, 2), dim=-1)
    positions = []
    for _ in range(frames):
        positions.append(position)
        collides = ((position + SPEED * direction).abs() > wall).any(-1, keepdim=True)
        rebound = F.normalize(sample_uniform(count, 2, 2) + 1e-6, dim=-1)
        inward = -position.sign() * (0.4 + rebound.abs())
        rebound = torch.where(position.abs() > wall - SPEED, inward, rebound)
        direction = torch.where(collides, F.normalize(rebound, dim=-1), direction)
        position = position + SPEED * direction
    return torch.stack(positions, 1)


def render_sky(y: Tensor, size: int) -> Tensor:
    brightness = torch.linspace(0.5, 1.1, size)[:, None].expand(size, size)
    return torch.tensor([*SKY_COLORS.values()])[y][..., None, None] / 255 * brightness


def render_bounce(y: Tensor, frames: int, size: int) -> Tensor:
    """Clips of a red-to-yellow ball and a blue-to-cyan diamond, on the sky of class `y`."""
    coordinates = (2 * torch.arange(size) + 1) / size - 1
    offsets = coordinates - simulate_bounces(len(y), frames)[..., None]
    dx = offsets[..., 0, None, :]  # [B, F, objects, 1, W]
    dy = offsets[..., 1, :, None]  # [B, F, objects, H, 1]
    distances = [
        dx.hypot(dy)[:, :, :1] - RADIUS,
        0.71 * (dx.abs() + dy.abs() - 1.2 * RADIUS)[:, :, 1:],
    ]
    colors = torch.tensor([[1, 0, 0.15], [0.15, 0, 1]]).repeat(len(y), 1, 1)
    colors[..., 1] = 0.55 + 0.35 * sample_uniform(len(y), 2)
    shading = (0.9 - 0.3 * (dx + dy)).clamp(0.7, 1)
    video = render_sky(y, size)[:, None]
    for index, distance in enumerate(distances):  # signed, from the object's edge
        color = colors[:, None, index, :, None, None] * shading[:, :, index, None]
        video = video + (0.5 - distance * size / 2).clamp(0, 1) * (color - video)
    return 2 * video - 1


def open_clip_data(card: ModelMetadata) -> ClipData:
    """The data that `card` names, at its size, clip length and stride."""

    def sample_bounce(n: int) -> tuple[Tensor, Tensor]:
        y = torch.randint(len(SKY_COLORS), (n,))
        return render_bounce(y, card.frames, card.size), y

    if card.data == "bounce":
        check_condition(card.stride == 1, "--stride has no effect on bounce; remove it.")
        names = ", ".join(SKY_COLORS)
        common.log_message(f"Rendering bounce at {card.size}x{card.size}, in 4 classes: {names}.")
        return ClipData("bounce", list(SKY_COLORS), "bounce", sample_bounce)

    root = Path(str(card.data)).resolve()
    pixels, starts, class_names = common.load_clips(root, card.size, card.frames, card.stride)

    def sample_windows(n: int) -> tuple[Tensor, Tensor]:
        first, y = starts[torch.randint(len(starts), (n,))].T
        windows = pixels[first[:, None] + torch.arange(card.frames)]
        return common.normalize_pixels(windows, pixels.device), y

    return ClipData(str(root), class_names, common.hash_tensors([pixels, starts]), sample_windows)


# ---- The command ------------------------------------------------------------------------------


def find_unused_flags(config: Config) -> dict[str, str]:
    """The flags that this command would ignore, each with the reason."""

    def map_groups(reason: str, *groups: str) -> dict[str, str]:
        return dict.fromkeys(common.get_flag_names(config, *groups), reason)

    if config.stream:
        unused_flags = map_groups("with --stream", "training", "architecture", *STAGES)
        return unused_flags | ({"output": "with --gif"} if config.gif else {})
    later_stages = STAGES[STAGES.index(config.stop_after) + 1 :]
    unused_flags = map_groups("without --stream", "stream")
    unused_flags |= map_groups(f"with --stop-after {config.stop_after}", *later_stages)
    if config.teacher:
        unused_flags |= map_groups("with --teacher", "architecture", "teacher")
        message = "--teacher cannot be combined with --stop-after teacher."
        check_condition(config.stop_after != "teacher", message)
    if not config.pinned:
        unused_flags["tint"] = "with --no-pinned"
    return unused_flags


def train_or_stream(config: Config) -> Path:
    common.reject_flags(config, find_unused_flags(config))
    return save_stream(config, config.stream) if config.stream else train(config)


def main() -> None:
    common.run_command(
        Config, train_or_stream, __doc__, PRESETS, "--batch-size or --flow-batch-size"
    )


if __name__ == "__main__":
    main()
