"""Train a PixelDiT teacher faster by aligning its features to a frozen network's (REPA).

A diffusion model must learn to recognize objects before it can generate them, and the flow loss
teaches that slowly. Representation alignment (REPA; Yu et al., arXiv 2410.06940) supervises it
directly: an early block, given the noisy image, must predict a frozen network's features of the
clean one.

    loss = |v(x_t, t, y) - (ε - x0)|²  +  λ·(1 - cos(project(early(x_t)), normalize(frozen(x0))))

    python repa.py --variant none       the flow loss alone: the control, and the default
    python repa.py --variant dino       frozen DINOv2; λ is --dino-weight
    python repa.py --variant dit        another diffusion model, at low noise
    python repa.py --variant dino+vae   DINOv2, and a second projector for the SD-VAE's encoder
    python repa.py --probe shapes       compare each block of a trained model with DINOv2

`flow` falls fast and then barely changes while the samples keep improving, so judge a run by its
step-*.png. The projectors are used only in training: model.safetensors is a plain PixelDiT.

The defaults suit runs of minutes: Muon, a model that outputs x0, and an EMA with warm-up.
`--preset original` is PixelDiT's own recipe; docs/teachers.md lists the differences.
"""

import math
import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import (
    Encoder,
    Metrics,
    PixelDiT,
    TrainingSet,
    Weights,
    add_noise,
    check_condition,
    define_flag,
    get_layer,
    normalize_spatially,
)

ALIGNED_DEPTH = 0.3  # block 8 of XL's 26; the later blocks are left to generate detail
DIT_DEPTH = 0.42  # where a frozen diffusion model is read: block 12 of DiT-XL's 28
DIT_URL = "https://dl.fbaipublicfiles.com/DiT/models/DiT-XL-2-256x256.pt"
VAE_SHA256 = "a1d993488569e928462932c8c38a0760b874d166399b14414135bd9c42df5815"


@dataclass
class Config(common.TeacherConfig):
    variant: str = common.define_training_flag(
        "none", "the alignment targets", choices=("none", "dino", "dit", "dino+vae")
    )
    align_until: int = define_flag(0, "the last step with alignment; 0 is all", group="alignment")
    dit: str = common.define_mutable_flag(
        "dit-xl", "for `dit`: dit-xl, a DiT file, or a PixelDiT", group="alignment"
    )
    vae: str = common.define_mutable_flag("sd-vae", "sd-vae, or its file", group="alignment")
    vae_weight: float = define_flag(0.05, "weight of the SD-VAE's loss", group="alignment")
    probe: str | None = define_flag(None, "do not train; plot this model's features by block")


# ---- The loss and the training loop -----------------------------------------------------------


class AlignmentTarget(NamedTuple):
    cache: common.FeatureCache  # of a frozen network's tokens for the clean images
    weight: float  # λ


def compute_alignment_loss(projected: Tensor, target: Tensor) -> Tensor:
    """1 - cosine, between the tokens of the same patch. Both are [B, patches, channels]."""
    return 1 - F.cosine_similarity(projected.float(), target.float(), dim=-1).mean()


def create_projector(config: Config, width: int, target_width: int) -> nn.Sequential:
    if config.projector == "mlp":
        return common.create_mlp(width, width, width, target_width)
    return common.create_mlp(width, target_width)


