"""Distil a many-step diffusion model into a four-step LoRA (DMD2, decoupled).

The teacher needs tens of forward passes to turn noise (t=1) into an image (t=0). The student maps
x_t directly to an image x̂. Distribution matching distillation (DMD; Yin et al., arXiv 2311.18828
and 2405.14867) minimizes the reverse KL divergence between their images, both noised to a random
timestep τ so that the two distributions overlap. With the first paper's equation numbers:

    L     = KL(p_student ‖ p_teacher),  at x_τ = (1 - τ)·x̂ + τ·ε                           (1, 3)
    ∂L/∂x̂ = (1 - τ)·(s_student(x_τ) - s_teacher(x_τ)),  where s = ∇ log p is the score     (2, 7)
    s(x_τ) = ((1 - τ)·x0 - x_τ) / τ²,  where x0 is a denoiser's prediction from x_τ        (4, 5)

The teacher is a denoiser for its own images. The student is not, so a critic learns to denoise the
student's images (6). x_τ cancels in the difference, and a weight per image replaces the rest (8):

    DM = (x0_critic - x0_teacher) / mean|x̂ - x0_teacher|          distribution matching
    CA = (x0_uncond - x0_cond) / mean|x̂ - x0_cond|                CFG augmentation
    gradient on x̂ = DM + (w - 1)·CA

CA is what a teacher with guidance scale w adds to DM, so the student needs no CFG. It has a τ of
its own (Liu et al., arXiv 2511.22677). An optional third term moves the student's DINOv2 features
toward those of real images. The three models are one frozen backbone, as in sorryhyun/anima_lora:
the teacher is the backbone alone, and the student and the critic each add a LoRA.

    python dmd2_lora.py --steps 5000
    python dmd2_lora.py --teacher google/ddpm-cifar10-32 --steps 1000
    python dmd2_lora.py --sample --lora runs/dmd2-shapes

Success is comparison.png: the student's images are as sharp and as varied as the teacher's.
"""

import math
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn

import common
from common import (
    Metrics,
    Sampler,
    Scalar,
    Velocity,
    add_noise,
    broadcast_timestep,
    check_condition,
    define_flag,
    define_mutable_flag,
    define_training_flag,
    normalize_dmd_gradient,
    predict_x0,
)

MAX_RANK = 1024


