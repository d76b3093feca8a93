import copy
import json
import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from conftest import ROOT, randomize
from nanoturbo.adapter_files import read_adapter, write_adapter
from nanoturbo.files import read_json, write_json
from nanoturbo.messages import UserError
from nanoturbo.weights import read_weights, write_weights

DIRECTORY = Path("lora")
FILES = ["adapter_model", "adapter_kohya", "pytorch_lora_weights"]
RANKS = {"conv": 2, "proj": 2, "block.to_out": 3}


class Network(nn.Module):
    """The name `proj` is also a suffix of `block.proj`."""

    def __init__(self, width=6):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, stride=2, padding=1)
        self.embedding = nn.Embedding(1, 4)
        self.proj = nn.Linear(4, width)
        self.block = nn.ModuleDict({"proj": nn.Linear(width, 5), "to_out": nn.Linear(5, 7)})

    def forward(self, x):
        x = self.conv(x).flatten(2).mT + self.embedding.weight
        return self.block.to_out(self.block.proj(self.proj(x).tanh()))


def create_factors(model, ranks=RANKS):
    factors = {}
    for name, rank in ranks.items():
        output_width, input_width, *kernel = model.get_submodule(name).weight.shape
        A = torch.randn(rank, input_width, *kernel) / 4
        factors[name] = A, torch.randn(output_width, rank, *(1 for _ in kernel)) / 4
    return factors


@torch.no_grad()
def merge_adapter(model, path):
    model = copy.deepcopy(model)
    for name, (A, B, scale) in read_adapter(Path(path)).match_layers(model).items():
        weight = model.get_submodule(name).weight
        weight += scale * (B.flatten(1) @ A.flatten(1)).view_as(weight)
    return model


def assert_same_output(model, path, adapted):
    x = torch.randn(2, 3, 6, 6)
    expected = adapted.eval()(x)
    assert_close(merge_adapter(model, path)(x), expected, atol=1e-5, rtol=0)
    assert (expected - model(x)).abs().max() > 1e-3


def create_peft_model(model, **options):
    import peft

    options = {"r": 2, "lora_alpha": 6, "target_modules": ["proj", "to_out"]} | options
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options))
    randomize(nn.ParameterList(p for p in adapted.parameters() if p.requires_grad))
    return adapted


@given(st.dictionaries(st.sampled_from([*RANKS, "block.proj"]), st.integers(1, 4), min_size=1))
def test_each_written_file_returns_the_factors_and_metadata(ranks):
    model = Network()
    factors = create_factors(model, ranks)
    write_adapter(DIRECTORY, factors, {"teacher": "shapes"}, "unet")
    for path in [DIRECTORY, *(DIRECTORY / f"{name}.safetensors" for name in FILES)]:
        adapter = read_adapter(path)
        assert adapter.metadata == {"format": 1, "teacher": "shapes"}
        actual = {name: tuple(value) for name, value in adapter.match_layers(model).items()}
        assert_close(actual, {name: (*pair, 1.0) for name, pair in factors.items()}, atol=0, rtol=0)


def test_kohya_file_holds_the_same_update():
    model = Network()
    write_adapter(DIRECTORY, create_factors(model), {}, "unet")
    merged = merge_adapter(model, DIRECTORY)
    weights, _ = read_weights(DIRECTORY / "adapter_kohya.safetensors")
    for name in RANKS:
        stem = "lora_unet_" + name.replace(".", "_")
        down = weights.pop(f"{stem}.lora_down.weight")
        up = weights.pop(f"{stem}.lora_up.weight")
        alpha = weights.pop(f"{stem}.alpha")
        assert alpha.shape == ()
        update = alpha / len(down) * torch.tensordot(up.flatten(1), down, 1)
        assert_close(model.get_submodule(name).weight + update, merged.get_submodule(name).weight)
    assert not weights


