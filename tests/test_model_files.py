"""Saving, finding and loading models."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import common
from common import ModelMetadata, Sampler, UserError
from conftest import TINY_ARCH, create_inputs, create_tiny_model
from nanoturbo.files import read_json, write_json
from nanoturbo.model_files import (
    SHIPPED_MODELS,
    find_model_version,
    infer_pixeldit_config,
    is_hub_id,
    parse_label,
)
from nanoturbo.pixeldit import PixelDiT, PixelDiTConfig
from nanoturbo.run_directory import get_weights_path


def test_saved_model_keeps_its_architecture_and_metadata():
    model = create_tiny_model(
        replace(TINY_ARCH, post_modulation=True, positions=4, predicts="image")
    )
    card = ModelMetadata("shapes", 8, Sampler("euler", 7, 2.0, shift=3.0), 8, 2, 3, True, [*"aéc"])
    common.save_model(Path("run/model.safetensors"), model, card)
    loaded = common.load_model("run")
    inputs = create_inputs()
    assert (loaded.arch, loaded.card) == (model.arch, card)
    assert torch.equal(loaded(*inputs), model(*inputs))


def test_saved_unet_keeps_its_schedule_and_omits_diffusers_source_path(tiny_files):
    path = Path("ddpm/unet/config.json")
    write_json(path, read_json(path) | {"_name_or_path": str(Path.cwd())})
    write_json(Path("ddpm/scheduler/scheduler_config.json"), {"prediction_type": "v_prediction"})
    model = common.load_model("ddpm")
    common.save_model(Path("unet.safetensors"), model, model.card)
    loaded = common.load_model("unet.safetensors")
    inputs = create_inputs()
    assert loaded.card == model.card
    assert_close(loaded(*inputs), model(*inputs))
    assert os.fsencode(Path.cwd()) not in Path("unet.safetensors").read_bytes()


def test_xl_has_the_released_size_and_its_config_is_inferred_from_its_tensors():
    xl = PixelDiTConfig(1152, 16, 26, 16, 16, 4, 1000)
    with torch.device("meta"):
        weights = PixelDiT(xl).state_dict()
    assert (len(weights), sum(w.numel() for w in weights.values())) == (392, 797_383_203)
    assert infer_pixeldit_config(weights) == xl


def test_nvidia_checkpoint_gives_its_ema_and_must_have_every_tensor():
    ema, online = (create_tiny_model().state_dict() for _ in range(2))
    weights = {f"ema_denoiser.{key}": value for key, value in ema.items()}
    weights |= {f"denoiser.{key}": value for key, value in online.items()}
    weights["diffusion_trainer.proj.0.0.weight"] = torch.zeros(2, 2)
    torch.save({"state_dict": weights, "epoch": 320}, "complete.ckpt")
    assert_close(common.load_model("complete.ckpt").state_dict(), ema, atol=0, rtol=0)
    del weights["ema_denoiser.patch_blocks.1.norm2.weight"]
    torch.save({"state_dict": weights}, "incomplete.ckpt")
    with pytest.raises(UserError, match="patch_blocks.1.norm2.weight"):
        common.load_model("incomplete.ckpt")


@pytest.mark.parametrize(
    "name, size, cfg, nvidia_interval, shift",
    [
        ("imagenet256_pixeldit_xl_epoch80.ckpt", 256, 3.25, (0.1, 1.0), 1),
        ("imagenet256_pixeldit_xl_epoch160.ckpt", 256, 3.25, (0.1, 1.0), 1),
        ("imagenet256_pixeldit_xl_epoch320.ckpt", 256, 2.75, (0.1, 0.9), 1),
        ("imagenet512_pixeldit_xl.ckpt", 512, 3.5, (0.1, 1.0), 2),
    ],
)
def test_nvidia_checkpoints_get_their_published_sampler(name, size, cfg, nvidia_interval, shift):
    weights = {f"ema_denoiser.{k}": v for k, v in create_tiny_model().state_dict().items()}
    torch.save({"state_dict": weights}, name)
    card = common.load_model(name).card
    low, high = nvidia_interval  # with t=0 as noise
    assert card.size == size and card.sampler.interval == pytest.approx((1 - high, 1 - low))
    assert replace(card.sampler, interval=None) == Sampler("ab2", 100, cfg, shift=shift)


def test_shipped_teachers_keep_the_hashes_that_adapters_store():
    hashes = [common.hash_weights(common.load_model(name).state_dict()) for name in SHIPPED_MODELS]
    assert hashes == ["2bda548b323bf3d7", "315a343ff1980e1b", "db285f2b78eb7492"]


def test_shipped_image_teacher_has_class_names():
    assert common.load_model("shapes").card.class_names == common.open_data("shapes").class_names


def test_unusable_source_error_names_the_remedy(tiny_files):
    model = create_tiny_model()
    common.save_model(get_weights_path(Path("run"), 5), model, model.card)
    for source, message in [
        ("missing", "no model at missing; give its location with --init"),
        ("run", "unfinished run; resume it, or use --init run.*step-000005"),
        ("dino.safetensors", "does not hold a PixelDiT"),
    ]:
        with pytest.raises(UserError, match=message):
            common.load_model(source, "--init")


def test_local_paths_are_never_hub_ids():
    Path("models").mkdir()
    assert is_hub_id("google/ddpm-cifar10-32")
    paths = ["models/a", "runs/a", "other/a.safetensors", "./a", "../a", "a/b/c", Path("a/b")]
    assert not any(map(is_hub_id, paths))


def test_earlier_weights_of_a_run_are_found_by_their_hash():
    models = {get_weights_path(Path("run"), step): create_tiny_model() for step in (1, 2)}
    for path, model in models.items():
        common.save_model(path, model, model.card)
    for path, model in models.items():
        for source in ("run", "run/model.safetensors"):
            assert find_model_version(source, common.hash_weights(model.state_dict())) == str(path)
    assert find_model_version("run", "unknown") == "run"


def test_label_is_a_class_name_or_else_an_index():
    assert [parse_label(text, ["cat", "0", "dog"]) for text in ("dog", "0", "2")] == [2, 1, 2]
    for text in ("3", "-1", "bird"):
        with pytest.raises(UserError, match="--label .* from 0 to 2 or a name: cat, 0, dog"):
            parse_label(text, ["cat", "0", "dog"])