@dataclass
class Config(common.TrainingConfig):
    teacher: str | None = define_mutable_flag(
        None, "shapes (the default), fashion, pixeldit-xl, a Hugging Face id or a path"
    )
    data: str | None = define_mutable_flag(None, "real images (default: the teacher's data)")
    infer_steps: int = define_flag(4, "sampling steps", minimum=1, maximum=common.MAX_SAMPLER_STEPS)
    timesteps: Sequence[float] = define_flag((), "the t of each step, descending", maximum=1)
    sampler: str = define_flag("renoise", "the method", choices=("euler", "ab2", "renoise"))
    cfg: float = define_flag(1.25, "the guidance scale w to distil, or to sample with")

    batch_size: int = define_training_flag(
        6, "images per step", minimum=1, maximum=common.MAX_BATCH_SIZE
    )
    rank: int = define_training_flag(16, "the student's LoRA rank", minimum=1, maximum=MAX_RANK)
    critic_rank: int | None = define_training_flag(None, "(default: --rank)", maximum=MAX_RANK)
    layers: str = define_training_flag(".", "a regex for the names of the layers to adapt")
    convolutions: bool = define_training_flag(True, "adapt convolutions too", legacy_value=False)
    lr: float = define_training_flag(1e-4, "the student's learning rate")
    decay_from: int = define_training_flag(300, "step from which lr decays as 1/sqrt; 0 is never")
    ramp: int = define_training_flag(200, "steps over which w rises from 1", minimum=1)
    critic_lr: float = define_training_flag(8e-4, "the critic's learning rate")
    critic_updates: int = define_training_flag(2, "critic updates per step", minimum=1)
    head_start: int = define_training_flag(50, "critic updates before the student's first")
    beta1: float = define_training_flag(0.0, "Adam's beta1", maximum=0.999)
    beta2: float = define_training_flag(0.99, "Adam's beta2", maximum=0.9999)
    ema: float = define_training_flag(0.998, "decay of the student's saved EMA", maximum=1)
    predicts: str | None = define_training_flag(
        None, "the teacher's output (default: as stored)", choices=("velocity", "image", "noise")
    )
    frechet_weight: float = define_training_flag(0.0, "the RMS of the term for --data; try 3")
    dino: str = define_mutable_flag("small", "DINOv2 weights for that term", group="training")

    inputs: str = define_flag(
        "rollout", "the source of the student's x_t", choices=("rollout", "data"), group="ablations"
    )
    dm: str = define_flag(
        "phased",
        "DM's τ: above t_next, or anywhere",
        choices=("phased", "uniform"),
        group="ablations",
    )
    ca: str = define_flag(
        "cleaner",
        "CA's τ: below t, above t, or DM's",
        choices=("cleaner", "noisier", "coupled"),
        group="ablations",
    )
    normaliser: str = define_flag(
        "dmd2", "each term's denominator", choices=("dmd2", "anima", "none"), group="ablations"
    )
    step_aware: bool = define_flag(True, "the critic knows each image's step", group="ablations")
    mistake: str | None = define_flag(
        None,
        "a deliberate bug",
        choices=("no-dm", "flipped-sign", "small-critic"),
        group="ablations",
    )

    samples: str = define_mutable_flag("samples", "the directory for the final samples")
    num_samples: int = define_mutable_flag(
        1000, "their number", minimum=1, maximum=common.MAX_SAMPLES
    )
    sample: bool = define_mutable_flag(
        False, "do not train; sample, by default with the stored sampler", group="sampling"
    )
    lora: Sequence[str] = define_mutable_flag((), "adapters: PATH or PATH:SCALE", group="sampling")
    label: str | None = define_mutable_flag(None, "one class, by name or index", group="sampling")
    cfg_interval: Sequence[float] = define_mutable_flag(
        (), "LOW HIGH: apply CFG only where LOW < t < HIGH", maximum=1, group="sampling"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        message = f"--critic-rank ({self.critic_rank}) must be >= --rank ({self.rank})."
        check_condition((self.critic_rank or self.rank) >= self.rank, message)


PRESETS: dict[str, dict[str, Any]] = {
    "ddpm": {  # the default for a UNet teacher
        "cfg": 1.0,
        "batch_size": 4,
        "lr": 5e-5,
        "critic_lr": 4e-4,
        "critic_updates": 1,
        "head_start": 15,
    },
    "xl": {  # the default for pixeldit-xl
        "cfg": 1.5,
        "batch_size": 8,
        "rank": 64,
        "lr": 2e-5,
        "critic_lr": 1e-4,
        "decay_from": 1000,
    },
    "anima": {  # anima_lora's recipe, as its authors first described it
        "inputs": "data",
        "sampler": "euler",
        "dm": "uniform",
        "ca": "noisier",
        "normaliser": "anima",
        "step_aware": False,
        "cfg": 4.0,
        "ramp": 1000,
        "rank": 64,
        "layers": "attn[.]|blocks.*mlp",
        "ema": 0.0,
        "lr": 2e-5,
        "decay_from": 0,
        "critic_lr": 3e-5,
        "beta1": 0.9,
        "beta2": 0.999,
    },
}


# ---- The objective ----------------------------------------------------------------------------


class StudentPrediction(NamedTuple):
    x_hat: Tensor  # [B, ...]: the predicted images, detached
    y: Tensor  # [B]: their conditions' indices
    t: Tensor  # [B]: the timestep of the student's input
    t_next: Tensor  # [B]: the timestep of its next step, or 0 after the last


@dataclass
class Objective:
    """The gradient on x̂. Descent subtracts it, so x̂ moves toward the teacher's prediction and
    away from the critic's. With the opposite sign, training diverges or stays blurred."""

    config: Config
    teacher: Velocity
    critic: Velocity
    null: Tensor | None  # the empty condition's index; None disables CA
    max_tau: float = 0.98  # at τ=1, x_τ does not depend on x̂; a DDPM's x0 is inaccurate sooner

    def compute_gradient(
        self, prediction: StudentPrediction, w: Scalar
    ) -> tuple[Tensor, Tensor, Metrics]:
        """DM + (w - 1)·CA, the critic's loss from the same forward pass, and metrics."""
        x_tau, tau, v_critic, critic_loss = self.run_critic(prediction)
        with torch.no_grad():
            v_teacher = self.teacher(x_tau, tau, prediction.y)
            x0_teacher = predict_x0(x_tau, tau, v_teacher)
            x0_critic = predict_x0(x_tau, tau, v_critic)
            gradient = self.compute_dm_gradient(prediction.x_hat, x_tau, x0_teacher, x0_critic)
            if self.null is not None:
                gradient += (w - 1) * self.compute_ca_gradient(prediction)
            metrics = {  # 0 and 1 when the critic equals the teacher
                "dm_rel_gap": (x0_critic - x0_teacher).norm()
                / ((x_tau - x0_teacher).norm() + 1e-8),
                "dm_cos": F.cosine_similarity(v_teacher.flatten(), v_critic.flatten(), dim=0),
            }
        return gradient, critic_loss, metrics

    def run_critic(self, prediction: StudentPrediction) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """x_τ, τ, the critic's velocity there, and its loss: flow matching with x̂ as the data."""
        tau = self.sample_dm_timesteps(prediction)
        noise = torch.randn_like(prediction.x_hat)
        x_tau = add_noise(prediction.x_hat, tau, noise)
        v = self.critic(x_tau, tau, prediction.y)
        # In v, a network's error in ε is divided by 1 - τ, and its error in x0 by τ. The loss
        # undoes that, or one end of the range would dominate.
        if self.config.predicts == "noise":
            loss = F.mse_loss(x_tau + broadcast_timestep(1 - tau, v) * v, noise)
        else:
            knee = common.KNEE if self.config.predicts == "image" else 0
            loss = common.flow_loss(v, prediction.x_hat, noise, tau, knee)
        return x_tau, tau, v, loss

    def sample_dm_timesteps(self, prediction: StudentPrediction) -> Tensor:
        """τ > t_next: the next step sees x̂ only through that much noise. Matching an early step's
        fine detail as well would cost it its diversity."""
        _, _, t, t_next = prediction
        u = 0.05 + 0.95 * common.sample_stratified(len(t), t.device)
        # Unless the model outputs x0, x̂ keeps faint noise that only a low τ detects. Cubing u
        # concentrates the last step's τ there, unless it is the only step.
        if self.config.predicts != "image" and self.config.infer_steps > 1:
            u = torch.where(t_next == 0, u**3, u)
        return t_next + (self.max_tau - t_next).clamp(min=0) * u

    def sample_ca_timesteps(self, t: Tensor) -> Tensor:
        """τ < t. Above t, CA would keep amplifying what the earlier steps have already decided."""
        return t * (0.02 + 0.96 * torch.rand_like(t))

    def compute_dm_gradient(
        self, x_hat: Tensor, x_tau: Tensor, x0_teacher: Tensor, x0_critic: Tensor
    ) -> Tensor:
        return self.normalize(x0_critic - x0_teacher, x_hat - x0_teacher)

    def compute_ca_gradient(self, prediction: StudentPrediction) -> Tensor:
        x_hat, y, t, _ = prediction
        tau = self.sample_ca_timesteps(t)
        x_tau = add_noise(x_hat, tau, torch.randn_like(x_hat))
        velocities = common.predict_cond_and_uncond(self.teacher, x_tau, tau, y, self.null)
        x0_cond, x0_uncond = (predict_x0(x_tau, tau, v) for v in velocities)
        return self.normalize(x0_uncond - x0_cond, x_hat - x0_cond)

    def normalize(self, gradient: Tensor, residual: Tensor) -> Tensor:
        return normalize_dmd_gradient(gradient, residual)


class FrechetTerm(nn.Module):
    """The optional term for real images, a Fréchet loss (arXiv 2604.28190).

    Fit one Gaussian to the real images' DINOv2 features and one to the student's recent ones. The
    gradient of their Fréchet distance moves each feature f toward its image under the optimal
    transport map, μ_real + (f - μ)·T. Unlike a discriminator, this has nothing to learn, so it
    needs no large batch. FID is measured with Inception, which training never sees.
    """

    WINDOW = 800  # generated images in the moving moments
    REFIT_INTERVAL = 10  # steps between updates of T
    REAL_IMAGE_COUNT = 4000
    RIDGE = 0.01  # of the mean variance, added to both covariances
    GRID_SIZE = 6  # DINOv2 sees 84 x 84 pixels

    def __init__(self, dino: common.Weights, precision: torch.dtype) -> None:
        super().__init__()
        self.dino = dino
        self.precision = precision
        width = 2 * len(dino["layernorm.weight"])
        self.real_mean = nn.Buffer(torch.zeros(width))
        self.real_covariance = nn.Buffer(torch.zeros(width, width))
        self.mean = nn.Buffer(torch.zeros(width))  # of f - μ_real, as is the second moment
        self.second_moment = nn.Buffer(torch.zeros(width, width))
        self.transport = nn.Buffer(torch.eye(width))

    def extract_features(self, images: Tensor) -> Tensor:
        with common.autocast(images.device, self.precision):
            tokens = common.run_dinov2(self.dino, images.expand(-1, 3, -1, -1), self.GRID_SIZE)
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).float()

    @torch.no_grad()
    def fit_real_images(self, images: common.TrainingSet, channels: int = 3) -> None:
        batch_count = math.ceil(min(self.REAL_IMAGE_COUNT, 4 * len(images.labels)) / 50)
        batches = (images.batch(50, 0, index, lookahead=0)[0] for index in range(batch_count))
        x0s = (common.normalize_pixels(pixels, self.mean.device) for pixels in batches)
        features = torch.cat([self.extract_features(x0[:, :channels]) for x0 in x0s])
        self.real_mean.copy_(features.mean(0))
        self.real_covariance.copy_(features.T.cov())
        self.second_moment.copy_(self.real_covariance)

    def refit_transport(self) -> None:
        """T = L·(Lᵀ·Σ·L)^(-1/2)·Lᵀ, where L·Lᵀ = Σ_real and Σ is the student's covariance."""
        device = "cpu" if self.mean.is_mps else self.mean.device  # MPS has no float64
        real = self.real_covariance.to(device).double()
        generated = (self.second_moment - self.mean.outer(self.mean)).to(device).double()
        ridge = (self.RIDGE * real.diagonal().mean() + 1e-8) * torch.eye(len(real), device=device)
        root = torch.linalg.cholesky(real + ridge)
        values, vectors = torch.linalg.eigh(root.T @ (generated + ridge) @ root)
        basis = root @ vectors
        self.transport.copy_((basis * values.rsqrt() @ basis.T).float())

    def compute_gradient(self, x_hat: Tensor) -> Tensor:
        """The gradient on x̂, scaled to unit RMS. This also adds x̂ to the moving moments."""
        x_hat = x_hat.detach().requires_grad_()
        features = self.extract_features(x_hat) - self.real_mean
        f = features.detach()
        (gradient,) = torch.autograd.grad(features, x_hat, f - (f - self.mean) @ self.transport)
        rate = min(len(f) / self.WINDOW, 0.5)
        self.mean.lerp_(f.mean(0), rate)
        self.second_moment.lerp_(f.T @ f / len(f), rate)
        return gradient / (gradient.square().mean().sqrt() + 1e-12)