def test_format1_adapter_loads_and_is_rewritten_identically():
    with tarfile.open(ROOT / "tests/fixtures/format1.tar.xz") as archive:
        archive.extractall()
    released = Path("runs/dmd2-repa-dino-photos")
    adapter = read_adapter(released)
    assert {factors.scale for factors in adapter.factors.values()} == {1}
    names = read_json(released / "adapter_config.json")["target_modules"]
    factors = {name: adapter.factors[f"base_model.model.{name}"][:2] for name in names}
    write_adapter(DIRECTORY, factors, adapter.metadata, "transformer")
    for name in ("adapter_model.safetensors", "adapter_kohya.safetensors"):
        assert (DIRECTORY / name).read_bytes() == (released / name).read_bytes()


@pytest.mark.parametrize("alpha, scale", [({"alpha": torch.tensor(2.0)}, 0.5), ({}, 1)])
@pytest.mark.parametrize(
    "stem",
    ["lora_unet_block_to_out", "lora_unet__orig_mod_block_to_out", "diffusion_model.block.to_out"],
)
def test_single_kohya_pt_file_uses_its_alpha(stem, alpha, scale):
    model = Network()
    tensors = {"lora_down.weight": torch.randn(4, 5), "lora_up.weight": torch.randn(7, 4)} | alpha
    torch.save({f"{stem}.{key}": value for key, value in tensors.items()}, "kohya.pt")
    write_json(Path("adapter_config.json"), {"r": 4, "lora_alpha": 99})  # another adapter's
    update = scale * tensors["lora_up.weight"] @ tensors["lora_down.weight"]
    actual = merge_adapter(model, "kohya.pt").block.to_out.weight
    assert_close(actual, model.block.to_out.weight + update)


def test_ambiguous_kohya_name_is_an_error_and_is_never_written():
    model = Network()
    write_adapter(DIRECTORY, create_factors(model), {}, "unet")
    model.block_to_out = nn.Linear(5, 7)
    with pytest.raises(UserError, match="ambiguous.*block.to_out or block_to_out"):
        merge_adapter(model, DIRECTORY / "adapter_kohya.safetensors")
    factors = create_factors(model, {"block.to_out": 1, "block_to_out": 2})
    write_adapter(DIRECTORY, factors, {}, "unet")
    actual = read_adapter(DIRECTORY / "adapter_kohya.safetensors").match_layers(model)
    assert_close({name: value[:2] for name, value in actual.items()}, factors)


def test_wrapper_prefixes_are_ignored_on_both_sides():
    model = Network()
    wrapped = nn.ModuleDict({"module": torch.compile(model)})
    ranks = {f"module._orig_mod.{name}": rank for name, rank in RANKS.items()}
    write_adapter(DIRECTORY, create_factors(wrapped, ranks), {}, "unet")
    assert not any(b"_orig_mod" in path.read_bytes() for path in DIRECTORY.iterdir())
    assert read_adapter(DIRECTORY).match_layers(model).keys() == RANKS.keys()
    assert read_adapter(DIRECTORY).match_layers(wrapped).keys() == ranks.keys()


def test_adapter_for_another_architecture_is_an_error():
    write_adapter(DIRECTORY, create_factors(Network()), {}, "unet")
    with pytest.raises(UserError, match="another model: A and B of proj"):
        merge_adapter(Network(width=8), DIRECTORY)
    model = Network()
    del model.block
    with pytest.raises(UserError, match="block.to_out, which is not a Linear"):
        merge_adapter(model, DIRECTORY)
    model.conv = nn.Conv2d(6, 4, 3, groups=2)
    with pytest.raises(UserError, match="grouped convolution"):
        merge_adapter(model, DIRECTORY)


