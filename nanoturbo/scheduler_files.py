"""A student's sampler as the settings of a stock diffusers scheduler, and code that uses them."""

from collections.abc import Sequence
from pathlib import Path

from nanoturbo.files import write_json
from nanoturbo.noise_schedule import NoiseSchedule


def write_scheduler(
    directory: Path, method: str, timesteps: Sequence[float], schedule: NoiseSchedule | None
) -> None:
    """Write scheduler_config.json, if diffusers has a scheduler for `method` at any `timesteps`.

    diffusers takes timesteps only as an argument, so the file stores them under that argument's
    name: "timesteps" for `LCMScheduler`, and "sigmas" for `FlowMatchEulerDiscreteScheduler`.
    """
    if schedule and method == "renoise":
        config = schedule.get_lcm_config(timesteps)
    elif not schedule and method in ("renoise", "euler"):
        config = {
            "_class_name": "FlowMatchEulerDiscreteScheduler",
            "shift": 1.0,  # the sigmas include any shift
            "stochastic_sampling": method == "renoise",
            "sigmas": list(timesteps),
        }
    else:
        return
    write_json(directory / "scheduler_config.json", config)


def format_diffusers_usage(teacher: str, directory: Path) -> str:
    """Python code that samples a distilled `DDPMPipeline` with diffusers and PEFT alone."""
    return f"""\
import diffusers, peft, torch

unet = diffusers.DDPMPipeline.from_pretrained({teacher!r}).unet
unet = peft.PeftModel.from_pretrained(unet, {str(directory)!r}).merge_and_unload()
scheduler = diffusers.LCMScheduler.from_pretrained({str(directory)!r})
scheduler.set_timesteps(timesteps=scheduler.config.timesteps)
x = torch.randn(16, unet.config.in_channels, unet.config.sample_size, unet.config.sample_size)
for t in scheduler.timesteps:
    x = scheduler.step(unet(x, t).sample, t, x).prev_sample  # finally, images in [-1, 1]
"""