# ---- Training ---------------------------------------------------------------------------------

type Conditions = Tensor | Mapping[str, Tensor]  # labels, or text embeddings with their masks


class Prompts(NamedTuple):
    """What the student is trained to generate."""

    conditions: Conditions  # [N, ...]
    null: Conditions | None  # the empty condition, or None for a teacher without guidance
    shape: Sequence[int]  # of one image or latent
    images: common.TrainingSet | None = None  # real images, whose labels index `conditions`

    def get_count(self) -> int:
        """N. Training refers to a condition by its index, and to `null` by the index N."""
        return len(list_tensors(self.conditions)[0])

    def select_conditions(self, y: Tensor) -> Conditions:
        def select_rows(table: Tensor, null: Any) -> Tensor:
            rows = table[y.clamp(max=len(table) - 1).to(table.device)].to(y.device)
            if null is None:
                return rows
            return torch.where(broadcast_timestep(y == len(table), rows), null.to(rows), rows)

        if isinstance(self.conditions, Tensor):
            return select_rows(self.conditions, self.null)
        nulls = self.null if isinstance(self.null, Mapping) else {}
        return {key: select_rows(table, nulls.get(key)) for key, table in self.conditions.items()}

    def move_labels(self, device: torch.device) -> Prompts:
        """Class labels go to `device`. Text embeddings may not fit, and stay where they are."""
        if not isinstance(self.conditions, Tensor) or self.conditions.ndim > 1:
            return self
        null = self.null.to(device) if isinstance(self.null, Tensor) else None
        return self._replace(conditions=self.conditions.to(device), null=null)


class Rollout(nn.Module):
    """The student's own sampling trajectories ("backward simulation"), pipelined.

    The rows of the batch are at different sampler steps. The student's output for a row, detached,
    becomes that row's next input, and a finished row restarts from noise. So the student trains on
    the inputs that it meets when sampling, and no forward pass is spent on producing them.
    """

    def __init__(self, sampler: Sampler, prompts: Prompts, batch_size: int) -> None:
        super().__init__()
        self.sampler = sampler
        self.prompts = prompts
        self.step_count = sampler.steps
        self.timesteps = nn.Buffer(torch.tensor(sampler.get_timesteps()), persistent=False)
        self.step_index = nn.Buffer(torch.arange(batch_size) % sampler.steps)
        self.x_t = nn.Buffer(torch.zeros(batch_size, *prompts.shape))
        self.v_previous = nn.Buffer(torch.zeros(batch_size, *prompts.shape))  # for ab2
        self.y = nn.Buffer(torch.zeros(batch_size, dtype=torch.long))
        self.step_means = nn.Buffer(torch.zeros(sampler.steps))

    def get_inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """x_t, y, t and t_next."""
        t = self.timesteps[self.step_index]
        return self.x_t, self.y, t, self.timesteps[self.step_index + 1]

    @torch.no_grad()
    def advance(self, v: Tensor) -> None:
        x_t, y, t, t_next = self.get_inputs()
        t, t_next, step_index = (broadcast_timestep(z, v) for z in (t, t_next, self.step_index))
        noise = torch.randn_like(x_t)
        v_previous = torch.where(step_index == 0, v, self.v_previous)
        x_next = self.sampler.take_step(x_t, v, v_previous, t, t_next, noise)
        self.v_previous.copy_(v)
        self.x_t.copy_(torch.where(t_next == 0, self.sampler.get_noise_scale() * noise, x_next))
        self.step_index.add_(1).remainder_(self.sampler.steps)
        new_y = torch.randint_like(y, self.prompts.get_count())
        self.y.copy_(torch.where(self.step_index == 0, new_y, y))

    def measure_steps(self, x_hat: Tensor) -> Metrics:
        """The latest mean pixel of x̂ at each sampler step. These should not drift apart."""
        means = x_hat.flatten(1).mean(1)
        self.step_means.scatter_reduce_(0, self.step_index, means, "mean", include_self=False)
        latest = self.step_means[: self.step_count].clone()
        return {f"mean_{number}": mean for number, mean in enumerate(latest, 1)}


