"""Train a PixelDiT teacher faster by aligning it to itself (self-representation alignment, SRA).

A diffusion model's features describe an image better in later blocks than in early ones, and
better at low noise than at high. SRA (Jiang et al., github.com/vvvvvjdy/SRA) uses them in place of
REPA's frozen network: an early block must predict a later block's features, which a target copy of
the model computes from a less noisy input.

    loss = |v(x_t, t, y) - (ε - x0)|²  +  λ·distance(project(early(x_t)), target_later(x_{t-δ}))

    python sra.py --variant ema       the target model is the EMA
    python sra.py --variant staged    it is a snapshot, refreshed every --refresh steps
    python sra.py --variant hybrid    as ema, from an earlier block; REPA's block aligns to DINOv2

Judge a run by its step-*.png: the target moves, so `sra` need not fall. `norm` and `ema_norm` are
the norms of the two models' weights. An EMA that lags far behind samples noise even when the model
itself is good; lower --ema.

The paper compares raw tokens by smooth L1 (`--preset original`); the default normalizes them and
compares directions. At our size SRA helps less than DINOv2 does: see docs/results.md.
"""

import copy
import shlex
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Metrics, PixelDiT, TrainingSet, add_noise, define_flag, normalize_spatially

# Fractions of the depth. For XL's 26 blocks they are blocks 4, 8 and 16.
HYBRID_DEPTH = 0.15
ALIGNED_DEPTH = 0.3
TARGET_DEPTH = 0.6


@dataclass
class Config(common.TeacherConfig):
    variant: str = define_flag("ema", "the target model", choices=("ema", "staged", "hybrid"))
    distance: str = define_flag("cosine", "between the tokens", choices=("cosine", "smooth-l1"))
    sra_weight: float = define_flag(0.5, "λ, the weight of that distance")
    cleaner: float = define_flag(0.2, "the maximum timestep offset δ of the target", maximum=1)
    refresh: int = define_flag(250, "for `staged`: steps between snapshots", minimum=1)


PAPER_FLAGS = {"ema": 0.999, "distance": "smooth-l1", "sra_weight": 0.04, "refresh": 10_000}
PRESETS = {
    **common.TEACHER_PRESETS,
    "original": {**common.TEACHER_PRESETS["original"], **PAPER_FLAGS},
}


@torch.no_grad()
def extract_target_features(target_model: PixelDiT, x_t: Tensor, t: Tensor, y: Tensor) -> Tensor:
    block_number = target_model.get_block_number(TARGET_DEPTH)
    return target_model.run(x_t, t, y, taps=[block_number], stop=True).features[0]