class Trainer:
    def __init__(self, config: Config, images: TrainingSet, model: PixelDiT) -> None:
        self.config = config
        self.images = images
        self.model = model
        self.targets = load_targets(config, images, model)
        self.projectors = {
            name: create_projector(config, model.arch.width, target.cache.width)
            for name, target in self.targets.items()
        }
        weights = nn.ModuleDict({"model": model, **self.projectors}).to(model.device)
        self.optimizer = common.create_teacher_optimizer(config, weights, model.precision)
        self.ema = common.EMA(model, config.ema, config.ema_warmup)
        self.state = {"weights": weights, "ema": self.ema, "optimiser": self.optimizer}
        self.update = common.capture_cuda_graph(self.update_weights, model)

    def compute_loss(
        self, x0: Tensor, y: Tensor, t: Tensor, noise: Tensor, *target_tokens: Tensor
    ) -> tuple[Tensor, Metrics]:
        block_number = self.model.get_block_number(ALIGNED_DEPTH)
        output = self.model.run(add_noise(x0, t, noise), t, y, taps=[block_number])
        loss = common.flow_loss(output.v, x0, noise, t, self.config.knee)
        metrics = {"flow": loss}
        for name, tokens in zip(self.targets, target_tokens, strict=False):
            projected = self.projectors[name](output.features[0])  # [B, patches, target width]
            metrics[name] = compute_alignment_loss(projected, tokens)
            loss = loss + self.targets[name].weight * metrics[name]
        return loss, metrics

    def update_weights(
        self, lr: common.Scalar, x0: Tensor, labels: Tensor, *target_tokens: Tensor
    ) -> Metrics:
        config = self.config
        t = common.sample_logit_normal(len(x0), config.t_mean, config.t_std, x0.device)
        y = common.drop_labels(labels, null=self.model.arch.classes)
        batch = (x0, y, t, torch.randn_like(x0), *target_tokens)
        metrics = common.accumulate_gradients(
            self.optimizer, self.compute_loss, batch, config.micro_batch
        )
        return metrics | {"grad_norm": self.optimizer.step(lr)}

    def train_step(self, step: int) -> Metrics:
        config = self.config
        batch = common.load_batch(config, self.images, step)
        target_tokens = []
        if step <= (config.align_until or step):
            target_tokens = [target.cache.get_features(batch) for target in self.targets.values()]
        lr = common.get_learning_rate(config.lr, step, config.warmup, config.decay_from)
        metrics = self.update(lr, batch.x0, batch.labels, *target_tokens)
        self.ema.update(self.model, step)
        return metrics


def train(config: Config) -> Path:
    images, model, initial_hash = common.create_teacher(config)
    model.card = common.create_teacher_metadata(config, images)
    trainer = Trainer(config, images, model)
    ema_model = trainer.ema.module
    inputs = {f"{name}_features": target.cache.name for name, target in trainer.targets.items()}
    inputs["initial_weights"] = initial_hash
    name = f"repa-{config.variant}-{Path(images.data.name).stem}"
    run = common.Run(config, name, inputs, images, find_unused_flags(config))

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


# ---- The targets ------------------------------------------------------------------------------


def load_targets(
    config: Config, images: TrainingSet, model: PixelDiT
) -> dict[str, AlignmentTarget]:
    loaders = {"dino": load_dino_encoder, "dit": load_diffusion_encoder, "vae": load_vae_encoder}
    targets = {}
    for name in config.variant.split("+"):
        if name != "none":
            encode, encoder_name = loaders[name](config, images, model)
            cache = common.FeatureCache(config, images, model, encode, encoder_name)
            weight = config.vae_weight if name == "vae" else config.dino_weight
            targets[name] = AlignmentTarget(cache, weight)
    return targets