class Trainer:
    """`velocity` calls `teacher`. Train inside `with trainer.backbone:`."""

    def __init__(
        self,
        config: Config,
        teacher: nn.Module,
        velocity: Velocity,
        prompts: Prompts,
        sampler: Sampler,
    ) -> None:
        self.config = config
        self.velocity = velocity
        self.prompts = prompts
        device = next(teacher.parameters()).device
        precision = common.select_precision(
            config.precision, device, common.count_parameters(teacher)
        )
        common.set_seed(config.seed)
        self.rollout = create_rollout(config, sampler, prompts).to(device)
        self.student, self.critic = create_loras(config, teacher, self.rollout.step_count)
        self.ema = common.EMA(self.student, config.ema)
        self.backbone = Backbone(
            teacher, student=self.student, critic=self.critic, ema=self.ema.module
        )
        betas = (config.beta1, config.beta2)
        self.student_optimizer = common.Optimizer(self.student, precision, betas)
        self.critic_optimizer = common.Optimizer(self.critic, precision, betas)
        self.objective = select_objective(config)(
            config,
            teacher=partial(self.predict, None),
            critic=partial(self.predict, "critic"),
            null=None if config.cfg == 1 else torch.tensor(prompts.get_count(), device=device),
            # A student that starts lower, as a DDPM's does, is not scored far above its start.
            max_tau=0.98 if sampler.get_timesteps()[0] > 0.92 else 0.92,
        )
        self.state = {
            "student": self.student,
            "critic": self.critic,
            "ema": self.ema,
            "student_adam": self.student_optimizer,
            "critic_adam": self.critic_optimizer,
        }
        self.local_state: dict[str, nn.Module] = {"rollout": self.rollout}  # of each process
        self.frechet = None
        if prompts.images and config.frechet_weight:
            dino = common.load_dinov2(config.dino, device)
            self.frechet = FrechetTerm(dino, precision).to(device)
            self.local_state["frechet"] = self.frechet
        self.update: Callable[..., Metrics] = self.update_weights
        if config.inputs == "rollout":
            self.update = common.capture_cuda_graph(self.update_weights, teacher)

    def predict(self, adapter: str | None, x_t: Tensor, t: Tensor, y: Tensor) -> Tensor:
        with self.backbone.enable_adapter(adapter):
            return self.velocity(x_t, t, self.prompts.select_conditions(y)).float()

    def run_student(self) -> tuple[Tensor, Tensor, StudentPrediction]:
        """v and x̂ for the rollout's current inputs, and a detached x̂ with its context."""
        x_t, y, t, t_next = self.rollout.get_inputs()
        self.critic.set_step_index(self.rollout.step_index)
        v = self.predict("student", x_t, t, y)
        x_hat = predict_x0(x_t, t, v)
        return v, x_hat, StudentPrediction(x_hat.detach(), y, t, t_next)

    def update_critic(self, loss: Tensor) -> None:
        with self.backbone.enable_adapter("critic"):  # checkpointing reruns forward in backward
            self.critic_optimizer.backward(loss)
        self.critic_optimizer.step(self.config.critic_lr)

    def update_weights(self, lr: Scalar, w: Scalar) -> Metrics:
        v, x_hat, prediction = self.run_student()
        gradient, critic_loss, metrics = self.objective.compute_gradient(prediction, w)
        if self.frechet:
            gradient += self.config.frechet_weight * self.frechet.compute_gradient(x_hat)
        # `gradient` is a constant, so this surrogate's derivative in x̂ is `gradient` / numel.
        with self.backbone.enable_adapter("student"):
            self.student_optimizer.backward((gradient * x_hat).mean())
        self.student_optimizer.step(lr)

        self.update_critic(critic_loss)
        for _ in range(self.config.critic_updates - 1):  # the critic tracks a moving distribution
            *_, critic_loss = self.objective.run_critic(prediction)
            self.update_critic(critic_loss)
        metrics["critic_loss"] = critic_loss.detach()
        metrics |= self.rollout.measure_steps(prediction.x_hat)
        self.rollout.advance(v)
        return metrics

    def train_step(self, step: int) -> Metrics:
        config = self.config
        if self.frechet and step % self.frechet.REFIT_INTERVAL == 0:
            self.frechet.refit_transport()
        # Only the student's rate decays. At a constant rate, its quality oscillates.
        lr = common.get_learning_rate(config.lr, step, warmup=0, decay_from=config.decay_from)
        w = 1 + (config.cfg - 1) * min(1, step / config.ramp)
        metrics = self.update(lr, w)
        self.ema.update(self.student, step)
        return metrics

    def warm_up(self, critic_updates: int) -> None:
        """Fill the pipeline. A LoRA starts at 0, so the critic equals the teacher and the DM
        gradient is 0: train the critic alone for `critic_updates` updates first."""
        common.set_seed(self.config.seed, 0, common.get_rank())
        if self.frechet and self.prompts.images:
            self.frechet.fit_real_images(self.prompts.images, self.prompts.shape[0])
        for index in range(-self.rollout.step_count, critic_updates):
            with torch.no_grad():
                v, _, prediction = self.run_student()
            if index >= 0:
                *_, loss = self.objective.run_critic(prediction)
                self.update_critic(loss)
            self.rollout.advance(v)


