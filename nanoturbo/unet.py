"""The UNet of DDPM (arXiv 2006.11239), read from the files of diffusers' `UNet2DModel`.

Module names follow diffusers, so that PEFT loads a LoRA for this network into that one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanoturbo.download import DownloadError, download_file, get_cache_directory, get_hub_url
from nanoturbo.files import read_json
from nanoturbo.messages import UserError, check_condition, wrap_read_errors
from nanoturbo.model import DiffusionModel
from nanoturbo.noise_schedule import NoiseSchedule
from nanoturbo.weights import check_keys, read_weights

# ---- Configuration ----------------------------------------------------------------------------

IGNORED_OPTIONS = ("dropout", "num_train_timesteps")  # neither affects inference
SUPPORTED_VALUES: dict[str, Sequence[Any]] = {
    "_class_name": ["UNet2DModel"],
    "in_channels": [1, 3],
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["UpBlock2D", "AttnUpBlock2D"],
    "mid_block_type": ["UNetMidBlock2D"],
    "downsample_padding": [0, 1],
    "downsample_type": ["conv"],
    "upsample_type": ["conv"],
    "act_fn": ["silu", "swish"],  # one function
    "resnet_time_scale_shift": ["default", "scale_shift"],
    "time_embedding_type": ["positional"],
    "class_embed_type": [None],
    "num_class_embeds": [None],
}


@dataclass(frozen=True)
class UNetConfig:
    """The options of `UNet2DModel` that are implemented, with its names and defaults."""

    sample_size: int
    in_channels: int = 3
    out_channels: int = 3
    block_out_channels: Sequence[int] = (224, 448, 672, 896)  # the width at each resolution
    down_block_types: Sequence[str] = ("DownBlock2D", *["AttnDownBlock2D"] * 3)
    up_block_types: Sequence[str] = (*["AttnUpBlock2D"] * 3, "UpBlock2D")
    layers_per_block: int = 2
    downsample_padding: int = 1  # 0 pads only the right and bottom edges
    attention_head_dim: int | None = 8  # None is a single head
    add_attention: bool = True  # in the middle block
    attn_norm_num_groups: int | None = None  # in the middle block
    mid_block_scale_factor: float = 1
    norm_num_groups: int = 32
    norm_eps: float = 1e-5
    center_input_sample: bool = False
    time_embedding_dim: int | None = None
    flip_sin_to_cos: bool = True
    freq_shift: float = 0
    resnet_time_scale_shift: str = "default"

    @property
    def classes(self) -> int:
        return 1

    @property
    def channels(self) -> int:
        return self.in_channels

    @property
    def size(self) -> int:
        return self.sample_size

    @property
    def time_width(self) -> int:
        return self.time_embedding_dim or 4 * self.block_out_channels[0]


def parse_unet_config(config: Mapping[str, Any]) -> UNetConfig:
    names = [field.name for field in fields(UNetConfig)]
    options: dict[str, Any] = {}
    for key, value in config.items():
        if key in SUPPORTED_VALUES:
            supported = SUPPORTED_VALUES[key]
            items = value if key.endswith("_block_types") else [value]
            message = f"Unsupported UNet option: {key}={value!r}. Supported values: {supported}."
            check_condition(all(item in supported for item in items), message)
        elif key not in (*names, *IGNORED_OPTIONS) and not key.startswith("_"):
            raise UserError(f"Unsupported UNet option: {key}={value!r}.")
        if key in names:
            options[key] = tuple(value) if isinstance(value, list) else value

    size = options.get("sample_size")
    height, width = size if isinstance(size, tuple) else (size, size)
    arch = UNetConfig(**options | {"sample_size": height})
    stride = 2 ** (len(arch.block_out_channels) - 1)
    message = f"The UNet's sample_size ({size}) must be square and a multiple of {stride}."
    check_condition(height and height == width and height % stride == 0, message)
    message = f"The UNet's out_channels ({arch.out_channels}) must equal in_channels."
    check_condition(arch.out_channels == arch.in_channels, message)
    return arch


# ---- The network ------------------------------------------------------------------------------


class ResnetBlock(nn.Module):
    def __init__(self, arch: UNetConfig, in_width: int, width: int) -> None:
        super().__init__()
        self.has_time_scale = arch.resnet_time_scale_shift == "scale_shift"
        self.norm1 = nn.GroupNorm(arch.norm_num_groups, in_width, arch.norm_eps)
        self.conv1 = nn.Conv2d(in_width, width, 3, padding=1)
        self.time_emb_proj = nn.Linear(arch.time_width, 2 * width if self.has_time_scale else width)
        self.norm2 = nn.GroupNorm(arch.norm_num_groups, width, arch.norm_eps)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.conv_shortcut = nn.Identity() if in_width == width else nn.Conv2d(in_width, width, 1)

    def forward(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x)))
        modulation = self.time_emb_proj(time_embedding)[:, :, None, None]
        if self.has_time_scale:
            scale, shift = modulation.chunk(2, 1)
            h = torch.addcmul(shift, self.norm2(h), 1 + scale)
        else:
            h = self.norm2(h + modulation)
        return self.conv_shortcut(x) + self.conv2(F.silu(h))


class AttentionBlock(nn.Module):
    def __init__(self, arch: UNetConfig, width: int, groups: int | None) -> None:
        super().__init__()
        self.head_width = arch.attention_head_dim or width
        inner_width = width // self.head_width * self.head_width
        self.group_norm = nn.GroupNorm(groups, width, arch.norm_eps) if groups else nn.Identity()
        self.to_q = nn.Linear(width, inner_width)
        self.to_k = nn.Linear(width, inner_width)
        self.to_v = nn.Linear(width, inner_width)
        self.to_out = nn.Sequential(nn.Linear(inner_width, width))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.group_norm(x).flatten(2).mT  # [B, pixels, width]
        q, k, v = (
            layer(tokens).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.to_q, self.to_k, self.to_v)
        )  # [B, heads, pixels, head width]
        output = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.to_out(output).mT.reshape(x.shape)


class Downsample(nn.Module):
    def __init__(self, width: int, padding: int) -> None:
        super().__init__()
        self.pad = nn.Identity() if padding else nn.ZeroPad2d((0, 1, 0, 1))
        self.conv = nn.Conv2d(width, width, 3, stride=2, padding=padding)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.pad(x))


class Upsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2))


class Stage(nn.Module):
    """The blocks at one resolution: a resnet for each of `in_widths`, and optional attention."""

    def __init__(self, arch: UNetConfig, in_widths: list[int], width: int, kind: str = "") -> None:
        super().__init__()
        self.resnets = nn.ModuleList(ResnetBlock(arch, in_width, width) for in_width in in_widths)
        self.attentions = nn.ModuleList()
        if kind.startswith("Attn"):
            self.attentions += [
                AttentionBlock(arch, width, arch.norm_num_groups) for _ in in_widths
            ]
        self.downsamplers = nn.ModuleList()
        self.upsamplers = nn.ModuleList()


class UNet(DiffusionModel):
    """An unconditional model. `config` is the content of a `UNet2DModel`'s config.json."""

    arch: UNetConfig
    schedule: NoiseSchedule

    def __init__(self, config: Mapping[str, Any], schedule: NoiseSchedule) -> None:
        super().__init__()
        self.arch = arch = parse_unet_config(config)
        self.diffusers_config = asdict(arch)
        self.schedule = schedule
        self.channels = arch.channels
        widths = arch.block_out_channels
        self.conv_in = nn.Conv2d(arch.channels, widths[0], 3, padding=1)
        self.time_embedding = nn.ModuleDict()
        self.time_embedding["linear_1"] = nn.Linear(widths[0], arch.time_width)
        self.time_embedding["linear_2"] = nn.Linear(arch.time_width, arch.time_width)

        # Every output on the down path is a skip connection into one resnet on the up path.
        skip_widths = [widths[0]]
        down_stages: list[Stage] = []
        for width, kind in zip(widths, arch.down_block_types, strict=True):
            in_widths = [skip_widths[-1], *[width] * (arch.layers_per_block - 1)]
            down_stages.append(Stage(arch, in_widths, width, kind))
            skip_widths += [width] * arch.layers_per_block
            if len(down_stages) < len(widths):
                down_stages[-1].downsamplers.append(Downsample(width, arch.downsample_padding))
                skip_widths.append(width)
        self.down_blocks = nn.ModuleList(down_stages)

        self.mid_block = Stage(arch, [widths[-1]] * 2, widths[-1])
        if arch.add_attention:  # with scale_shift, diffusers omits this block's norm by default
            groups = arch.norm_num_groups if arch.resnet_time_scale_shift == "default" else None
            attention = AttentionBlock(arch, widths[-1], arch.attn_norm_num_groups or groups)
            self.mid_block.attentions.append(attention)

        previous_width = widths[-1]
        up_stages: list[Stage] = []
        for width, kind in zip(reversed(widths), arch.up_block_types, strict=True):
            in_widths = [previous_width, *[width] * arch.layers_per_block]
            in_widths = [in_width + skip_widths.pop() for in_width in in_widths]
            up_stages.append(Stage(arch, in_widths, width, kind))
            if skip_widths:
                up_stages[-1].upsamplers.append(Upsample(width))
            previous_width = width
        self.up_blocks = nn.ModuleList(up_stages)
        self.conv_norm_out = nn.GroupNorm(arch.norm_num_groups, widths[0], arch.norm_eps)
        self.conv_out = nn.Conv2d(widths[0], arch.channels, 3, padding=1)

    def get_blocks(self) -> list[nn.Module]:
        return [
            block for block in self.modules() if isinstance(block, ResnetBlock | AttentionBlock)
        ]

    def forward(self, x_t: Tensor, t: Tensor, y: Any = None) -> Tensor:
        return self.schedule.predict_velocity(self.predict, x_t, t)

    def predict(self, x: Tensor, index: Tensor) -> Tensor:
        """The network's own output, for a unit-variance `x` and a training index per sample."""
        if self.arch.center_input_sample:
            x = 2 * x - 1
        with self.autocast():
            time_embedding = self.embed_time(index)
            h = self.conv_in(x).contiguous(memory_format=torch.channels_last)
            skips = [h]
            stage: Any
            for stage in self.down_blocks:
                for layer in range(len(stage.resnets)):
                    h = self.run_layer(stage, layer, h, time_embedding)
                    skips.append(h)
                for downsample in stage.downsamplers:
                    h = downsample(h)
                    skips.append(h)

            divisor = self.arch.mid_block_scale_factor
            h = self.run_block(self.mid_block.resnets[0], h, time_embedding) / divisor
            for attention in self.mid_block.attentions:
                h = self.run_block(attention, h) / divisor
            h = self.run_block(self.mid_block.resnets[1], h, time_embedding) / divisor

            for stage in self.up_blocks:
                for layer in range(len(stage.resnets)):
                    h = self.run_layer(stage, layer, torch.cat([h, skips.pop()], 1), time_embedding)
                for upsample in stage.upsamplers:
                    h = upsample(h)
        # The conversion to x0 multiplies a rounding error in ε by σ, so this layer is in fp32.
        with torch.autocast(x.device.type, enabled=False):
            return self.conv_out(F.silu(self.conv_norm_out(h.float()))).contiguous()

    def run_layer(self, stage: Stage, layer: int, h: Tensor, time_embedding: Tensor) -> Tensor:
        h = self.run_block(stage.resnets[layer], h, time_embedding)
        return self.run_block(stage.attentions[layer], h) if stage.attentions else h

    def embed_time(self, index: Tensor) -> Tensor:
        count = self.arch.block_out_channels[0] // 2
        exponent = -math.log(10000) * torch.arange(count, device=index.device)
        angle = index.view(-1, 1) * (exponent / (count - self.arch.freq_shift)).exp()
        sin, cos = angle.sin(), angle.cos()
        features = torch.cat([cos, sin] if self.arch.flip_sin_to_cos else [sin, cos], 1)
        hidden = F.silu(self.time_embedding["linear_1"](features))
        return F.silu(self.time_embedding["linear_2"](hidden))


