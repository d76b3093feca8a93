"""The conversion between a DDPM-style network and our velocity.

Such a network takes an index i and √ᾱ_i·x0 + √(1 - ᾱ_i)·ε. With σ = √((1 - ᾱ)/ᾱ) and
t = σ/(1 + σ), that input is x_t / √(t² + (1 - t)²): our x_t, scaled to unit variance.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoturbo.messages import UserError, check_condition

DDPM_DEFAULTS: dict[str, Any] = {
    "num_train_timesteps": 1000,
    "beta_start": 0.0001,
    "beta_end": 0.02,
    "beta_schedule": "linear",
    "trained_betas": None,
    "rescale_betas_zero_snr": False,
    "prediction_type": "epsilon",
}
LATENT_DEFAULTS = DDPM_DEFAULTS | {"beta_start": 0.00085, "beta_end": 0.012}
# The schedulers of diffusers for such networks, by the start of their class names.
DEFAULTS_BY_CLASS = {
    ("LCM", "TCD"): LATENT_DEFAULTS | {"beta_schedule": "scaled_linear"},
    ("Heun", "KDPM2", "DPMSolverSDE"): LATENT_DEFAULTS,
    ("DDPM", "DDIM", "PNDM", "Euler", "LMS", "DPM", "DEIS", "UniPC", "SASolver"): DDPM_DEFAULTS,
}
# A scheduler that was constructed in code has no `_class_name`, but flow, EDM, VE and other
# continuous-time schedulers each have one of these options.
FOREIGN_OPTIONS = ("shift", "sigma_data", "snr", "s_churn", "beta_min", "scaler", "snr_shift_scale")


def parse_scheduler_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The options that define the network's input and output. The rest configure a sampler."""
    class_name = config.get("_class_name", "DDPMScheduler")
    matches = [value for key, value in DEFAULTS_BY_CLASS.items() if class_name.startswith(key)]
    prediction_type = config.get("prediction_type", "epsilon")
    is_unsupported = dict.fromkeys(FOREIGN_OPTIONS, True) | {
        "_class_name": not matches,
        "prediction_type": prediction_type not in ("epsilon", "v_prediction", "sample"),
        "predict_epsilon": not config.get("predict_epsilon") and prediction_type == "epsilon",
        "variance_type": config.get("variance_type") in ("learned", "learned_range"),
        "timestep_type": config.get("timestep_type") != "discrete",
        "use_flow_sigmas": config.get("use_flow_sigmas"),
    }
    unsupported = [f"{key}={value!r}" for key, value in config.items() if is_unsupported.get(key)]
    check_condition(
        not unsupported,
        f"Unsupported scheduler option: {', '.join(unsupported)}. The network must take a DDPM's "
        "discrete timesteps and predict only epsilon, v_prediction or sample.",
    )
    options = {key: config.get(key, default) for key, default in matches[0].items()}
    if options["trained_betas"] is not None:
        options["trained_betas"] = [float(beta) for beta in options["trained_betas"]]
        options["num_train_timesteps"] = len(options["trained_betas"])
    return options