def distil(
    teacher: nn.Module,
    prompts: Prompts,
    config: Config,
    shift: float = 1.0,
    *,
    schedule: common.NoiseSchedule | None = None,
    velocity: Velocity | None = None,
    name: str = "dmd2",
    preview: Callable[[Sampler], Iterable[Image]] | None = None,
    export: Callable[[Path, LoRA], None] | None = None,
) -> tuple[LoRA, Path]:
    """Train a few-step LoRA for `teacher`, and return it with the run's directory.

    `velocity(x_t, t, condition)` calls the teacher, if its own `forward` has another signature.
    `shift` spaces the student's timesteps as in `Sampler`; for a DDPM, give its `schedule` instead.
    `preview` is called while `teacher` acts as the student, and `export` writes merged weights.
    """
    schedule = teacher.schedule if isinstance(teacher, common.DiffusionModel) else schedule
    config, sampler = resolve_config(config, prompts, shift, schedule)
    prompts = prompts.move_labels(next(teacher.parameters()).device)
    inputs = hash_inputs(config, teacher, prompts) | {"shift": str(shift)}
    images = prompts.images if config.inputs == "data" else None
    unused_flags = find_unused_flags(config, bool(prompts.images or config.data))
    common.reject_flags(config, unused_flags)
    run = common.Run(config, name, inputs, images, unused_flags)
    velocity = velocity or teacher
    if config.compile and not isinstance(teacher, common.DiffusionModel):
        velocity = torch.compile(velocity, dynamic=False)
    trainer = Trainer(run.config, teacher, velocity, prompts, sampler)
    lora = trainer.ema.module
    lora.metadata = AdapterMetadata(
        config.teacher, inputs["teacher_fingerprint"], sampler, schedule
    )
    lora.is_unet = hasattr(teacher, "down_blocks")

    with trainer.backbone, run.open(trainer.state, trainer.local_state):
        if not run.has_local_state:
            trainer.warm_up(config.head_start if run.step == 0 else 0)
        for step in range(run.step + 1, config.steps + 1):
            common.set_seed(config.seed, step, common.get_rank())
            run.log(step, trainer.train_step(step))
            if preview and run.is_preview_due():
                with trainer.backbone.enable_adapter("ema"):
                    run.save_preview(preview(sampler))
            if export and run.is_export_due():
                export(run.weights_path, lora)
            if run.is_checkpoint_due():
                save_adapter(run.directory, lora)
                run.save_checkpoint()
        save_adapter(run.directory, lora)
    return lora, run.directory


def resolve_config(
    config: Config, prompts: Prompts, shift: float, schedule: common.NoiseSchedule | None
) -> tuple[Config, Sampler]:
    """`config` with the values that follow from the teacher, and the student's sampler."""
    is_derived = config.timesteps and not common.is_flag_set(config, "infer_steps")
    steps = len(config.timesteps) if is_derived else config.infer_steps
    sampler = Sampler(config.sampler, steps, shift=shift)
    sampler = common.configure_sampler(sampler, schedule, steps=steps, timesteps=config.timesteps)
    config = replace(config, infer_steps=steps, critic_rank=config.critic_rank or config.rank)
    if schedule and not config.predicts:
        outputs = {"epsilon": "noise", "sample": "image", "v_prediction": "velocity"}
        config.predicts = outputs[schedule.prediction_type]
    if prompts.null is None:
        common.reject_flags(config, {"ca": "for a teacher without guidance"})
        is_cfg_valid = config.cfg == 1 or not common.is_flag_set(config, "cfg")
        check_condition(
            is_cfg_valid, f"--cfg ({config.cfg}) must be 1 for an unconditional teacher."
        )
        config.cfg = 1.0
    check_condition(prompts.images or config.inputs != "data", "--inputs data needs --data.")
    has_no_term = config.mistake == "no-dm" and (config.cfg == 1 or config.ca == "coupled")
    check_condition(not has_no_term, "--mistake no-dm leaves nothing to train without a CA term.")
    return config, sampler


def hash_inputs(config: Config, teacher: nn.Module, prompts: Prompts) -> dict[str, str]:
    """Hashes of the teacher, the conditions and the real images, which identify a run."""
    tensors = [*list_tensors(prompts.conditions), *list_tensors(prompts.null)]
    real_images = "none"
    if prompts.images and config.frechet_weight:
        dino = common.load_dinov2(config.dino, torch.device("cpu"))
        real_images = f"{prompts.images.fingerprint} with DINOv2 {common.hash_weights(dino)}"
    return {
        "teacher_fingerprint": common.hash_weights(teacher.state_dict()),
        "prompts": common.hash_tensors([*tensors, torch.tensor(prompts.shape)]),
        "images": "none",  # `Run` replaces it for --inputs data
        "real_images": real_images,
    }


def list_tensors(conditions: Conditions | None) -> list[Tensor]:
    if isinstance(conditions, Mapping):
        return [conditions[key] for key in sorted(conditions)]
    return [] if conditions is None else [conditions]


# ---- LoRA -------------------------------------------------------------------------------------

type Layer = nn.Linear | nn.Conv2d


class LoRABranch(nn.Module):
    """The low-rank update B·A of one layer's weight. B starts at 0, so the update does too."""

    def __init__(self, layer: Layer, rank: int, step_count: int) -> None:
        super().__init__()
        out_channels, in_channels, *kernel = layer.weight.shape
        self.A = nn.Parameter(torch.empty(rank, in_channels, *kernel))
        self.B = nn.Parameter(torch.zeros(out_channels, rank, *(1 for _ in kernel)))
        nn.init.kaiming_uniform_(self.A, a=math.sqrt(5))
        # The critic must know which sampler step produced an image. If it models only their
        # mixture, early steps can drift bright while late ones drift dark. So it has a bias
        # for each step.
        self.bias = nn.Parameter(torch.zeros(step_count, rank)) if step_count else None
        self.step_one_hot = torch.empty(0)  # [B, step_count]

    def forward(self, layer: Layer, x: Tensor) -> Tensor:
        """layer(x) + B·A·x. A and B are stored in fp32, and multiply in the layer's precision."""
        bias = None
        if self.bias is not None and len(x) == len(self.step_one_hot):
            bias = self.step_one_hot @ self.bias
        if isinstance(layer, nn.Conv2d):
            output = layer(x)
            hidden = layer._conv_forward(x.to(output.dtype), self.A.to(output.dtype), None)
            if bias is not None:
                hidden = hidden + bias[:, :, None, None].to(hidden.dtype)
            return output + F.conv2d(hidden, self.B.to(output.dtype))
        rows = x.flatten(0, -2)
        output = layer(rows)
        hidden = F.linear(rows.to(output.dtype), self.A.to(output.dtype))
        if bias is not None:
            hidden = (hidden.unflatten(0, (len(x), -1)) + bias[:, None].to(hidden.dtype)).flatten(
                0, 1
            )
        return output.addmm_(hidden, self.B.to(output.dtype).T).view(*x.shape[:-1], -1)