@pytest.mark.parametrize(
    "keys, cause",
    [
        ([], "no layers"),
        (["unet.proj.lora_A.weight"], "only part of the factors"),
        (["lora_unet_proj.dora_scale"], "dora_scale"),
        (["lora_unet_proj.hada_w1_a"], "hada_w1_a"),
        (["proj.lora_A.weight", "proj.lora_down.weight"], "two names"),
        (["lora_te_proj.lora_down.weight", "lora_te_proj.lora_up.weight"], "lora_te_proj"),
        ([f"{p}proj.lora_{side}.weight" for p in ("", "unet.") for side in "AB"], "twice"),
    ],
)
def test_every_tensor_is_accounted_for(keys, cause):
    write_weights(Path("a.safetensors"), dict.fromkeys(keys, torch.ones(4, 4)), {})
    with pytest.raises(UserError, match=cause):
        merge_adapter(Network(width=4), "a.safetensors")


@pytest.mark.parametrize(
    "option, value",
    [
        ("init_lora_weights", "corda"),
        ("init_lora_weights", "loftq"),
        ("init_lora_weights", "pissa_niter_4"),
        ("peft_type", "ADALORA"),
        ("r", 5),
        ("future_option", True),
        ("future_scale", 0),
    ],
)
def test_unsupported_config_value_is_named(option, value):
    write_adapter(DIRECTORY, create_factors(Network()), {}, "unet")
    path = DIRECTORY / "adapter_config.json"
    write_json(path, read_json(path) | {"unset_future_option": None, option: value})
    with pytest.raises(UserError, match=f" {option}={value!r}"):
        read_adapter(DIRECTORY)


def test_peft_file_needs_its_config_unless_it_is_ours():
    write_adapter(DIRECTORY, create_factors(Network()), {}, "unet")
    (DIRECTORY / "adapter_config.json").unlink()
    assert {factors.scale for factors in read_adapter(DIRECTORY).factors.values()} == {1}
    torch.save(read_weights(DIRECTORY / "adapter_model.safetensors")[0], "adapter_model.bin")
    with pytest.raises(UserError, match="needs its adapter_config.json"):
        read_adapter(Path("adapter_model.bin"))


def test_directory_without_an_adapter_is_an_error():
    with pytest.raises(UserError, match="has no adapter_model.safetensors"):
        read_adapter(Path())


@pytest.mark.peers
def test_peft_loads_our_adapter_on_exactly_our_layers():
    import peft

    model = Network()
    write_adapter(DIRECTORY, create_factors(model), {}, "unet")
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(model), DIRECTORY)
    assert set(adapted.base_model.targeted_module_names) == set(RANKS)
    assert_same_output(model, DIRECTORY, adapted)


@pytest.mark.peers
@pytest.mark.parametrize("safe_serialization", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["conv", "proj"], "lora_dropout": 0.5},
        {"use_rslora": True, "init_lora_weights": "gaussian"},
        {"rank_pattern": {"proj": 4}, "alpha_pattern": {"^proj": 1, "out": 9, "block.*": 3}},
        {"use_rslora": True, "rank_pattern": {"to_out": 3}, "exclude_modules": ["block.proj"]},
        {"init_lora_weights": "orthogonal"},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": False},
    ],
)
def test_peft_adapter_gives_pefts_output(options, safe_serialization):
    model = Network()
    adapted = create_peft_model(model, **options)
    adapted.save_pretrained(DIRECTORY, safe_serialization=safe_serialization)
    assert_same_output(model, DIRECTORY, adapted)


@pytest.mark.peers
@pytest.mark.parametrize(
    "options, cause",
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias='all'"),
        ({"modules_to_save": ["conv"]}, "modules_to_save"),
        ({"target_modules": ["embedding"]}, "embedding"),
    ],
)
def test_unsupported_peft_variant_is_named(options, cause):
    create_peft_model(Network(), **options).save_pretrained(DIRECTORY)
    with pytest.raises(UserError, match=cause):
        read_adapter(DIRECTORY)