def compute_betas(config: Mapping[str, Any]) -> np.ndarray:
    """The noise variance that each training index adds, before any zero-SNR rescaling."""
    if config["trained_betas"] is not None:
        return np.array(config["trained_betas"])
    start, end = config["beta_start"], config["beta_end"]
    count = config["num_train_timesteps"]
    match config["beta_schedule"]:
        case "linear":
            return np.linspace(start, end, count)
        case "scaled_linear":
            return np.linspace(start**0.5, end**0.5, count) ** 2
        case "sigmoid":
            return start + (end - start) / (1 + np.exp(-np.linspace(-6, 6, count)))
        case "squaredcos_cap_v2":
            alpha_bar = np.cos((np.linspace(0, 1, count + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
            return np.minimum(1 - alpha_bar[1:] / alpha_bar[:-1], 0.999)
    raise UserError(
        f"Unsupported scheduler option: beta_schedule={config['beta_schedule']!r}. Use linear, "
        "scaled_linear, sigmoid or squaredcos_cap_v2, or give trained_betas."
    )


class NoiseSchedule:
    """The noise levels and prediction type in a diffusers scheduler's `config`. For example:

    schedule = NoiseSchedule(pipe.scheduler.config)
    v = schedule.predict_velocity(lambda x, index: pipe.unet(x, index).sample, x_t, t)
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = parse_scheduler_config(config)
        self.prediction_type: str = self.config["prediction_type"]
        betas = compute_betas(self.config)
        is_valid = len(betas) > 1 and betas.min() > 0 and betas[:-1].max() < 1 and betas[-1] <= 1
        message = "beta_start, beta_end or trained_betas must give 2 or more betas in (0, 1)."
        check_condition(is_valid, message)
        signal = np.cumprod(1 - betas) ** 0.5
        if self.config["rescale_betas_zero_snr"]:
            signal = (signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])
        noise = (1 - signal**2) ** 0.5
        self.timesteps: list[float] = (noise / (signal + noise)).tolist()  # t at each index
        self.log_sigmas = np.log(noise / signal.clip(min=1e-30))  # finite at zero SNR too
        self.device_tables: dict[torch.device, Tensor] = {}

    def interpolate_index(self, t: Tensor) -> Tensor:
        """The fractional training index of each `t`: linear in log σ, and clamped to the table."""
        if t.device not in self.device_tables:  # a CUDA graph cannot capture this copy
            self.device_tables[t.device] = torch.from_numpy(self.log_sigmas).float().to(t.device)
        table = self.device_tables[t.device]
        log_sigma = t.clamp(0, 1).logit()
        lower = (torch.searchsorted(table, log_sigma) - 1).clamp(0, len(table) - 2)
        fraction = (log_sigma - table[lower]) / (table[lower + 1] - table[lower])
        return lower + fraction.clamp(0, 1)

    def predict_velocity(
        self, network: Callable[[Tensor, Tensor], Tensor], x_t: Tensor, t: Tensor
    ) -> Tensor:
        """v = ε - x0 in fp32, from `network(x, index)`. `t` holds one value for each sample."""
        t = t.float().flatten()
        index = self.interpolate_index(t)
        # The conversions divide by t or by 1 - t.
        t = t.clamp(self.timesteps[0], min(self.timesteps[-1], 1 - 1e-6))
        t = t.view(-1, *[1] * (x_t.ndim - 1))
        scale = torch.hypot(t, 1 - t)
        x = x_t / scale
        output = network(x, index).float()
        if self.prediction_type == "epsilon":
            return (output - x_t) / (1 - t)
        if self.prediction_type == "sample":
            return (x_t - output) / t
        return (output + (2 * t - 1) * x) / scale  # the output is √ᾱ·ε - √(1 - ᾱ)·x0

    def find_index(self, t: float) -> int:
        """The training index that is nearest to `t` in log σ."""
        log_sigma = float(torch.tensor(t, dtype=torch.float64).clamp(0, 1).logit())
        return round(np.interp(log_sigma, self.log_sigmas, np.arange(len(self.timesteps))))

    def round_timesteps(self, timesteps: Iterable[float]) -> list[float]:
        return [self.timesteps[self.find_index(t)] for t in timesteps]

    def get_ddim_timesteps(self, steps: int) -> list[float]:
        """Descending timesteps with the quadratic spacing of DDIM (arXiv 2010.02502)."""
        count = len(self.timesteps)
        message = f"--infer-steps ({steps}) must be from 1 to num_train_timesteps ({count})."
        check_condition(1 <= steps <= count, message)
        if steps == 1:
            return [self.timesteps[int(0.8 * count)]]
        indices = (np.linspace(0, math.sqrt(0.8 * count), steps) ** 2).astype(int)
        indices = np.maximum(indices, np.arange(steps))  # many steps would repeat the lowest ones
        return [self.timesteps[index] for index in reversed(indices)]

    def get_lcm_config(self, timesteps: Iterable[float]) -> dict[str, Any]:
        """A scheduler_config.json under which diffusers' LCMScheduler is our renoise sampler, after
        `scheduler.set_timesteps(timesteps=scheduler.config.timesteps)`."""
        config = self.config | {
            "_class_name": "LCMScheduler",
            "clip_sample": False,
            "original_inference_steps": len(self.timesteps),
            # LCM mixes x_t into x0 with a weight of about (2·index·timestep_scaling)^-2. At index 0
            # the weight is always 1, so LCMScheduler skips a step there.
            "timestep_scaling": 1e6,
            "timesteps": [self.find_index(t) for t in timesteps],
        }
        if config["beta_schedule"] == "sigmoid":  # LCMScheduler does not implement it
            config["trained_betas"] = compute_betas(self.config).tolist()
        return config