class AdapterMetadata(NamedTuple):
    """What an adapter's files record about its training."""

    teacher: str | None
    teacher_fingerprint: str
    sampler: Sampler
    schedule: common.NoiseSchedule | None


class LoRA(nn.Module):
    """One adapter: a branch for each of `layers`. It holds none of their weights."""

    def __init__(self, layers: Mapping[str, Layer], rank: int, step_count: int = 0) -> None:
        super().__init__()
        self.names = list(layers)
        self.step_count = step_count
        self.branches = nn.ModuleList(LoRABranch(layers[name], rank, step_count) for name in layers)
        self.metadata: AdapterMetadata | None = None
        self.is_unet = False  # diffusers' keys start with "unet." or "transformer."

    def get_branches(self) -> dict[str, Any]:
        return dict(zip(self.names, self.branches, strict=True))

    def set_step_index(self, step_index: Tensor) -> None:
        one_hot = (
            step_index[:, None] == torch.arange(self.step_count, device=step_index.device)
        ).float()
        for branch in self.branches:
            branch.step_one_hot = one_hot


class LoRALayer(nn.Module):
    """A frozen layer with several adapters, of which at most one is active."""

    def __init__(self, base_layer: Layer, adapters: Mapping[str, LoRABranch]) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.adapters = nn.ModuleDict(adapters)
        self.active_adapter: str | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.active_adapter is None:
            return self.base_layer(x)
        return self.adapters[self.active_adapter](self.base_layer, x)

    def __getattr__(self, name: str) -> Any:
        """A model may read attributes of its layers, such as `weight.dtype`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("base_layer"), name)


class Backbone:
    """Inside a `with` block, `module` is frozen and its adapted layers are `LoRALayer`s."""

    def __init__(self, module: nn.Module, **loras: LoRA) -> None:
        self.module = module
        self.layers: dict[nn.Module, LoRALayer] = {}
        branches = {key: lora.get_branches() for key, lora in loras.items()}
        for name in next(iter(branches.values())):
            layer: Any = module.get_submodule(name)
            self.layers[layer] = LoRALayer(layer, {key: branches[key][name] for key in loras})

    def __enter__(self) -> Backbone:
        with ExitStack() as stack:
            for parameter in self.module.parameters():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
            for name, submodule in list(self.module.named_modules(remove_duplicate=False)):
                stack.callback(setattr, submodule, "training", submodule.training)
                submodule.training = False
                if submodule in self.layers:
                    stack.callback(self.module.set_submodule, name, submodule)
                    self.module.set_submodule(name, self.layers[submodule])
            self.restore = stack.pop_all().close
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore()

    @contextmanager
    def enable_adapter(self, name: str | None) -> Iterator[None]:
        """With None, and outside this block, the backbone is the teacher."""
        try:
            for layer in self.layers.values():
                layer.active_adapter = name
            yield
        finally:
            for layer in self.layers.values():
                layer.active_adapter = None


def create_loras(config: Config, teacher: nn.Module, step_count: int) -> tuple[LoRA, LoRA]:
    """The student's and the critic's."""
    with common.wrap_read_errors(f"--layers {config.layers}", "a regular expression"):
        pattern = re.compile(config.layers)
    owner_counts = Counter[Tensor](p for m in teacher.modules() for p in m.parameters(False))
    layers = {
        name: layer
        for name, layer in common.find_wide_layers(teacher).items()
        if pattern.search(name) and (config.convolutions or isinstance(layer, nn.Linear))
        if owner_counts[layer.weight] <= 1  # merging into a tied weight would change other layers
    }
    check_condition(layers, f"--layers {config.layers} matches no layer wider than 16 channels.")
    critic_rank = 1 if config.mistake == "small-critic" else config.critic_rank or config.rank
    student = LoRA(layers, config.rank)
    critic = LoRA(layers, critic_rank, step_count if config.step_aware else 0)
    fraction = sum(layer.weight.numel() for layer in layers.values()) / common.count_parameters(
        teacher
    )
    common.log_message(
        f"The LoRA has {common.count_parameters(student):,} parameters, and adapts {len(layers)} "
        f"layers that hold {fraction:.1%} of the teacher's weights."
    )
    device = next(teacher.parameters()).device
    return student.to(device), critic.to(device)


def add_update(weight: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor:
    """W + scale·B·A, computed in fp32."""
    update = b.detach().flatten(1).to(weight.device) @ a.detach().flatten(1).to(weight.device)
    return (weight + scale * update.view(weight.shape)).to(weight.dtype)


def merge_lora(model: nn.Module, lora: LoRA | common.AdapterFile, scale: float = 1.0) -> None:
    """Add `lora` to `model`'s weights. Afterwards it is an ordinary model, and no slower."""
    if isinstance(lora, LoRA):
        factors: Any = {name: (b.A, b.B, 1.0) for name, b in lora.get_branches().items()}
    else:
        factors = lora.match_layers(model)
    for name, (a, b, file_scale) in factors.items():
        weight = model.get_parameter(f"{name}.weight").data
        weight.copy_(add_update(weight, a, b, scale * file_scale))


