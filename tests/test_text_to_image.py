"""examples/text_to_image.py and docs/pretrained.md, on tiny random pipelines built offline."""

import gc
import itertools
import json
import re
import string
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
lazy import diffusers
lazy import tokenizers
lazy import transformers

import common
import dmd2_lora
from conftest import ROOT, randomize
lazy from examples import text_to_image

pytestmark = pytest.mark.peers
PROMPTS = "a red fox\nthe blue sea at night\n"  # the printed lines use the first
FLAGS = "--device cpu --steps 1 --batch-size 2 --rank 2 --head-start 1 --critic-updates 1 --lr 0.06"


def create_tokenizer():
    words = ["<pad>", "<unk>", "<s>", "</s>", *string.ascii_lowercase]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 3)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", model_max_length=24
    )


ENCODER = {"vocab_size": 30, "hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}
ENCODER |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def create_clip(model_class):
    return model_class(transformers.CLIPTextConfig(**ENCODER, projection_dim=24))


def create_t5():
    config = transformers.T5Config(
        vocab_size=30, d_model=48, d_kv=4, d_ff=8, num_layers=1, num_heads=1
    )
    return transformers.T5EncoderModel(config)


def create_vae(**options):
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[8] * 3,
        norm_num_groups=2,
        **options,
    )


def create_sana(**options):
    vae = diffusers.AutoencoderDC(
        latent_channels=20,
        encoder_block_out_channels=[20] * 3,
        decoder_block_out_channels=[20] * 3,
        encoder_layers_per_block=[1] * 3,
        decoder_layers_per_block=[1] * 3,
        scaling_factor=0.41,
    )
    transformer = diffusers.SanaTransformer2DModel(
        **{"in_channels": 20, "out_channels": 20, "num_layers": 1, "caption_channels": 24}
        | options,
        num_attention_heads=2,
        attention_head_dim=12,
        num_cross_attention_heads=2,
        cross_attention_head_dim=12,
        cross_attention_dim=24,
        sample_size=8,
    )
    scheduler = diffusers.DPMSolverMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    config = transformers.Gemma2Config(**ENCODER, num_key_value_heads=1, head_dim=8)
    gemma = transformers.Gemma2Model(config)
    return diffusers.SanaPipeline(create_tokenizer(), gemma, vae, transformer, scheduler)


def create_sd3():
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=5,
        out_channels=5,
        num_layers=2,
        attention_head_dim=12,
        num_attention_heads=2,
        joint_attention_dim=48,
        caption_projection_dim=24,
        pooled_projection_dim=48,
        pos_embed_max_size=16,
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer,
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        create_vae(latent_channels=5, scaling_factor=1.5, shift_factor=0.6),
        create_clip(transformers.CLIPTextModelWithProjection),
        create_tokenizer(),
        create_clip(transformers.CLIPTextModelWithProjection),
        create_tokenizer(),
        create_t5(),
        create_tokenizer(),
    )


def create_flux(is_dev=True):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=20,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=12,
        num_attention_heads=2,
        joint_attention_dim=48,
        pooled_projection_dim=24,
        guidance_embeds=is_dev,
        axes_dims_rope=(4, 4, 4),
    )
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=is_dev),
        create_vae(latent_channels=5, scaling_factor=0.36, shift_factor=0.6),
        create_clip(transformers.CLIPTextModel),
        create_tokenizer(),
        create_t5(),
        create_tokenizer(),
        transformer,
    )


def create_sd(prediction_type="epsilon", **options):
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        block_out_channels=[24, 24],
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=24,
        attention_head_dim=2,
        **options,
    )
    scheduler = diffusers.PNDMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type=prediction_type,
        steps_offset=1,
    )
    clip = create_clip(transformers.CLIPTextModel)
    return diffusers.StableDiffusionPipeline(
        create_vae(), clip, create_tokenizer(), unet, scheduler, None, None, None, False
    )