# ---- Files ------------------------------------------------------------------------------------

# A saved pipeline has a subdirectory for each component. Google's repositories have none.
CONFIG_FILES = ("unet/config.json", "config.json")
SCHEDULER_FILES = ("scheduler/scheduler_config.json", "scheduler_config.json")
WEIGHTS_FILES = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
CIFAR_REPOSITORY = "google/ddpm-cifar10-32"
CIFAR_FILES = {  # with their SHA-256 where it is pinned
    "model_index.json": None,
    "config.json": None,
    "scheduler_config.json": None,
    WEIGHTS_FILES[0]: "1558dbe3fb093b0857d473e376b711eeda1b186c557be5e85b3a56300cd49f0f",
}
RENAMED_LAYERS = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def is_diffusers_directory(path: str | Path) -> bool:
    # config.json is no evidence: every run directory has one.
    names = ("model_index.json", "unet/config.json", *WEIGHTS_FILES)
    return any(Path(path, name).is_file() for name in names)


def find_file(source: str | Path, names: Sequence[str], download: bool = True) -> Path | None:
    """The first of `names` in a directory (a Path) or a Hub repository (a str), cache first."""
    if isinstance(source, Path):
        return next((source / name for name in names if (source / name).is_file()), None)
    cache_name = source.replace("/", "--")
    if (path := find_file(get_cache_directory() / cache_name, names)) or not download:
        return path
    files = CIFAR_FILES if source == CIFAR_REPOSITORY else dict.fromkeys(names)
    for name in (name for name in names if name in files):
        try:
            return download_file(get_hub_url(source, name), f"{cache_name}/{name}", files[name])
        except DownloadError as error:
            if error.status != 404:
                raise
    return None


