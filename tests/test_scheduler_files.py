"""The scheduler that is saved with an adapter. test_all.py runs a DDPM's through diffusers."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from common import Sampler
from conftest import create_inputs, create_tiny_model, read_tree
from nanoturbo.noise_schedule import NoiseSchedule
from nanoturbo.scheduler_files import format_diffusers_usage, write_scheduler


@pytest.mark.peers
@pytest.mark.parametrize("method", ["euler", "renoise"])
def test_diffusers_flow_scheduler_reproduces_our_sampler(method):
    from diffusers import FlowMatchEulerDiscreteScheduler

    model = create_tiny_model()
    x, _, y = create_inputs()
    sampler = Sampler(method, 4, shift=3)
    torch.manual_seed(1)
    expected = sampler(model, lambda: torch.randn_like(x), y, None)

    write_scheduler(Path("run"), method, sampler.get_timesteps()[:-1], None)
    scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained("run")
    scheduler.set_timesteps(sigmas=scheduler.config.sigmas)
    torch.manual_seed(1)
    x = torch.randn_like(x)
    for t in scheduler.timesteps:
        x = scheduler.step(model(x, t.expand(2) / 1000, y), t, x).prev_sample
    assert_close(x, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("method, schedule", [("ab2", None), ("euler", NoiseSchedule({}))])
def test_no_scheduler_is_written_where_diffusers_has_no_equivalent(method, schedule):
    write_scheduler(Path(), method, [0.9, 0.5], schedule)
    assert not read_tree(".")


def test_usage_quotes_any_path():
    name = 'it\'s "my" run'
    assert name in compile(format_diffusers_usage("teacher", Path(name)), "", "exec").co_consts
