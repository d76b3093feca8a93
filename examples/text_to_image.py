"""Distil a text-to-image pipeline of diffusers into a four-step LoRA, from prompts alone.

    pip install -e '.[text-to-image]'
    python examples/text_to_image.py Efficient-Large-Model/Sana_600M_1024px_diffusers prompts.txt

The method is `dmd2_lora.distil`. This file gives it encoded prompts and a velocity function.
"""

import codecs
import inspect
import itertools
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from PIL.Image import Image
from torch import Tensor
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
import dmd2_lora
from common import check_condition, define_flag, define_mutable_flag, define_training_flag

type Condition = dict[str, Tensor]  # keyword arguments of the denoiser
SANA, SD3, FLUX = "SanaPipeline", "StableDiffusion3Pipeline", "FluxPipeline"
SD = "StableDiffusionPipeline"
MAX_PROMPTS = 10_000  # their embeddings stay in RAM, at up to 4.2 MB each


@dataclass
class Config(dmd2_lora.Config):
    teacher: str | None = define_mutable_flag(None, "a Hub id or a directory", positional=True)
    prompts_file: str | None = define_mutable_flag(None, "one prompt a line", positional=True)
    size: int = define_flag(0, "image side; 0 is the pipeline's", maximum=common.MAX_IMAGE_SIZE)
    cfg: float = define_flag(0.0, "the guidance scale to distil; 0 is the pipeline's")
    batch_size: int = define_training_flag(4, "images per step", minimum=1, maximum=1024)
    rank: int = define_training_flag(32, "the LoRA's rank", minimum=1, maximum=dmd2_lora.MAX_RANK)
    lr: float = define_training_flag(2e-5, "the student's learning rate")
    critic_lr: float = define_training_flag(1e-4, "the critic's learning rate")
    decay_from: int = define_training_flag(1000, "step from which lr decays as 1/sqrt; 0 is never")
    ramp: int = define_training_flag(1000, "steps over which w rises from 1", minimum=1)


def check_config(config: Config) -> None:
    """Raise now what `distil` would raise only after the download and the text encoding."""
    check_condition(config.prompts_file, "Give a pipeline's id or directory, then a prompts file.")
    unused_flags = ["data", "inputs", "frechet_weight", "dino", "predicts", "sampler", "samples"]
    unused_flags += ["num_samples", *common.get_flag_names(config, "sampling")]
    common.reject_flags(config, dict.fromkeys(unused_flags, "in text_to_image.py"))
    check_condition(config.size % 32 == 0, f"--size ({config.size}) must be a multiple of 32.")
    steps = config.infer_steps if "infer_steps" in config.given_flags else None
    sampler = common.Sampler(config.sampler)
    common.configure_sampler(sampler, None, steps=steps, timesteps=config.timesteps)
    with common.wrap_read_errors(f"--layers {config.layers}", "a regular expression"):
        re.compile(config.layers)
    common.check_writable(Path(config.out or "runs"), "--out")
    if config.out:  # a `Run` checks its directory; these flags have no final value yet
        common.Run(config, "", unused_flags=["cfg", "critic_rank", "infer_steps", "predicts"])


def read_prompts(path: Path) -> list[str]:
    with common.wrap_read_errors(path, "UTF-8 text"):
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = data.decode("utf-16" if is_utf16 else "utf-8-sig").splitlines()
    texts = [line.strip() for line in lines if line.strip()]
    message = f"{path} has {len(texts):,} prompts; give from 1 to {MAX_PROMPTS:,}, one a line."
    check_condition(1 <= len(texts) <= MAX_PROMPTS, message)
    return texts