def require_file(source: str | Path, names: Sequence[str]) -> Path:
    if path := find_file(source, names):
        return path
    raise UserError(f"{source} has no {' or '.join(names)}; expected a saved DDPMPipeline.")


def load_unet(source: str | Path) -> UNet:
    """A frozen fp32 model on the CPU, from a pipeline's directory or a Hugging Face id."""
    if Path(source).is_dir():
        source = Path(source)
    # model_index.json is optional, so it is requested only on the first load.
    is_cached = find_file(source, CONFIG_FILES, download=False)
    if index_path := find_file(source, ["model_index.json"], download=not is_cached):
        index = read_json(index_path)
        components = {key for key, value in index.items() if isinstance(value, list) and any(value)}
        extras = ", ".join(sorted(components - {"unet", "scheduler"}))
        message = f"{source} is not a pixel UNet: it has {extras}. See examples/text_to_image.py."
        check_condition(not extras, message)

    config_path = require_file(source, CONFIG_FILES)
    scheduler_path = require_file(source, SCHEDULER_FILES)
    with wrap_read_errors(scheduler_path, "a scheduler's configuration"):
        schedule = NoiseSchedule(read_json(scheduler_path))
    with wrap_read_errors(config_path, "a UNet's configuration"), torch.device("meta"):
        model = UNet(read_json(config_path), schedule)

    prefix = "unet/" if config_path.parent.name == "unet" and config_path.parent != source else ""
    path = require_file(source, [prefix + name for name in WEIGHTS_FILES])
    weights = {rename_key(key): value for key, value in read_weights(path)[0].items()}
    check_keys(path, weights, {key: value.shape for key, value in model.state_dict().items()})
    model.load_state_dict(weights, assign=True)
    model.to(memory_format=torch.channels_last)  # convolutions on a CPU are faster in it
    return model.float().requires_grad_(False)


def rename_key(key: str) -> str:
    """Files from early versions of diffusers have other names for the attention layers."""
    return ".".join(RENAMED_LAYERS.get(part, part) for part in key.split("."))