def save_adapter(directory: Path, lora: LoRA, **metadata: Any) -> None:
    """Write `lora` for PEFT, diffusers and kohya, with a diffusers scheduler for its sampler."""
    if not common.is_main_process():
        return
    directory = Path(directory)
    if lora.metadata:
        teacher, fingerprint, sampler, schedule = lora.metadata
        source = teacher and common.resolve_model_source(teacher)
        metadata = {
            "teacher": common.encode_stored_path(source, directory / "adapter_model.safetensors"),
            "teacher_fingerprint": fingerprint,
            "sampler": asdict(sampler),
        } | metadata
        common.write_scheduler(directory, sampler.method, sampler.get_timesteps()[:-1], schedule)
    factors = {name: (branch.A, branch.B) for name, branch in lora.get_branches().items()}
    common.write_adapter(directory, factors, metadata, "unet" if lora.is_unet else "transformer")


# ---- Ablations: the default recipe uses none of this ------------------------------------------


def select_objective(config: Config) -> type[Objective]:
    switches = (config.dm, config.ca, config.normaliser, config.mistake)
    return Objective if switches == ("phased", "cleaner", "dmd2", None) else AblatedObjective


class AblatedObjective(Objective):
    """`Objective`, with the alternatives that docs/dmd2.md describes."""

    def compute_gradient(
        self, prediction: StudentPrediction, w: Scalar
    ) -> tuple[Tensor, Tensor, Metrics]:
        objective = self
        if self.config.ca == "coupled" and self.null is not None:  # the original DMD2
            objective = replace(self, teacher=partial(self.predict_guided, w), null=None)
        gradient, critic_loss, metrics = Objective.compute_gradient(objective, prediction, w)
        if self.config.mistake == "flipped-sign":
            gradient = -gradient
        return gradient, critic_loss, metrics

    def predict_guided(self, w: Scalar, x_t: Tensor, t: Tensor, y: Tensor) -> Tensor:
        cond, uncond = common.predict_cond_and_uncond(self.teacher, x_t, t, y, self.null)
        return uncond + w * (cond - uncond)

    def sample_dm_timesteps(self, prediction: StudentPrediction) -> Tensor:
        if self.config.dm == "uniform":
            return torch.rand_like(prediction.t)
        return super().sample_dm_timesteps(prediction)

    def sample_ca_timesteps(self, t: Tensor) -> Tensor:
        if self.config.ca == "noisier":
            return t + (1 - t) * torch.rand_like(t)
        return super().sample_ca_timesteps(t)

    def compute_dm_gradient(
        self, x_hat: Tensor, x_tau: Tensor, x0_teacher: Tensor, x0_critic: Tensor
    ) -> Tensor:
        if self.config.mistake == "no-dm":
            return torch.zeros_like(x_hat)
        if self.config.normaliser == "anima":
            return normalize_dmd_gradient(x0_critic - x0_teacher, x_tau - x0_teacher, minimum=0.05)
        return super().compute_dm_gradient(x_hat, x_tau, x0_teacher, x0_critic)

    def compute_ca_gradient(self, prediction: StudentPrediction) -> Tensor:
        gradient = super().compute_ca_gradient(prediction)
        if self.config.ca == "noisier":  # near t=1, the range (t, 1) is pure noise
            return torch.where(broadcast_timestep(prediction.t, gradient) <= 0.95, gradient, 0)
        return gradient

    def normalize(self, gradient: Tensor, residual: Tensor) -> Tensor:
        if self.config.normaliser == "dmd2":
            return super().normalize(gradient, residual)
        return gradient


def create_rollout(config: Config, sampler: Sampler, prompts: Prompts) -> Rollout:
    rollout_class = NoisedData if config.inputs == "data" else Rollout
    return rollout_class(sampler, prompts, config.batch_size)


class NoisedData(Rollout):
    """Real images at any timestep, in place of the student's own trajectories."""

    def __init__(self, sampler: Sampler, prompts: Prompts, batch_size: int) -> None:
        super().__init__(sampler, prompts, batch_size)
        self.step_count = 1
        self.step_index.zero_()

    def get_inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        assert self.prompts.images
        seed = int(torch.randint(2**31, ()))
        pixels, labels = self.prompts.images.batch(len(self.y), seed, step=0, lookahead=0)
        x0 = common.normalize_pixels(pixels, self.y.device)[:, : self.x_t.shape[1]]
        y = labels.clamp(max=self.prompts.get_count() - 1).to(x0.device, non_blocking=True)
        t = self.timesteps[0] * (1 - torch.rand(len(x0), device=x0.device))
        t_next = torch.where(self.timesteps < t[:, None], self.timesteps, 0).amax(1)
        return add_noise(x0, t, torch.randn_like(x0)), y, t, t_next

    def advance(self, v: Tensor) -> None:
        pass


# ---- The command ------------------------------------------------------------------------------


def load_teacher(config: Config, source: str) -> common.DiffusionModel:
    model = common.prepare_model(common.load_image_model(source), config)
    if config.data is not None:
        model.card = replace(model.card, data=common.open_data(config.data).name)
    return model


def create_class_prompts(config: Config, model: common.DiffusionModel) -> Prompts:
    class_count = model.arch.classes
    is_conditional = isinstance(model, common.PixelDiT)
    images = None
    if config.inputs == "data" or (config.data and config.frechet_weight):
        check_condition(model.card.data, "--inputs data needs --data: this teacher names none.")
        images = common.TrainingSet(common.open_data(model.card.data), model.card.size)
        common.log_message(images.describe())
    if images and is_conditional and config.inputs == "data":
        message = f"--data has {images.class_count} classes, and the teacher {class_count}."
        check_condition(images.class_count == class_count, message)
    null = torch.tensor(class_count) if is_conditional else None
    shape = (model.channels, model.card.size, model.card.size)
    return Prompts(torch.arange(class_count), null, shape, images)


def apply_teacher_defaults(config: Config, model: common.DiffusionModel) -> Config:
    if config.teacher == "pixeldit-xl":
        config = common.apply_defaults(config, PRESETS["xl"])
    if isinstance(model, common.PixelDiT):
        return replace(config, predicts=config.predicts or model.arch.predicts)
    return common.apply_defaults(config, PRESETS["ddpm"])


