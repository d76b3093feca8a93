"""NoiseSchedule, against closed forms and diffusers' schedulers."""

import itertools
import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from nanoturbo.messages import UserError
from nanoturbo.noise_schedule import NoiseSchedule

PREDICTION_TYPES = ["epsilon", "v_prediction", "sample"]
CONFIGS = [
    {},
    {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012},
    {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "sample"},
    {"beta_schedule": "sigmoid"},
    {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction"},
    {"trained_betas": [0.01 * (index + 1) for index in range(30)], "num_train_timesteps": 30},
]
SHAPE = (2, 3, 4, 4)


def run_toy_network(x, index):
    return torch.sin(x + torch.as_tensor(index).view(-1, 1, 1, 1) / 300)


def predict_toy_velocity(schedule, x_t, t):
    return schedule.predict_velocity(run_toy_network, x_t, torch.full((len(x_t),), t))


def sample_euler(schedule, noise, timesteps):
    x = math.hypot(timesteps[0], 1 - timesteps[0]) * noise
    for t, t_next in itertools.pairwise([*timesteps, 0]):
        x = x + (t_next - t) * predict_toy_velocity(schedule, x, t)
    return x


def test_default_timesteps_follow_the_linear_betas():
    alpha_bar = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0)
    sigma = ((1 - alpha_bar) / alpha_bar).sqrt()
    assert NoiseSchedule({}).timesteps == pytest.approx((sigma / (1 + sigma)).tolist(), abs=1e-12)


@pytest.mark.parametrize("prediction_type", PREDICTION_TYPES)
@given(t=st.floats(0.011, 0.99))
def test_exact_network_gives_exact_velocity(prediction_type, t):
    x0, noise = torch.randn(2, *SHAPE)
    sigma = t / (1 - t)
    alpha_bar = 1 / (1 + sigma**2)
    signal_scale, noise_scale = alpha_bar**0.5, (1 - alpha_bar) ** 0.5
    v_target = signal_scale * noise - noise_scale * x0
    targets = {"epsilon": noise, "sample": x0, "v_prediction": v_target}

    def run_network(x, index):
        assert_close(x, signal_scale * x0 + noise_scale * noise)
        return targets[prediction_type]

    schedule = NoiseSchedule({"prediction_type": prediction_type})
    v = schedule.predict_velocity(run_network, (1 - t) * x0 + t * noise, torch.full((2,), t))
    assert_close(v, noise - x0, atol=1e-4, rtol=0)


@pytest.mark.parametrize("config", CONFIGS)
def test_training_timesteps_map_to_their_indices(config):
    schedule = NoiseSchedule(config)
    indices = torch.arange(len(schedule.timesteps))
    actual = schedule.interpolate_index(torch.tensor(schedule.timesteps))
    assert_close(actual, indices.float(), atol=0.01, rtol=0)
    assert [schedule.find_index(t) for t in schedule.timesteps] == indices.tolist()
    restored = NoiseSchedule(json.loads(json.dumps(schedule.config)))
    assert restored.timesteps == schedule.timesteps


def test_index_is_linear_in_log_sigma_and_clamped():
    schedule = NoiseSchedule({})
    low, high = (t / (1 - t) for t in schedule.timesteps[1:3])
    sigma = low**0.25 * high**0.75
    timesteps = [-1, 0, sigma / (1 + sigma), 1, 2]
    actual = schedule.interpolate_index(torch.tensor(timesteps))
    assert actual.tolist() == pytest.approx([0, 0, 1.75, 999, 999], abs=1e-4)
    expected = [schedule.timesteps[index] for index in (0, 0, 2, 999, 999)]
    assert schedule.round_timesteps(timesteps) == expected


@pytest.mark.parametrize("prediction_type", PREDICTION_TYPES)
@pytest.mark.parametrize("config", CONFIGS)
def test_velocity_and_gradient_are_finite_beyond_the_table(config, prediction_type):
    schedule = NoiseSchedule(config | {"prediction_type": prediction_type})
    t = torch.tensor([-0.5, 0, 1e-9, 1 - 1e-7, 1, 1.5])
    x_t = torch.randn(6, 3, 4, 4, requires_grad=True)
    v = schedule.predict_velocity(lambda x, index: run_toy_network(x, index).bfloat16(), x_t, t)
    v.sum().backward()
    assert v.dtype == torch.float32
    assert v.isfinite().all() and x_t.grad.isfinite().all()