def compute_cosine_distance(projected: Tensor, target: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(projected.float(), target.float(), dim=-1).mean()


def compute_distance(name: str, projected: Tensor, target: Tensor) -> Tensor:
    if name == "cosine":  # invariant to the features' norm, which grows during training
        return compute_cosine_distance(projected, normalize_spatially(target))
    return F.smooth_l1_loss(projected, target, beta=0.05)


class Trainer:
    def __init__(self, config: Config, images: TrainingSet, model: PixelDiT) -> None:
        self.config = config
        self.images = images
        self.model = model
        width = model.arch.width
        # Only the prediction is projected. If the target were too, both could become a constant.
        self.projectors = {"sra": common.create_mlp(width, 2 * width, width)}
        self.dino = load_dino_cache(config, images, model) if config.variant == "hybrid" else None
        if self.dino:
            hidden_widths = [width, width] if config.projector == "mlp" else []
            self.projectors["dino"] = common.create_mlp(width, *hidden_widths, self.dino.width)
        weights = nn.ModuleDict({"model": model, **self.projectors}).to(model.device)
        self.optimizer = common.create_teacher_optimizer(config, weights, model.precision)
        self.ema = common.EMA(model, config.ema, config.ema_warmup)
        self.target_model = take_snapshot(model) if config.variant == "staged" else self.ema.module
        if config.compile:
            self.target_model.compile_blocks()
        self.state = {
            "weights": weights,
            "ema": self.ema,
            "older": self.target_model,
            "optimiser": self.optimizer,
        }
        self.update = common.capture_cuda_graph(self.update_weights, model)

    def compute_loss(
        self, x0: Tensor, y: Tensor, t: Tensor, noise: Tensor, t_target: Tensor, *dino: Tensor
    ) -> tuple[Tensor, Metrics]:
        depths = (HYBRID_DEPTH if dino else ALIGNED_DEPTH, ALIGNED_DEPTH)
        taps = [self.model.get_block_number(depth) for depth in depths]
        v, (sra_features, repa_features), _ = self.model.run(
            add_noise(x0, t, noise), t, y, taps=taps
        )
        # The target has the same image, noise and label; only its timestep and depth differ.
        x_target = add_noise(x0, t_target, noise)
        target = extract_target_features(self.target_model, x_target, t_target, y)
        metrics = {
            "flow": common.flow_loss(v, x0, noise, t, self.config.knee),
            "sra": compute_distance(
                self.config.distance, self.projectors["sra"](sra_features), target
            ),
        }
        loss = metrics["flow"] + self.config.sra_weight * metrics["sra"]
        if dino:
            metrics["dino"] = compute_cosine_distance(self.projectors["dino"](repa_features), *dino)
            loss = loss + self.config.dino_weight * metrics["dino"]
        return loss, metrics

    def update_weights(
        self, lr: common.Scalar, x0: Tensor, labels: Tensor, *dino: Tensor
    ) -> Metrics:
        config = self.config
        t = common.sample_logit_normal(len(x0), config.t_mean, config.t_std, x0.device)
        y = common.drop_labels(labels, null=self.model.arch.classes)
        noise = torch.randn_like(x0)
        t_target = (t - config.cleaner * torch.rand_like(t)).clamp(min=0)
        metrics = common.accumulate_gradients(
            self.optimizer,
            self.compute_loss,
            (x0, y, t, noise, t_target, *dino),
            config.micro_batch,
        )
        return metrics | {"grad_norm": self.optimizer.step(lr)}

    def train_step(self, step: int) -> Metrics:
        config = self.config
        batch = common.load_batch(config, self.images, step)
        dino_tokens = [self.dino.get_features(batch)] if self.dino else []
        lr = common.get_learning_rate(config.lr, step, config.warmup, config.decay_from)
        metrics = self.update(lr, batch.x0, batch.labels, *dino_tokens)
        self.ema.update(self.model, step)
        if config.variant == "staged" and step % config.refresh == 0:
            # strict=False, because the snapshot lacks the last blocks.
            self.target_model.load_state_dict(self.model.state_dict(), strict=False)
        if step % 10 == 0:
            metrics["norm"] = compute_weight_norm(self.model)
            metrics["ema_norm"] = compute_weight_norm(self.ema.module)
        return metrics


def train(config: Config) -> Path:
    unused_flags = find_unused_flags(config)
    common.reject_flags(config, unused_flags)
    images, model, initial_hash = common.create_teacher(config)
    model.card = common.create_teacher_metadata(config, images)
    trainer = Trainer(config, images, model)
    ema_model = trainer.ema.module
    inputs = {"initial_weights": initial_hash}
    if trainer.dino:
        inputs["dino_features"] = trainer.dino.name
    name = f"sra-{config.variant}-{Path(images.data.name).stem}"
    run = common.Run(config, name, inputs, images, unused_flags)

    with run.open(trainer.state):
        for step in range(run.step + 1, config.steps + 1):
            common.set_seed(config.seed, step, common.get_rank())
            run.log(step, trainer.train_step(step))
            if run.is_preview_due():
                run.save_preview(
                    common.generate_images(ema_model, model.card.sampler, range(20), 0)
                )
            if run.is_export_due():
                common.save_model(run.weights_path, ema_model, model.card)
            if run.is_checkpoint_due():
                run.save_checkpoint()
        common.save_model(run.directory / "model.safetensors", ema_model, model.card)
    teacher = shlex.quote(str(run.directory.resolve()))
    common.log_message(f"Done. Distil it with: python dmd2_lora.py --teacher {teacher}")
    return run.directory


def take_snapshot(model: PixelDiT) -> PixelDiT:
    """A frozen copy of `model`, up to the block that `extract_target_features` reads."""
    snapshot = copy.deepcopy(model).requires_grad_(False)
    del snapshot.patch_blocks[model.get_block_number(TARGET_DEPTH) :]
    del snapshot.pixel_blocks[:]
    for layer in common.find_wide_layers(snapshot).values():
        layer.to(model.precision)  # autocast would convert it in every call
    return snapshot


def load_dino_cache(config: Config, images: TrainingSet, model: PixelDiT) -> common.FeatureCache:
    """The target of `repa.py --variant dino`."""
    weights = common.load_dinov2(config.dino, model.device)

    def encode(x0: Tensor, labels: Tensor) -> Tensor:
        patch_tokens = common.run_dinov2(weights, x0, images.size // model.arch.patch)[:, 1:]
        return normalize_spatially(patch_tokens.float(), config.centre)

    name = f"dinov2-{common.hash_weights(weights)}-{config.centre}"
    return common.FeatureCache(config, images, model, encode, name)


@torch.no_grad()
def compute_weight_norm(model: nn.Module) -> Tensor:
    return nn.utils.get_total_norm(model.parameters(), foreach=True)


def find_unused_flags(config: Config) -> dict[str, str]:
    """The flags that this command would ignore, each with the reason."""
    dino_flags = ["dino", *common.get_flag_names(config, "alignment")]
    names = {"ema": [*dino_flags, "refresh"], "staged": dino_flags, "hybrid": ["refresh"]}
    unused_flags = dict.fromkeys(names[config.variant], f"with --variant {config.variant}")
    if config.init:
        unused_flags |= dict.fromkeys(common.get_flag_names(config, "architecture"), "with --init")
    return unused_flags


def main() -> None:
    common.run_command(Config, train, __doc__, PRESETS, "--micro-batch")


if __name__ == "__main__":
    main()