def create_pipeline(component):
    """A tiny diffusers pipeline, its denoiser, that denoiser's inputs, and some of its layers."""
    import diffusers

    x = torch.randn(2, 4, 4, 4)
    text = torch.randn(2, 5, 8)
    inputs = {"encoder_hidden_states": text, "timestep": torch.tensor([100.0, 900.0])}
    unused = {"vae": None, "text_encoder": None, "tokenizer": None}
    if component == "unet":
        model = diffusers.UNet2DConditionModel(
            sample_size=4,
            block_out_channels=(8,),
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("UpBlock2D",),
            layers_per_block=1,
            norm_num_groups=2,
            attention_head_dim=2,
            cross_attention_dim=8,
        )
        unused |= {"safety_checker": None, "feature_extractor": None, "scheduler": None}
        pipeline = diffusers.StableDiffusionPipeline(unet=model, **unused)
        layers = ["conv_in", "mid_block.attentions.0.transformer_blocks.0.attn1.to_v"]
        return pipeline, model.eval(), inputs | {"sample": x}, layers
    model = diffusers.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=4,
        num_layers=1,
        num_cross_attention_heads=2,
        cross_attention_head_dim=4,
        cross_attention_dim=8,
        caption_channels=8,
    )
    pipeline = diffusers.SanaPipeline(transformer=model, scheduler=None, **unused)
    layers = ["proj_out", "transformer_blocks.0.attn1.to_v"]
    return pipeline, model.eval(), inputs | {"hidden_states": x}, layers


def assert_matches_pipeline(pipeline, model, inputs):
    base_output = model(**inputs).sample
    actual = merge_adapter(model, DIRECTORY / "pytorch_lora_weights.safetensors")(**inputs).sample
    pipeline.load_lora_weights(DIRECTORY, weight_name="pytorch_lora_weights.safetensors")
    assert_close(actual, model(**inputs).sample, atol=1e-5, rtol=0)
    assert (actual - base_output).abs().max() > 1e-3


@pytest.mark.peers
@pytest.mark.parametrize("component", ["unet", "transformer"])
def test_diffusers_pipeline_loads_our_adapter(component):
    pipeline, model, inputs, layers = create_pipeline(component)
    factors = create_factors(model, dict(zip(layers, [2, 3], strict=True)))
    write_adapter(DIRECTORY, factors, {}, component)
    assert_matches_pipeline(pipeline, model, inputs)


@pytest.mark.peers
@pytest.mark.parametrize(
    "component, layout",
    [("unet", "metadata"), ("unet", "plain"), ("unet", "down_up"), ("transformer", "metadata")],
)
def test_diffusers_file_gives_the_pipelines_output(component, layout):
    import peft
    from diffusers.utils import convert_state_dict_to_diffusers

    pipeline, model, inputs, layers = create_pipeline(component)
    if layout == "down_up":
        layers.remove("conv_in")  # diffusers has this layout only for attention layers
    config = peft.LoraConfig(r=2, lora_alpha=6, alpha_pattern={"to_v": 3}, target_modules=layers)
    adapted = copy.deepcopy(model)
    adapted.add_adapter(config)
    weights = peft.get_peft_model_state_dict(randomize(adapted))
    if layout == "down_up":
        weights = convert_state_dict_to_diffusers(weights)
    arguments = {f"{component}_lora_layers": weights}
    if layout == "metadata":
        arguments[f"{component}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(DIRECTORY, **arguments)
    assert_matches_pipeline(pipeline, model, inputs)


@pytest.mark.peers
def test_file_from_save_lora_adapter_gives_the_models_output():
    import peft

    _, model, inputs, layers = create_pipeline("transformer")
    adapted = copy.deepcopy(model)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=layers, init_lora_weights=False)
    adapted.add_adapter(config)
    adapted.save_lora_adapter(DIRECTORY)
    actual = merge_adapter(model, DIRECTORY)(**inputs).sample
    assert_close(actual, adapted(**inputs).sample, atol=1e-5, rtol=0)


def test_unsupported_option_in_a_diffusers_header_is_named():
    path = Path("a.safetensors")
    config = json.dumps({"unet.r": 4, "unet.init_lora_weights": "pissa"})
    weights = {f"unet.proj.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}
    write_weights(path, weights, {}, lora_adapter_metadata=config)
    with pytest.raises(UserError, match="init_lora_weights='pissa'"):
        read_adapter(path)