PIPELINES = {
    "sana": create_sana,
    "sana-learned-sigma": lambda: create_sana(out_channels=40, timestep_scale=0.001),
    "sd3": create_sd3,
    "flux-dev": create_flux,
    "flux-schnell": lambda: create_flux(is_dev=False),
    "sd": create_sd,
    "sd-v": lambda: create_sd("v_prediction"),
    "sd-lcm": lambda: create_sd(time_cond_proj_dim=8),
}


def save_pipeline(name):
    pipe = PIPELINES[name]()
    for component in pipe.components.values():
        if isinstance(component, torch.nn.Module):
            randomize(component, 0.05)
    pipe.save_pretrained(name)
    Path("prompts.txt").write_text(PROMPTS)
    return pipe


def run_example(arguments, preview_count=1):
    """Run the command, and return what it passed to `distil` and what that returned."""
    call = SimpleNamespace()
    distil = dmd2_lora.distil

    def record_call(teacher, prompts, config, shift, **options):
        vars(call).update(options, teacher=teacher, prompts=prompts, config=config)
        options["preview"] = lambda sampler: itertools.islice(call.preview(sampler), preview_count)
        call.lora, call.directory = distil(teacher, prompts, config, shift, **options)
        return call.lora, call.directory

    argv = ["text_to_image.py", *FLAGS.split(), *arguments.split()]
    with mock.patch.object(sys, "argv", argv), mock.patch.object(dmd2_lora, "distil", record_call):
        text_to_image.main()
    return call


def read_usage(capsys):
    return capsys.readouterr().err.split("To sample the student with diffusers:\n")[1]