class Teacher:
    """A pipeline in our notation. Everything that differs between the families is here."""

    def __init__(self, source: str, precision: torch.dtype) -> None:
        loader: Any = diffusers.DiffusionPipeline
        with common.wrap_read_errors(source, "a diffusers pipeline"):
            self.family = loader.load_config(source)["_class_name"]
        message = f"{source} is a {self.family}; give a {SANA}, {SD3}, {FLUX} or {SD}."
        check_condition(self.family in (SANA, SD3, FLUX, SD), message)
        name = "unet" if self.family == SD else "transformer"
        # Gemma, T5 and some VAEs overflow in fp16, so only the denoiser ever uses it.
        self.dtype = torch.bfloat16 if precision == torch.float16 else precision
        dtypes = {name: precision, "default": self.dtype}
        with common.wrap_read_errors(source, "a diffusers pipeline"):
            self.pipe = loader.from_pretrained(source, dtype=dtypes)
        self.denoiser = getattr(self.pipe, name)
        self.has_guidance_input = self.family == FLUX and self.denoiser.config.guidance_embeds
        self.schedule = None
        if self.family == SD:
            self.schedule = common.NoiseSchedule(self.pipe.scheduler.config)
            message = f"{source} has time_cond_proj_dim, so it is distilled; give its teacher."
            check_condition(not self.denoiser.config.time_cond_proj_dim, message)

    def get_default(self, argument: str) -> Any:
        return inspect.signature(self.pipe.__call__).parameters[argument].default

    def get_default_cfg(self) -> float:
        has_no_guidance = self.family == FLUX and not self.has_guidance_input  # FLUX.1-schnell
        return 1.0 if has_no_guidance else self.get_default("guidance_scale")

    def get_latent_shape(self, size: int) -> tuple[int, int, int]:
        default = self.denoiser.config.get("sample_size") or self.pipe.default_sample_size
        side = size // self.pipe.vae_scale_factor or default
        return self.pipe.vae.config.latent_channels, side, side

    def get_shift(self, side: int) -> float:
        config = self.pipe.scheduler.config
        if config.get("use_dynamic_shifting"):  # it grows with the number of 2 x 2 patches
            keys = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
            return math.exp(calculate_shift((side // 2) ** 2, *(config[key] for key in keys)))
        return config.get("flow_shift" if config.get("use_flow_sigmas") else "shift", 1.0)

    def encode_text(self, text: str, device: torch.device) -> Condition:
        encode = partial(self.pipe.encode_prompt, text, device=device, num_images_per_prompt=1)
        if self.family == SANA:  # its pipeline prefixes an instruction, but not to the null prompt
            instruction = self.get_default("complex_human_instruction") if text else None
            tokens, mask, *_ = encode(False, complex_human_instruction=instruction)
            return {"encoder_hidden_states": tokens, "encoder_attention_mask": mask}
        if self.family == SD:
            return {"encoder_hidden_states": encode(do_classifier_free_guidance=False)[0]}
        if self.family == SD3:
            tokens, _, pooled, _ = encode(None, None, do_classifier_free_guidance=False)
        else:
            tokens, pooled, _ = encode()
        return {"encoder_hidden_states": tokens, "pooled_projections": pooled}

    @torch.no_grad()
    def encode_texts(self, texts: list[str], device: torch.device) -> Condition:
        """One row for each text, on the CPU. Only the encoders use `device`, and are then freed."""
        names = [name for name in self.pipe.components if name.startswith("text_encoder")]
        for name in names:
            getattr(self.pipe, name).to(device)
        tables: Condition = {}
        for index, text in enumerate(tqdm(texts, "Encoding", unit="prompt")):
            for key, value in self.encode_text(text, device).items():
                if key not in tables:
                    dtype = self.denoiser.dtype if value.is_floating_point() else value.dtype
                    tables[key] = torch.empty(len(texts), *value.shape[1:], dtype=dtype)
                tables[key][index] = value[0]
        self.pipe.register_modules(**dict.fromkeys(names))
        return tables

    def predict_velocity(self, x_t: Tensor, t: Tensor, condition: Condition) -> Tensor:
        def run_denoiser(x: Tensor, timestep: Tensor, **inputs: Tensor) -> Tensor:
            x = x.to(self.denoiser.dtype)
            return self.denoiser(x, timestep=timestep, **condition, **inputs).sample.float()

        if self.schedule:
            return self.schedule.predict_velocity(run_denoiser, x_t, t)
        if self.family == FLUX:  # it takes a sequence of 2 x 2 patches, each at (0, row, column)
            patches = F.pixel_unshuffle(x_t, 2)
            axis = torch.arange(patches.shape[-1], device=t.device).float()
            img_ids = torch.cartesian_prod(axis[:1], axis, axis)
            txt_ids = t.new_zeros(condition["encoder_hidden_states"].shape[1], 3)
            v = run_denoiser(patches.flatten(2).mT, t, img_ids=img_ids, txt_ids=txt_ids)
            return F.pixel_shuffle(v.mT.reshape(patches.shape), 2)
        v = run_denoiser(x_t, 1000 * t * self.denoiser.config.get("timestep_scale", 1))
        return v[:, : x_t.shape[1]]  # any further channels are a learned variance

    @torch.no_grad()
    def decode_latent(self, latent: Tensor) -> Image:
        vae = self.pipe.vae
        latent = latent / vae.config.scaling_factor + (vae.config.get("shift_factor") or 0)
        return common.convert_to_pil(vae.decode(latent.to(vae.dtype)).sample.float())[0]


def format_usage(teacher: Teacher, source: str, directory: Path, size: int, cfg: float) -> str:
    scheduler = "LCMScheduler" if teacher.schedule else "FlowMatchEulerDiscreteScheduler"
    argument = "timesteps" if teacher.schedule else "sigmas"
    binning = ", use_resolution_binning=False" if teacher.family == SANA else ""
    return f"""\
import diffusers, torch

pipe = diffusers.{teacher.family}.from_pretrained({source!r}, dtype={teacher.dtype})
pipe.to({teacher.denoiser.device.type!r})
pipe.load_lora_weights({str(directory)!r})
pipe.scheduler = diffusers.{scheduler}.from_pretrained({str(directory)!r})
options = dict(guidance_scale={cfg}, height={size}, width={size}{binning})
image = pipe("a red fox", {argument}=pipe.scheduler.config.{argument}, **options).images[0]
"""


def train(config: Config) -> None:
    check_config(config)
    texts = read_prompts(Path(str(config.prompts_file)))
    source = common.resolve_model_source(str(config.teacher))
    device = common.select_device(config.device)
    if config.precision == "auto" and device.type != "cuda":
        config = replace(config, precision="fp32")
    teacher = Teacher(source, common.select_precision(config.precision, device, 0))

    # FLUX.1-dev takes the guidance scale as an input, so there is no CFG left to distil.
    guidance = config.cfg or teacher.get_default_cfg()
    config = replace(config, teacher=source, cfg=1.0 if teacher.has_guidance_input else guidance)
    if config.cfg == 1:
        common.reject_flags(config, dict.fromkeys(["ramp", "ca"], "for a teacher without CFG"))
    tables = teacher.encode_texts([*texts, ""], device)
    if teacher.has_guidance_input:
        tables["guidance"] = torch.full((len(texts) + 1,), guidance)
    shape = teacher.get_latent_shape(config.size)
    conditions = {key: table[:-1] for key, table in tables.items()}
    prompts = dmd2_lora.Prompts(conditions, {k: table[-1] for k, table in tables.items()}, shape)
    teacher.denoiser.to(device)
    teacher.pipe.vae.to(device)
    if config.recompute is not False:
        teacher.denoiser.enable_gradient_checkpointing()

    def generate_preview(sampler: common.Sampler) -> Iterator[Image]:
        generator = torch.Generator(device).manual_seed(config.seed)
        noise = partial(torch.randn, 1, *shape, generator=generator, device=device)
        for index in itertools.islice(itertools.cycle(range(len(texts))), 10):
            condition = prompts.select_conditions(torch.tensor([index], device=device))
            yield teacher.decode_latent(sampler(teacher.predict_velocity, noise, condition, None))

    _, directory = dmd2_lora.distil(
        teacher.denoiser,
        prompts,
        config,
        teacher.get_shift(shape[-1]),
        schedule=teacher.schedule,
        velocity=teacher.predict_velocity,
        name=f"dmd2-{Path(source).name}",
        preview=generate_preview,
    )
    size = shape[-1] * teacher.pipe.vae_scale_factor
    cfg = guidance if teacher.has_guidance_input else 1.0
    usage = format_usage(teacher, source, directory.resolve(), size, cfg)
    common.log_message(f"To sample the student with diffusers:\n\n{usage}")


def main() -> None:
    common.run_command(Config, train, __doc__, memory_flag="--batch-size, --size or --rank")


if __name__ == "__main__":
    main()