def load_dino_encoder(config: Config, images: TrainingSet, model: PixelDiT) -> tuple[Encoder, str]:
    """Each loader returns an encoder with one token for each of `model`'s patches, and its name."""
    weights = common.load_dinov2(config.dino, model.device)

    def encode(x0: Tensor, labels: Tensor) -> Tensor:
        patch_tokens = common.run_dinov2(weights, x0, images.size // model.arch.patch)[:, 1:]
        return normalize_spatially(patch_tokens.float(), config.centre)

    return encode, f"dinov2-{common.hash_weights(weights)}-{config.centre}"


def load_vae_encoder(config: Config, images: TrainingSet, model: PixelDiT) -> tuple[Encoder, str]:
    weights = load_vae(config.vae, model.device)
    grid_size = images.size // model.arch.patch

    def encode(x0: Tensor, labels: Tensor) -> Tensor:
        x0 = resize_images(x0, max(images.size, 8 * grid_size))  # the encoder downsamples by 8
        return pool_tokens(run_vae_to_mid_block(weights, x0).flatten(2).mT, grid_size)

    return encode, f"vae-{common.hash_weights(weights)}"


def load_diffusion_encoder(
    config: Config, images: TrainingSet, model: PixelDiT
) -> tuple[Encoder, str]:
    """Another diffusion model's tokens for a slightly noised image."""
    path = Path(config.dit)
    if config.dit == "dit-xl":
        path = common.download_file(DIT_URL, Path(DIT_URL).name)
    weights = common.read_weights(path)[0] if path.is_file() else {}
    if "pos_embed" in weights:
        weights, extract_features = load_latent_dit(weights, load_vae(config.vae, model.device))
        null = len(weights[DIT_LABEL_TABLE]) - 1
        has_same_data = True  # data with 1,000 classes is assumed to be ImageNet
    else:
        frozen = common.prepare_model(load_pixeldit(config.dit, "--dit"), config)
        weights = frozen.state_dict()
        extract_features = partial(extract_pixeldit_features, frozen)
        null = frozen.arch.classes
        has_same_data = frozen.card.data in (None, images.data.name)
    use_labels = has_same_data and null == images.class_count  # otherwise they mean other classes

    def encode(x0: Tensor, labels: Tensor) -> Tensor:
        y = labels if use_labels else torch.full_like(labels, null)
        return pool_tokens(extract_features(x0, y), images.size // model.arch.patch)

    return encode, f"dit-{common.hash_weights(weights)}-{'' if use_labels else 'un'}labelled"


def load_pixeldit(source: str, flag: str) -> PixelDiT:
    model = common.load_image_model(source, flag)
    if not isinstance(model, PixelDiT):
        raise common.UserError(f"{flag} ({source}) must be a transformer, not a UNet.")
    return model


def extract_pixeldit_features(frozen: PixelDiT, x0: Tensor, y: Tensor) -> Tensor:
    x0 = resize_images(x0, frozen.card.size)
    t = x0.new_full(y.shape, 0.25)  # the noise level of DDPM's timestep 100
    x_t = add_noise(x0, t, create_fixed_noise(x0))
    return frozen.run(x_t, t, y, taps=[frozen.get_block_number(DIT_DEPTH)], stop=True).features[0]


def pool_tokens(tokens: Tensor, grid_size: int) -> Tensor:
    """Average a square grid of tokens down to `grid_size` a side, and normalize them."""
    grid = tokens.float().mT.unflatten(2, (math.isqrt(tokens.shape[1]), -1))
    return normalize_spatially(F.adaptive_avg_pool2d(grid, grid_size).flatten(2).mT)


def resize_images(images: Tensor, size: int) -> Tensor:
    return F.interpolate(images, size, mode="bicubic", antialias=images.shape[-1] > size)


def create_fixed_noise(x: Tensor) -> Tensor:
    """The same noise for every image, so that an image's features are constant and cacheable."""
    generator = torch.Generator(x.device).manual_seed(0)
    return torch.randn(x.shape[1:], generator=generator, device=x.device).expand_as(x)


# ---- The probe --------------------------------------------------------------------------------


def compute_linear_cka(a: Tensor, b: Tensor) -> float:
    """The similarity, from 0 to 1, of two representations [tokens, channels] of the same tokens,
    invariant to a rotation of the channels (Kornblith et al., 2019)."""
    a = a - a.mean(0)
    b = b - b.mean(0)
    return float((a.T @ b).square().sum() / ((a.T @ a).norm() * (b.T @ b).norm() + 1e-30))


def compute_token_cosine(tokens: Tensor) -> float:
    """The mean cosine between two tokens of one image. Near 1, aligning to them teaches little."""
    unit = F.normalize(tokens, dim=-1)
    n = tokens.shape[1]
    return float(((unit @ unit.mT).sum((1, 2)).mean() - n) / max(1, n * (n - 1)))


def project_to_rgb(tokens: Tensor) -> Tensor:
    """The first three principal components of the tokens within each image, as an image."""
    x = tokens - tokens.mean(1, keepdim=True)
    rows = x.flatten(0, 1)
    rgb = x @ torch.linalg.eigh(rows.T @ rows).eigenvectors[:, [-1, -2, -3]]
    rgb = rgb / (2 * rgb.std((0, 1)) + 1e-12)
    return rgb.mT.unflatten(2, (math.isqrt(tokens.shape[1]), -1))


@torch.no_grad()
def probe_model(config: Config, source: str) -> Path:
    """Compare each block's tokens for real images at t=0.5 with DINOv2's for the clean images."""
    path = Path(config.out or "runs", f"probe-{Path(source).stem}.png")
    common.check_writable(path.parent, "--out")
    model = common.prepare_model(load_pixeldit(source, "--probe"), config)
    check_condition(config.data or model.card.data, f"{source} records no data set; give --data.")
    data = common.open_data(config.data or model.card.data)
    grid_size = model.card.size // model.arch.patch
    common.set_seed(config.seed)
    indices, order = torch.randperm(len(data.labels))[: max(10, 8192 // grid_size**2)].sort()
    pixels = torch.stack(list(data.stream(indices.tolist(), model.card.size)))[order.argsort()]
    x0 = common.normalize_pixels(pixels, model.device)
    t = x0.new_full((len(x0),), 0.5)
    y = torch.full_like(t, model.arch.classes).long()  # a label would reveal the object's class

    dino = common.load_dinov2(config.dino, model.device)
    features = {"DINOv2": common.run_dinov2(dino, x0, grid_size)[:, 1:].cpu()}
    x_t = add_noise(x0, t, torch.randn_like(x0))
    output = model.run(x_t, t, y, taps=range(1, model.arch.depth + 1), stop=True)
    for number, tokens in enumerate(output.features, 1):
        features[f"Block {number}"] = tokens.cpu()

    panels = {"Images": common.convert_to_pil(x0[:10])}
    for title, tokens in features.items():
        cka = compute_linear_cka(tokens.flatten(0, 1), features["DINOv2"].flatten(0, 1))
        caption = (
            f"{title}: CKA with DINOv2 {cka:.2f}; cosine between tokens "
            f"{compute_token_cosine(tokens):.2f}, "
            f"normalized {compute_token_cosine(normalize_spatially(tokens)):.2f}"
        )
        panels[caption] = common.convert_to_pil(project_to_rgb(tokens)[:10])
        print(caption)
    common.save_image_grid(path, panels)
    common.log_message(f"Wrote {path}")
    return path


# ---- Stable Diffusion's encoder and DiT, as functions of their weights ------------------------

DIT_LABEL_TABLE = "y_embedder.embedding_table.weight"
VAE_LAYER_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def load_vae(source: str, device: torch.device) -> Weights:
    path = Path(source)
    if source == "sd-vae":
        url = common.get_hub_url("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
        path = common.download_file(url, "sd-vae-ft-mse.safetensors", VAE_SHA256)
    weights = common.read_weights(path)[0]
    for new_name, old_name in VAE_LAYER_NAMES.items():  # diffusers has used both
        weights = {k.replace(f".{new_name}.", f".{old_name}."): v for k, v in weights.items()}
    encoder = {k: v for k, v in weights.items() if k.startswith(("encoder.", "quant_conv."))}
    is_sd_vae = len(encoder) == 108 and "encoder.down_blocks.3.resnets.1.conv2.bias" in encoder
    check_condition(is_sd_vae, f"--vae ({source}) must hold the SD-VAE in diffusers' layout.")
    return {k.removeprefix("encoder."): v.to(device, torch.float32) for k, v in encoder.items()}


def apply_conv(weights: Weights, name: str, x: Tensor) -> Tensor:
    return F.conv2d(x, *get_layer(weights, name), padding="same")


def apply_linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    return F.linear(x, *get_layer(weights, name))


def apply_group_norm(weights: Weights, name: str, x: Tensor) -> Tensor:
    return F.group_norm(x, 32, *get_layer(weights, name), eps=1e-6)


def apply_resnet_block(weights: Weights, name: str, x: Tensor) -> Tensor:
    u = apply_conv(weights, f"{name}.conv1", F.silu(apply_group_norm(weights, f"{name}.norm1", x)))
    u = apply_conv(weights, f"{name}.conv2", F.silu(apply_group_norm(weights, f"{name}.norm2", u)))
    return u + (x if u.shape == x.shape else apply_conv(weights, f"{name}.conv_shortcut", x))


def run_vae_to_mid_block(weights: Weights, images: Tensor) -> Tensor:
    """[B, 3, H, W] -> [B, 512, H/8, W/8]."""
    x = apply_conv(weights, "conv_in", images.contiguous(memory_format=torch.channels_last))
    for index in range(4):
        x = apply_resnet_block(weights, f"down_blocks.{index}.resnets.0", x)
        x = apply_resnet_block(weights, f"down_blocks.{index}.resnets.1", x)
        if index < 3:
            downsampler = get_layer(weights, f"down_blocks.{index}.downsamplers.0.conv")
            x = F.conv2d(F.pad(x, (0, 1, 0, 1)), *downsampler, stride=2)
    x = apply_resnet_block(weights, "mid_block.resnets.0", x)
    name = "mid_block.attentions.0"
    u = apply_group_norm(weights, f"{name}.group_norm", x).flatten(2).mT
    q, k, v = (apply_linear(weights, f"{name}.{part}", u) for part in ("query", "key", "value"))
    u = apply_linear(weights, f"{name}.proj_attn", common.compute_attention(q, k, v, heads=1))
    return apply_resnet_block(weights, "mid_block.resnets.1", x + u.mT.reshape(x.shape))


def encode_latent(weights: Weights, images: Tensor) -> Tensor:
    """The posterior's mean. Its variance is negligible beside the noise that is added next."""
    x = F.silu(apply_group_norm(weights, "conv_norm_out", run_vae_to_mid_block(weights, images)))
    return apply_conv(weights, "quant_conv", apply_conv(weights, "conv_out", x)).chunk(2, 1)[0]


def load_latent_dit(all_weights: Weights, vae: Weights) -> tuple[Weights, Encoder]:
    """Meta's DiT, on the SD-VAE's latents: the weights that are used, and a feature extractor."""
    depth = common.count_blocks(all_weights, "blocks.")
    message = (
        f"--dit holds {len(all_weights)} tensors; a DiT of {depth} blocks has {10 * depth + 12}."
    )
    check_condition(len(all_weights) == 10 * depth + 12, message)
    block_count = math.ceil(DIT_DEPTH * depth)
    unused_prefixes = tuple(f"blocks.{index}." for index in range(block_count, depth))
    weights = {
        key: value.to(vae["conv_in.weight"])
        for key, value in all_weights.items()
        if not key.startswith(unused_prefixes)
    }
    _, token_count, width = weights["pos_embed"].shape
    size = 8 * weights["x_embedder.proj.weight"].shape[-1] * math.isqrt(token_count)
    heads = 16 if width == 1152 else width // 64  # the file does not store it
    alpha_bar = math.prod(1 - 1e-4 - 0.0199 * i / 999 for i in range(101))  # at timestep 100

    def extract_features(x0: Tensor, y: Tensor) -> Tensor:
        z = 0.18215 * encode_latent(vae, resize_images(x0, size))  # Stable Diffusion's scale
        z = alpha_bar**0.5 * z + (1 - alpha_bar) ** 0.5 * create_fixed_noise(z)
        return run_dit(weights, z, torch.full_like(y, 100), y, heads, block_count)

    return weights | vae, extract_features


def run_dit(weights: Weights, z: Tensor, t: Tensor, y: Tensor, heads: int, depth: int) -> Tensor:
    """The tokens after `depth` blocks of a DiT (Peebles and Xie, 2023). `t` is from 0 to 999."""

    def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift

    linear = partial(apply_linear, weights)
    kernel, bias = get_layer(weights, "x_embedder.proj")
    x = F.conv2d(z, kernel, bias, stride=kernel.shape[-1]).flatten(2).mT + weights["pos_embed"]
    angle = t[:, None] * 10000 ** (-torch.arange(128, device=z.device) / 128)
    time = linear("t_embedder.mlp.0", torch.cat([angle.cos(), angle.sin()], 1))
    c = F.silu(linear("t_embedder.mlp.2", F.silu(time)) + weights[DIT_LABEL_TABLE][y])[:, None]
    for block in (f"blocks.{index}" for index in range(depth)):
        modulation = linear(f"{block}.adaLN_modulation.1", c)
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation.chunk(6, -1)
        q, k, v = linear(f"{block}.attn.qkv", modulate(x, shift1, scale1)).chunk(3, -1)
        x = x + gate1 * linear(f"{block}.attn.proj", common.compute_attention(q, k, v, heads))
        u = F.gelu(linear(f"{block}.mlp.fc1", modulate(x, shift2, scale2)), approximate="tanh")
        x = x + gate2 * linear(f"{block}.mlp.fc2", u)
    return x


# ---- The command ------------------------------------------------------------------------------


def find_unused_flags(config: Config) -> dict[str, str]:
    """The flags that this command would ignore, each with the reason."""
    if config.probe:
        names = common.get_flag_names(config, "training", "architecture", "alignment")
        return {name: "with --probe" for name in names if name != "out"}
    names = {
        "none": ["dino", *common.get_flag_names(config, "alignment")],
        "dino": ["dit", "vae", "vae_weight"],
        "dit": ["dino", "centre", "vae_weight"],
        "dino+vae": ["dit"],
    }[config.variant]
    unused_flags = dict.fromkeys(names, f"with --variant {config.variant}")
    if config.init:
        unused_flags |= dict.fromkeys(common.get_flag_names(config, "architecture"), "with --init")
    return unused_flags


def train_or_probe(config: Config) -> Path:
    common.reject_flags(config, find_unused_flags(config))
    return probe_model(config, config.probe) if config.probe else train(config)


def main() -> None:
    common.run_command(Config, train_or_probe, __doc__, common.TEACHER_PRESETS, "--micro-batch")


if __name__ == "__main__":
    main()