def create_noise(shape):
    """The first preview image's noise, and one more tensor that diffusers multiplies by 0."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, *shape, generator=generator) for _ in range(5)]


def execute_with_noise(code, noise, namespace):
    """Execute diffusers code, with `noise` as the results of its calls of `torch.randn`."""
    remaining = iter(noise)

    def get_noise(shape, dtype, **options):
        x = next(remaining)
        if len(shape) == 3:
            x = diffusers.FluxPipeline._pack_latents(x, *x.shape)
        assert x.shape == shape
        return x.to(dtype)

    setup, sampling = code.rstrip().rsplit("\n", 1)
    exec(setup, namespace)
    with mock.patch.object(torch, "randn", get_noise):
        exec(sampling, namespace)
    return np.asarray(namespace["image"], float)


def read_first_preview(directory):
    grid = np.asarray(Image.open(directory / "step-000001.png"), float)
    return grid[26:90:2, 2:66:2]  # below the caption, at twice its size


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("sana", ""),
        ("sana-learned-sigma", "--timesteps 1 0.6 0.2"),
        ("sd3", "--no-recompute"),
        ("flux-dev", "--size 32 --cfg 2.5"),
        ("flux-schnell", "--size 32 --infer-steps 1"),
        ("sd", ""),
        ("sd-v", "--layers mid_block"),
    ],
)
def test_printed_lines_draw_the_preview_image(name, flags, capsys):
    save_pipeline(name)
    call = run_example(f"{name} prompts.txt {flags}")
    assert call.teacher.is_gradient_checkpointing == ("--no-recompute" not in flags)
    usage = read_usage(capsys)
    noise = create_noise(call.prompts.shape)
    preview = read_first_preview(call.directory)

    student_image = execute_with_noise(usage, noise, {})
    assert np.abs(student_image - preview).max() <= 1
    assert np.abs(student_image - preview).mean() < 0.02
    teacher_image = execute_with_noise(re.sub(".*load_lora_weights.*", "", usage), noise, {})
    assert np.abs(teacher_image - preview).mean() > 1


@pytest.mark.parametrize("name", ["sana", "sd3", "flux-dev", "sd"])
def test_distilled_guidance_equals_the_default_of_the_pipeline(name):
    """One stock Euler or DDIM step checks the scale, the null prompt and the velocity."""
    pipe = save_pipeline(name)
    for component in pipe.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    call = run_example(f"{name} prompts.txt --size 32")
    noise = create_noise(call.prompts.shape)[0]
    options = {
        "height": 32,
        "width": 32,
        "num_inference_steps": 1,
        "output_type": "latent",
        "latents": noise,
    }
    if name == "sd":
        pipe.scheduler = diffusers.DDIMScheduler.from_config(
            pipe.scheduler.config, clip_sample=False, set_alpha_to_one=True, steps_offset=500
        )
        sampler = common.Sampler(
            "euler", 1, call.config.cfg, timesteps=[call.schedule.timesteps[500]]
        )
    else:
        pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        sampler = common.Sampler("euler", 1, call.config.cfg)
    if name == "sana":
        options["use_resolution_binning"] = False
    if name == "flux-dev":
        options["latents"] = pipe._pack_latents(noise, *noise.shape)
    expected = pipe("the blue sea at night", **options).images
    if name == "flux-dev":
        expected = pipe._unpack_latents(expected, 32, 32, 4)

    def predict_velocity(x_t, t, y):
        return call.velocity(x_t, t, call.prompts.select_conditions(y))

    actual = sampler(predict_velocity, lambda: noise, torch.tensor([1]), torch.tensor(2))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["sana", "sd3"])
def test_student_timesteps_have_the_static_shift_of_the_scheduler(name):
    save_pipeline(name)
    directory = run_example(f"{name} prompts.txt").directory
    sigmas = common.read_json(directory / "scheduler_config.json")["sigmas"]
    assert sigmas == pytest.approx([1, 0.9, 0.75, 0.5])  # a shift of 3


@pytest.mark.parametrize(
    ("name", "size"), [("flux-dev", 32), ("flux-dev", 192), ("flux-schnell", 32)]
)
def test_shift_equals_that_of_flux_at_each_size(name, size):
    pipe = save_pipeline(name)
    shift = text_to_image.Teacher(name, torch.float32).get_shift(size // 4)
    pipe("fox", height=size, width=size, num_inference_steps=4, output_type="latent")
    actual = common.Sampler(steps=4, shift=shift).get_timesteps()
    assert actual == pytest.approx(pipe.scheduler.sigmas.tolist())


@pytest.mark.parametrize(
    ("name", "precision"),
    [("sana", "fp16"), ("sana", "bf16"), ("sd3", "bf16"), ("flux-dev", "bf16"), ("sd", "fp16")],
)
def test_half_precision_student_matches_diffusers(name, precision, capsys):
    save_pipeline(name)
    call = run_example(f"{name} prompts.txt --size 32 --precision {precision}")
    assert call.teacher.dtype == {"fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    usage = read_usage(capsys)
    noise = create_noise(call.prompts.shape)
    preview = read_first_preview(call.directory)
    student_image = execute_with_noise(usage, noise, {})
    teacher_image = execute_with_noise(re.sub(".*load_lora_weights.*", "", usage), noise, {})
    assert np.abs(student_image - preview).mean() < np.abs(teacher_image - preview).mean() / 3


def test_text_encoders_are_freed_without_garbage_collection():
    save_pipeline("sd3")
    teacher = text_to_image.Teacher("sd3", torch.float32)
    encoders = [getattr(teacher.pipe, f"text_encoder{suffix}") for suffix in ("", "_2", "_3")]
    weights = [weakref.ref(next(encoder.parameters())) for encoder in encoders]
    del encoders
    gc.disable()
    try:
        teacher.encode_texts(["fox"], torch.device("cpu"))
        assert [weight() for weight in weights] == [None] * 3
    finally:
        gc.enable()


def test_same_command_resumes_and_other_prompts_start_another_run(capsys):
    save_pipeline("sana")
    first = run_example("sana prompts.txt", preview_count=None)
    run_example(f"sana prompts.txt --steps 2 --out {first.directory}")
    assert f"Resuming {first.directory} at step 1" in capsys.readouterr().err
    Path("prompts.txt").write_text("a green fox")
    assert run_example("sana prompts.txt --steps 2").directory != first.directory


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_file_may_have_a_bom_crlf_and_blank_lines(encoding):
    Path("prompts.txt").write_bytes("a café\r\n\r\n  \r\n 狐 at night \r\nlast".encode(encoding))
    assert text_to_image.read_prompts(Path("prompts.txt")) == ["a café", "狐 at night", "last"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("xl", "then a prompts file"),
        ("xl missing.txt", "Cannot read missing.txt"),
        ("xl latin.txt", "Cannot read latin.txt as UTF-8"),
        ("xl blank.txt", "blank.txt has 0 prompts"),
        ("xl long.txt", "long.txt has 10,001 prompts"),
        ("xl prompts.txt", "is a StableDiffusionXLPipeline"),
        ("notes prompts.txt", "Cannot read .*notes as a diffusers pipeline"),
        ("xl prompts.txt --size 40", r"--size \(40\)"),
        ("xl prompts.txt --timesteps 0.2 0.9", "descending"),
        ("xl prompts.txt --layers (", "regular expression"),
        ("xl prompts.txt --out prompts.txt/run", "not a directory"),
        ("xl prompts.txt --out notes", "holds other files"),
        ("xl prompts.txt --data shapes", "--data has no effect"),
        ("xl prompts.txt --sample", "--sample has no effect"),
        ("xl prompts.txt --sampler ab2", "--sampler has no effect"),
        ("xl prompts.txt --num-samples 4", "--num-samples has no effect"),
    ],
)
def test_invalid_input_is_rejected_before_weights_load(arguments, message):
    Path("xl").mkdir()
    Path("xl/model_index.json").write_text(json.dumps({"_class_name": "StableDiffusionXLPipeline"}))
    Path("notes").mkdir()
    Path("notes/todo.txt").write_text("keep")
    Path("prompts.txt").write_text(PROMPTS)
    Path("latin.txt").write_bytes("a café".encode("latin-1"))
    Path("blank.txt").write_text("\n \n")
    Path("long.txt").write_text("fox\n" * 10_001)
    with pytest.raises(SystemExit, match=message):
        run_example(arguments)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [("sd-lcm", "", "time_cond_proj_dim"), ("flux-dev", "--ramp 5", "--ramp has no effect")],
)
def test_option_of_the_pipeline_is_checked(name, flags, message):
    save_pipeline(name)
    with pytest.raises(SystemExit, match=message):
        run_example(f"{name} prompts.txt {flags}")


def test_script_runs_from_any_directory():
    command = [sys.executable, ROOT / "examples/text_to_image.py", "--help"]
    assert "prompts_file" in subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize(("name", "block_indices"), [("sana", [0, 1]), ("sd", [2])])
def test_manual_samples_the_student_that_diffusers_loads(name, block_indices):
    pipe = save_pipeline(name)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pretrained.md").read_text(), re.S)
    assert len(blocks) == 3
    shape = (pipe.vae.config.latent_channels, 8, 8)
    texts = torch.randn(3, 5, 24)
    namespace = {
        "texts": texts,
        "empty": torch.randn(5, 24),
        "shape": shape,
        "device": "cpu",
        "steps": 2,
    }
    code = "".join(blocks[index] for index in block_indices)
    training, sampling = code.rstrip().rsplit("\n", 1)
    exec(training, namespace)
    torch.manual_seed(1)
    exec(sampling, namespace)

    directory = namespace["directory"]
    options = {"prompt_embeds": texts[:1], "guidance_scale": 1, "output_type": "latent"}
    if name == "sana":
        pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(directory)
        options |= {"sigmas": pipe.scheduler.config.sigmas, "use_resolution_binning": False}
        options |= {"prompt_attention_mask": torch.ones(1, 5), "height": 32, "width": 32}
    else:
        pipe.scheduler = diffusers.LCMScheduler.from_pretrained(directory)
        options |= {"timesteps": pipe.scheduler.config.timesteps}

    def measure_error():
        torch.manual_seed(1)
        return F.l1_loss(pipe(**options).images, namespace["latents"])

    teacher_error = measure_error()
    pipe.load_lora_weights(directory)
    assert measure_error() < teacher_error / 30
