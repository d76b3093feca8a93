"""PixelDiT (github.com/NVlabs/PixelDiT), for images [B, 3, H, W] and clips [B, F, 3, H, W].

A transformer over patches computes the layout; a narrow one over pixels then computes the detail.
Module names follow NVIDIA's released checkpoints, so that those load unchanged.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanoturbo.model import DiffusionModel

type KV = tuple[Tensor, Tensor]  # one layer's keys and values: [B, tokens, heads, head width]


@dataclass(frozen=True)
class PixelDiTConfig:
    width: int
    heads: int
    depth: int  # patch blocks
    patch: int
    pixel_width: int
    pixel_depth: int
    classes: int  # the label `classes` is the null label
    post_modulation: bool = False  # pixel blocks modulate their branches' outputs, not inputs
    positions: int = 0  # rows of the learned position embedding; NVIDIA's models have none
    predicts: str = "velocity"  # or "image": the last layer outputs x0, and v is derived from it


@dataclass(frozen=True)
class Frames:
    """What the F frames of a clip attend to. By default, to each other and to nothing else."""

    prefix: Sequence[KV] = ()  # per layer, for P earlier frames, with RoPE at positions 0 to P - 1
    visible: Tensor | None = None  # an attention mask over frames: [F, P + F]
    keep_kv: bool = False  # return the clip's own keys and values


class Output(NamedTuple):
    v: Tensor  # empty with `stop=True`
    features: list[Tensor]  # [B, F·patches, width] for each block in `taps`
    kv: list[KV]  # the keys are before RoPE, so that they can be given any position later


class AttentionContext(NamedTuple):
    rope: Tensor
    mask: Tensor | None
    prefix: KV | None


def cache_table[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Compute a constant once for each set of arguments, as a tensor that autograd may save."""
    return functools.cache(torch.inference_mode(False)(function))  # type: ignore[return-value]