def test_later_calls_neither_read_values_nor_copy_from_the_host():
    class RequireMetaInputs(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert all(value.is_meta for value in args if isinstance(value, torch.Tensor))
            return function(*args, **kwargs or {})

    schedule = NoiseSchedule({})
    x_t = torch.empty(SHAPE, device="meta")  # reading a value from a meta tensor raises
    t = torch.empty(2, device="meta")
    schedule.predict_velocity(run_toy_network, x_t, t)
    with RequireMetaInputs():
        assert schedule.predict_velocity(run_toy_network, x_t, t).shape == SHAPE


@pytest.mark.parametrize(
    "option",
    [
        {"_class_name": "FlowMatchEulerDiscreteScheduler"},
        {"_class_name": "EDMEulerScheduler"},
        {"_class_name": "ScoreSdeVeScheduler"},
        {"variance_type": "learned_range"},
        {"prediction_type": "flow_prediction"},
        {"predict_epsilon": False},
        {"use_flow_sigmas": True},
        {"timestep_type": "continuous"},
        {"beta_schedule": "laplace"},
        {"trained_betas": [0, 0.1]},
        {"beta_end": 2},
    ],
)
def test_unsupported_option_is_named(option):
    with pytest.raises(UserError, match=next(iter(option))):
        NoiseSchedule(option)


@pytest.mark.parametrize(("steps", "expected"), [(1, [800]), (2, [800, 0]), (4, [800, 355, 88, 0])])
def test_ddim_spacing_is_quadratic(steps, expected):
    schedule = NoiseSchedule({})
    assert schedule.get_ddim_timesteps(steps) == [schedule.timesteps[index] for index in expected]


@given(st.integers(1, 1000))
def test_ddim_timesteps_strictly_decrease(steps):
    timesteps = NoiseSchedule({}).get_ddim_timesteps(steps)
    assert len(timesteps) == steps
    assert all(t > t_next for t, t_next in itertools.pairwise([*timesteps, 0]))


def test_too_many_ddim_steps_names_the_flag():
    with pytest.raises(UserError, match=r"--infer-steps \(1001\)"):
        NoiseSchedule({}).get_ddim_timesteps(1001)


@pytest.mark.peers
@pytest.mark.parametrize("config", CONFIGS)
def test_timesteps_match_diffusers(config):
    from diffusers import DDPMScheduler

    scheduler = DDPMScheduler(**config)
    t = torch.tensor(NoiseSchedule(scheduler.config).timesteps)
    assert_close((1 - t) / torch.hypot(t, 1 - t), scheduler.alphas_cumprod.sqrt())


@pytest.mark.peers
@pytest.mark.parametrize(
    "name",
    [
        *("DDPM", "DDIM", "PNDM", "LCM", "TCD", "SASolver", "EulerDiscrete", "HeunDiscrete"),
        *("EulerAncestralDiscrete", "KDPM2Discrete", "LMSDiscrete", "DEISMultistep"),
        *("UniPCMultistep", "DPMSolverMultistep", "DPMSolverSinglestep"),
    ],
)
def test_missing_keys_take_the_class_defaults(name):
    import diffusers

    scheduler = getattr(diffusers, f"{name}Scheduler")()
    schedule = NoiseSchedule({"_class_name": f"{name}Scheduler"})
    assert schedule.config == NoiseSchedule(scheduler.config).config


@pytest.mark.peers
@pytest.mark.parametrize(
    "name",
    [
        *("FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete", "EDMEuler", "EDMDPMSolverMultistep"),
        *("ScoreSdeVe", "CMStochasticIterative", "SCM", "DDPMWuerstchen", "CogVideoXDDIM"),
    ],
)
def test_other_scheduler_families_are_rejected_without_a_class_name(name):
    import diffusers

    config = dict(getattr(diffusers, f"{name}Scheduler")().config)
    config.pop("_class_name", None)
    with pytest.raises(UserError, match="Unsupported scheduler option"):
        NoiseSchedule(config)


@pytest.mark.peers
@pytest.mark.parametrize("prediction_type", PREDICTION_TYPES)
@pytest.mark.parametrize("steps", [1, 4, 50])
def test_euler_on_ddim_timesteps_equals_ddim(prediction_type, steps):
    from diffusers import DDIMScheduler

    schedule = NoiseSchedule({"prediction_type": prediction_type})
    timesteps = schedule.get_ddim_timesteps(steps)
    indices = [schedule.find_index(t) for t in reversed(timesteps)]
    # DDIMScheduler spaces its steps uniformly, so it gets a table of only these noise levels.
    alpha_bar = DDIMScheduler().alphas_cumprod[indices].double()
    betas = 1 - alpha_bar / torch.cat([torch.ones(1), alpha_bar[:-1]])
    scheduler = DDIMScheduler(
        steps, trained_betas=betas.tolist(), clip_sample=False, prediction_type=prediction_type
    )
    scheduler.set_timesteps(steps)
    x = noise = torch.randn(SHAPE)
    for step in scheduler.timesteps:
        x = scheduler.step(run_toy_network(x, indices[step]), step, x).prev_sample
    assert_close(sample_euler(schedule, noise, timesteps), x, atol=1e-4, rtol=1e-4)


@pytest.mark.peers
def test_euler_from_zero_snr_equals_ddim():
    from diffusers import DDIMScheduler

    scheduler = DDIMScheduler(**CONFIGS[4], clip_sample=False, timestep_spacing="trailing")
    scheduler.set_timesteps(10)
    x = noise = torch.randn(SHAPE)
    for index in scheduler.timesteps:
        x = scheduler.step(run_toy_network(x, index), index, x).prev_sample
    schedule = NoiseSchedule(scheduler.config)
    timesteps = [schedule.timesteps[index] for index in scheduler.timesteps]
    assert timesteps[0] == 1
    assert_close(sample_euler(schedule, noise, timesteps), x, atol=1e-4, rtol=1e-4)


@pytest.mark.peers
@pytest.mark.parametrize("config", CONFIGS)
def test_lcm_scheduler_equals_renoise(config):
    from diffusers import LCMScheduler

    schedule = NoiseSchedule(config)
    timesteps = schedule.round_timesteps([0.9, 0.675, 0.45, 0.225])
    Path("scheduler_config.json").write_text(json.dumps(schedule.get_lcm_config(timesteps)))
    scheduler = LCMScheduler.from_pretrained(Path.cwd())
    scheduler.set_timesteps(timesteps=scheduler.config.timesteps)
    torch.manual_seed(1)
    expected = torch.randn(SHAPE)
    for index in scheduler.timesteps:
        expected = scheduler.step(run_toy_network(expected, index), index, expected).prev_sample

    torch.manual_seed(1)
    x = math.hypot(timesteps[0], 1 - timesteps[0]) * torch.randn(SHAPE)
    for t, t_next in itertools.pairwise([*timesteps, 0]):
        x0 = x - t * predict_toy_velocity(schedule, x, t)
        x = (1 - t_next) * x0 + t_next * torch.randn(SHAPE)
    assert_close(x, expected, atol=1e-4, rtol=1e-4)