def train(config: Config) -> Path:
    source = config.teacher or "shapes"
    name = f"dmd2-{Path(source).stem}"
    if config.out and Path(config.out, "config.json").exists():
        stored = common.read_json(Path(config.out, "config.json"))
        source = common.find_model_version(source, stored.get("teacher_fingerprint"))
    model = load_teacher(config, source)
    config = apply_teacher_defaults(replace(config, teacher=source), model)
    prompts = create_class_prompts(config, model)

    def generate_preview(sampler: Sampler) -> list[Image]:
        return list(common.generate_images(model, sampler, range(20), config.seed))

    def export(path: Path, lora: LoRA) -> None:
        branches = {f"{name}.weight": branch for name, branch in lora.get_branches().items()}

        def merge_tensor(key: str, weight: Tensor) -> Tensor:
            return (
                add_update(weight, branches[key].A, branches[key].B) if key in branches else weight
            )

        assert lora.metadata
        common.save_model(
            path, model, replace(model.card, sampler=lora.metadata.sampler), merge_tensor
        )

    shift = model.card.sampler.shift
    lora, directory = distil(
        model, prompts, config, shift, name=name, preview=generate_preview, export=export
    )
    export(directory / "model.safetensors", lora)
    assert lora.metadata
    student_sampler = lora.metadata.sampler
    save_comparison(directory / "comparison.png", model, lora, student_sampler, generate_preview)
    merge_lora(model, lora)
    write_samples(config, model, student_sampler)
    if model.schedule and student_sampler.method == "renoise":
        usage = common.format_diffusers_usage(source, directory)
        common.log_message(f"To sample the student with diffusers:\n\n{usage}")
    return directory


def save_comparison(
    path: Path,
    model: common.DiffusionModel,
    lora: LoRA,
    student_sampler: Sampler,
    generate: Callable[[Sampler], list[Image]],
) -> None:
    if not common.is_main_process():
        return
    steps = student_sampler.steps
    teacher_sampler = common.configure_sampler(model.card.sampler, model.schedule, steps=28)
    few_step_sampler = replace(teacher_sampler, steps=steps)
    if student_sampler.timesteps:
        few_step_sampler = replace(student_sampler, method="euler", cfg=teacher_sampler.cfg)
    panels = {
        "Teacher, 28 steps": generate(teacher_sampler),
        f"Teacher, {steps} steps, not distilled": generate(few_step_sampler),
    }
    with Backbone(model, student=lora) as backbone, backbone.enable_adapter("student"):
        panels[f"Student, {steps} steps"] = generate(student_sampler)
    common.save_image_grid(path, panels)
    common.log_message(f"Compare the teacher and the student in {path}")


def generate_samples(config: Config) -> None:
    """No distillation code runs here: merge any adapters, then call the ordinary sampler."""
    adapters = [read_scaled_adapter(argument) for argument in config.lora]
    distilled = next((adapter for adapter, _ in adapters if "sampler" in adapter.metadata), None)
    source = config.teacher or "shapes"
    if distilled:
        stored_source = common.decode_stored_path(distilled.metadata.get("teacher"), distilled.path)
        source = config.teacher or stored_source or source
        source = common.find_model_version(source, distilled.metadata.get("teacher_fingerprint"))
    model = load_teacher(config, source)
    fingerprint = common.hash_weights(model.state_dict()) if distilled else None
    for adapter, scale in adapters:
        is_same = adapter.metadata.get("teacher_fingerprint", fingerprint) == fingerprint
        message = f"{adapter.path} was trained on other weights than {source}; set --teacher."
        check_condition(is_same, message)
        merge_lora(model, adapter, scale)

    flags = {name: getattr(config, name) for name in config.given_flags}
    sampler = common.configure_sampler(
        Sampler(**distilled.metadata["sampler"]) if distilled else model.card.sampler,
        model.schedule,
        method=flags.get("sampler"),
        steps=flags.get("infer_steps"),
        cfg=flags.get("cfg"),
        interval=config.cfg_interval,
        timesteps=config.timesteps,
    )
    write_samples(config, model, sampler)


def read_scaled_adapter(argument: str) -> tuple[common.AdapterFile, float]:
    """PATH or PATH:SCALE, where PATH is an adapter's directory or file."""
    match = re.fullmatch(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)", argument)
    if match:
        return common.read_adapter(Path(match[1])), float(match[2])
    return common.read_adapter(Path(argument)), 1.0


def write_samples(config: Config, model: common.DiffusionModel, sampler: Sampler) -> None:
    label = (
        None if config.label is None else common.parse_label(config.label, model.card.class_names)
    )
    indices = range(common.get_rank(), config.num_samples, common.get_world_size())
    images = common.generate_images(model, sampler, indices, config.seed, label)
    metadata = asdict(replace(model.card, sampler=sampler)) | {"seed": config.seed, "label": label}
    common.write_samples(Path(config.samples).resolve(), images, config.num_samples, metadata)
    reference = "" if model.card.data else " REAL_IMAGES"
    command = f"python fid.py {shlex.quote(config.samples)}{reference}"
    common.log_message(f"Wrote {config.num_samples} samples. Score them with: {command}")


def find_unused_flags(config: Config, has_images: bool) -> dict[str, str]:
    """The flags that this command would ignore, each with the reason."""
    if config.sample:
        return dict.fromkeys(
            common.get_flag_names(config, "training", "ablations"), "with --sample"
        )
    unused_flags = dict.fromkeys(common.get_flag_names(config, "sampling"), "without --sample")
    if not has_images:
        unused_flags |= dict.fromkeys(["frechet_weight", "dino"], "without --data")
    elif not config.frechet_weight:
        unused_flags["dino"] = "without --frechet-weight"
    if config.cfg == 1:
        unused_flags |= dict.fromkeys(["ramp", "ca"], "with --cfg 1")
    if config.mistake == "small-critic":
        unused_flags["critic_rank"] = "with --mistake small-critic"
    return unused_flags


def train_or_sample(config: Config) -> None:
    has_images = bool(config.data) or config.inputs == "data"
    common.reject_flags(config, find_unused_flags(config, has_images))
    common.select_device(config.device)
    directory = Path(config.samples).resolve()
    common.check_samples_directory(directory)
    data_path = config.data if config.data not in common.BUILT_IN_DATA else None
    for path in (config.out or "runs", data_path or "."):
        message = f"--samples ({config.samples}) is replaced as a whole, so it cannot hold {path}."
        check_condition(not Path(path).resolve().is_relative_to(directory), message)
    if config.sample:
        generate_samples(config)
    else:
        train(config)


def main() -> None:
    common.run_command(Config, train_or_sample, __doc__, PRESETS)


if __name__ == "__main__":
    main()