@cache_table
def compute_rope(frames: range, rows: int, columns: int, head_width: int, device: Any) -> Tensor:
    """The cosine and sine for each token and channel pair: [tokens, 1, head_width / 2, 2].

    Pairs encode the column and the row alternately. The frame index is added at the reverse order
    of frequencies, so frame 0 has exactly the angles of a still image.
    """
    frequency = 10000 ** (-torch.arange(0, head_width, 4, device=device) / head_width)
    row, column = (torch.linspace(0, 16, count, device=device) for count in (rows, columns))
    spatial_angle = torch.cartesian_prod(row, column).flip(1)[:, None, :] * frequency[:, None]
    frame = torch.arange(frames.start, frames.stop, device=device).view(-1, 1, 1, 1)
    angle = (spatial_angle + frame * frequency.flip(0)[:, None]).view(-1, 1, head_width // 2)
    return torch.stack([angle.cos(), angle.sin()], -1)


def apply_rope(x: Tensor, rope: Tensor) -> Tensor:
    """Rotate each channel pair, in fp32."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # Inductor fuses real arithmetic, but not complex
        real, imaginary = pairs.unbind(-1)
        cos, sin = rope.unbind(-1)
        rotated = [real * cos - imaginary * sin, real * sin + imaginary * cos]
        return torch.stack(rotated, -1).flatten(-2)
    product = torch.view_as_complex(pairs) * torch.view_as_complex(rope)  # a single operator
    return torch.view_as_real(product).flatten(-2)


def compute_sincos(rows: int, columns: int, width: int, period: float, device: Any) -> Tensor:
    """Sines and cosines of each cell's column, then of its row: [cells, width]."""
    frequency = period ** (-torch.arange(0, width, 4, device=device) / width)
    row, column = (torch.arange(count, device=device) for count in (rows, columns))
    angle = torch.cartesian_prod(row, column).flip(1)[:, :, None] * frequency
    return torch.cat([angle.sin(), angle.cos()], -1).flatten(1)


@cache_table
def compute_pixel_positions(rows: int, columns: int, p: int, width: int, device: Any) -> Tensor:
    """Each pixel's position in the whole image, grouped by patch: [patches, p², width]."""
    table = compute_sincos(rows * p, columns * p, width, 10000, device)
    return table.view(rows, p, columns, p, width).transpose(1, 2).reshape(-1, p * p, width)


@cache_table
def compute_time_frequencies(device: Any) -> Tensor:
    return 10 ** (-torch.arange(128, device=device) / 128)


class CpuRMSNormalization(torch.autograd.Function):
    """torch has no fused RMSNorm for a CPU. This has a third of the operators of its fallback."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        inverse_rms = norm.mul_(norm / x.shape[-1]).add_(1e-6).rsqrt_()
        y = x * inverse_rms
        context.save_for_backward(y, inverse_rms)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        y, inverse_rms = context.saved_tensors
        projection = (gradient * y).sum(-1, keepdim=True)
        return gradient.addcmul(y, projection, value=-1 / y.shape[-1]).mul_(inverse_rms)


def normalize_rms(x: Tensor) -> Tensor:
    """RMSNorm without a weight, in fp32."""
    if x.is_cpu and not torch.compiler.is_compiling():
        return CpuRMSNormalization.apply(x.float())
    return F.rms_norm(x.float(), x.shape[-1:], eps=1e-6)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return normalize_rms(x) * self.weight

    def modulate(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        """self(x)·(1 + scale) + shift, with the weight folded into the scale."""
        gain = torch.addcmul(self.weight, self.weight, scale)
        return torch.addcmul(shift, normalize_rms(x), gain)


def group_modules(**modules: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(modules)


def create_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)
        self.q_norm = RMSNorm(width // heads)
        self.k_norm = RMSNorm(width // heads)

    def forward(self, x: Tensor, context: AttentionContext) -> tuple[Tensor, KV]:
        q, k, v = self.qkv(x).view(len(x), -1, 3, self.heads, x.shape[-1] // self.heads).unbind(2)
        k = self.k_norm(k)
        kv = (k, v)
        q = apply_rope(self.q_norm(q), context.rope).to(v.dtype)
        k = apply_rope(k, context.rope).to(v.dtype)
        if context.prefix is not None:
            k = torch.cat([context.prefix[0], k], 1)
            v = torch.cat([context.prefix[1], v], 1)
        q, k, v = (z.transpose(1, 2) for z in (q, k, v))  # [B, heads, tokens, head width]
        output = F.scaled_dot_product_attention(q, k, v, context.mask)
        return self.proj(output.transpose(1, 2).reshape(x.shape)), kv


class PatchBlock(nn.Module):
    """A DiT block on s: [B, F, patches, width], modulated by c, the timestep and the class."""

    def __init__(self, arch: PixelDiTConfig) -> None:
        super().__init__()
        hidden_width = 8 * arch.width // 3
        self.norm1 = RMSNorm(arch.width)
        self.norm2 = RMSNorm(arch.width)
        self.attn = Attention(arch.width, arch.heads)
        self.mlp = group_modules(
            w1=nn.Linear(arch.width, hidden_width, bias=False),
            w3=nn.Linear(arch.width, hidden_width, bias=False),
            w2=nn.Linear(hidden_width, arch.width, bias=False),
        )
        self.adaLN_modulation = nn.Sequential(create_zero_linear(arch.width, 6 * arch.width))

    def forward(self, s: Tensor, c: Tensor, context: AttentionContext) -> tuple[Tensor, KV]:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.adaLN_modulation(c).chunk(6, -1)
        branch, kv = self.attn(self.norm1.modulate(s, shift1, scale1), context)
        s = torch.addcmul(s, gate1, branch)
        u = self.norm2.modulate(s, shift2, scale2)
        branch = self.mlp["w2"](F.silu(self.mlp["w1"](u)) * self.mlp["w3"](u))
        return torch.addcmul(s, gate2, branch), kv


class PixelBlock(nn.Module):
    """A block on z: [B, F, patches, p², pixel width]. Each pixel is modulated by its patch's s."""

    def __init__(self, arch: PixelDiTConfig) -> None:
        super().__init__()
        width = arch.pixel_width
        flat_width = arch.patch**2 * width
        chunk_count = 4 if arch.post_modulation else 6
        self.post_modulation = arch.post_modulation
        self.norm1 = RMSNorm(width)
        self.norm2 = RMSNorm(width)
        self.compress_to_attn = nn.Linear(flat_width, arch.width)
        self.attn = Attention(arch.width, arch.heads)
        self.expand_from_attn = nn.Linear(arch.width, flat_width)
        self.mlp = group_modules(fc1=nn.Linear(width, 4 * width), fc2=nn.Linear(4 * width, width))
        self.adaLN_modulation = nn.Sequential(
            create_zero_linear(arch.width, chunk_count * flat_width)
        )

    def normalize_input(self, z: Tensor, norm: RMSNorm, modulation: Sequence[Tensor]) -> Tensor:
        if self.post_modulation:
            return norm(z)
        shift, scale, _ = modulation
        return norm.modulate(z, shift, scale)

    def add_branch(self, z: Tensor, branch: Tensor, modulation: Sequence[Tensor]) -> Tensor:
        if self.post_modulation:
            scale, shift = modulation
            return torch.addcmul(z + shift, branch, 1 + scale)
        _, _, gate = modulation
        return torch.addcmul(z, gate, branch)

    def forward(self, z: Tensor, s: Tensor, context: AttentionContext) -> tuple[Tensor, KV]:
        chunks = self.adaLN_modulation(s).view(*z.shape[:-1], -1, z.shape[-1]).unbind(-2)
        attention_modulation = chunks[: len(chunks) // 2]
        mlp_modulation = chunks[len(chunks) // 2 :]
        u = self.normalize_input(z, self.norm1, attention_modulation)
        branch, kv = self.attn(self.compress_to_attn(u.flatten(-2)), context)  # one token a patch
        z = self.add_branch(z, self.expand_from_attn(branch).view_as(z), attention_modulation)
        u = self.normalize_input(z, self.norm2, mlp_modulation)
        branch = self.mlp["fc2"](F.gelu(self.mlp["fc1"](u)))
        return self.add_branch(z, branch, mlp_modulation), kv


class PixelDiT(DiffusionModel):
    """Its weights take t=0 as noise and output x0 - ε. `embed_conditions` and `compute_velocity`
    convert, so every caller sees t=0 as data and v = ε - x0."""

    arch: PixelDiTConfig

    def __init__(self, arch: PixelDiTConfig, card: Any = None) -> None:
        super().__init__()
        self.arch = arch
        self.card = card
        time_input = nn.Linear(256, arch.width)
        time_output = nn.Linear(arch.width, arch.width)
        label_table = nn.Embedding(arch.classes + 1, arch.width)
        patch_projection = nn.Linear(3 * arch.patch**2, arch.width)
        for layer in (time_input, time_output, label_table):
            nn.init.normal_(layer.weight, std=0.02)
        nn.init.xavier_uniform_(patch_projection.weight)
        nn.init.zeros_(patch_projection.bias)
        self.t_embedder = group_modules(mlp=nn.Sequential(time_input, nn.SiLU(), time_output))
        self.y_embedder = group_modules(embedding_table=label_table)
        self.s_embedder = group_modules(proj=patch_projection)
        self.pixel_embedder = group_modules(proj=nn.Linear(3, arch.pixel_width))
        # RoPE encodes only relative positions. A small model is slow to infer absolute ones from
        # it, and until then it scatters an object's parts.
        self.positions = None
        if side := math.isqrt(arch.positions):
            self.positions = nn.Parameter(compute_sincos(side, side, arch.width, 10, None) / 2)
        self.patch_blocks = nn.ModuleList(PatchBlock(arch) for _ in range(arch.depth))
        self.pixel_blocks = nn.ModuleList(PixelBlock(arch) for _ in range(arch.pixel_depth))
        self.final_layer = group_modules(
            norm=RMSNorm(arch.pixel_width), linear=create_zero_linear(arch.pixel_width, 3)
        )

    def get_blocks(self) -> list[nn.Module]:
        return [*self.patch_blocks, *self.pixel_blocks]

    def get_block_number(self, fraction: float) -> int:
        """The patch block at `fraction` of the depth, counted from 1."""
        return math.ceil(round(fraction * self.arch.depth, 6))

    def forward(self, x: Tensor, t: Tensor, y: Tensor, frames: Frames = Frames()) -> Tensor:
        return self.run(x, t, y, frames).v

    def run(
        self,
        x: Tensor,
        t: Tensor,
        y: Tensor,
        frames: Frames = Frames(),
        taps: Sequence[int] = (),
        stop: bool = False,
    ) -> Output:
        """The forward pass. For clips, `t` and `y` may hold one value per frame: [B, F].

        `taps` lists the patch blocks, counted from 1, whose outputs are returned. With `stop`,
        nothing after the last of them is computed.
        """
        patches = self.patchify(x)
        contexts = iter(self.create_attention_contexts(frames, patches))
        features = {}
        kv_cache = []
        with self.autocast():
            time_embedding, c = self.embed_conditions(t, y)
            s = self.embed_patches(patches)
            for number, block in enumerate(self.patch_blocks, 1):
                s, kv = self.run_block(block, s, c, next(contexts))
                if frames.keep_kv:
                    kv_cache.append(kv)
                if number in taps:
                    features[number] = s.flatten(1, 2)
                if stop and number == max(taps):
                    return Output(x[:0], [features[tap] for tap in taps], kv_cache)

            s = F.silu(s + time_embedding)
            z = self.embed_pixels(patches)
            for block in self.pixel_blocks:
                z, kv = self.run_block(block, z, s, next(contexts))
                if frames.keep_kv:
                    kv_cache.append(kv)
        return Output(self.compute_velocity(z, x, t), [features[tap] for tap in taps], kv_cache)

    def patchify(self, x: Tensor) -> Tensor:
        """[B, F, rows, columns, 3, p, p]; an image has F = 1."""
        p = self.arch.patch
        grid = x.reshape(len(x), -1, 3, x.shape[-2] // p, p, x.shape[-1] // p, p)
        return grid.permute(0, 1, 3, 5, 2, 4, 6)

    def create_attention_contexts(self, frames: Frames, patches: Tensor) -> list[AttentionContext]:
        """One for each attention layer, those of the pixel blocks included."""
        frame_count, rows, columns = patches.shape[1:4]
        patch_count = rows * columns
        first = frames.prefix[0][0].shape[1] // patch_count if frames.prefix else 0
        head_width = self.arch.width // self.arch.heads
        frame_indices = range(first, first + frame_count)
        rope = compute_rope(frame_indices, rows, columns, head_width, patches.device)
        mask = frames.visible
        if mask is not None:
            mask = mask.repeat_interleave(patch_count, 0).repeat_interleave(patch_count, 1)
        layer_count = self.arch.depth + self.arch.pixel_depth
        prefixes: Sequence[KV | None] = frames.prefix or [None for _ in range(layer_count)]
        return [AttentionContext(rope, mask, prefix) for prefix in prefixes]

    def embed_conditions(self, t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The timestep's embedding, and its combination with the label's: [B, F or 1, 1, width]."""
        angle = (1 - t).view(len(t), -1, 1, 1) * compute_time_frequencies(t.device)
        time_embedding = self.t_embedder["mlp"](torch.cat([angle.cos(), angle.sin()], -1))
        label_embedding = self.y_embedder["embedding_table"](y.view(len(y), -1, 1))
        return time_embedding, F.silu(time_embedding + label_embedding)

    def embed_patches(self, patches: Tensor) -> Tensor:
        s = self.s_embedder["proj"](patches.flatten(4).flatten(2, 3)).float()
        return s if self.positions is None else s + self.positions

    def embed_pixels(self, patches: Tensor) -> Tensor:
        rows, columns = patches.shape[2:4]
        z = self.pixel_embedder["proj"](patches.movedim(4, -1).flatten(4, 5).flatten(2, 3))
        return z + compute_pixel_positions(rows, columns, self.arch.patch, z.shape[-1], z.device)

    def compute_velocity(self, z: Tensor, x: Tensor, t: Tensor) -> Tensor:
        p = self.arch.patch
        rgb = self.final_layer["linear"](self.final_layer["norm"](z))
        grid = rgb.view(len(x), -1, x.shape[-2] // p, x.shape[-1] // p, p, p, 3)
        output = grid.permute(0, 1, 6, 2, 4, 3, 5).reshape_as(x)
        if self.arch.predicts == "image":
            t = t.reshape(t.shape + (1,) * (x.ndim - t.ndim))
            return (x - output) / t.clamp(min=1e-3)
        return -output
