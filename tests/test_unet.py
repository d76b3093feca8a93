"""The UNet and its loader, against diffusers and a Hub on the loopback interface."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from conftest import randomize
from nanoturbo.download import DownloadError, get_cache_directory
from nanoturbo.messages import UserError
from nanoturbo.model import find_wide_layers
from nanoturbo.noise_schedule import NoiseSchedule
from nanoturbo.unet import UNet, is_diffusers_directory, load_unet
from nanoturbo.weights import write_weights

CONFIG = {
    "sample_size": 8,
    "block_out_channels": [16, 32],
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
OLD_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def create_unet(**options):
    return randomize(UNet(CONFIG | options, NoiseSchedule({})), 0.05)


def save_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def save_pipeline(directory, has_subdirectories=False, extension="safetensors", **options):
    """Write a model as Google's repositories do, with the old attention names."""
    model = create_unet()
    unet_directory = Path(directory, "unet" if has_subdirectories else "")
    scheduler_directory = Path(directory, "scheduler" if has_subdirectories else "")
    save_json(unet_directory / "config.json", CONFIG | {"_class_name": "UNet2DModel"} | options)
    save_json(scheduler_directory / "scheduler_config.json", {"_class_name": "DDPMScheduler"})
    weights = model.state_dict()
    for name, old_name in OLD_NAMES.items():
        weights = {key.replace(name, old_name): value for key, value in weights.items()}
    path = unet_directory / f"diffusion_pytorch_model.{extension}"
    if extension == "bin":
        torch.save(weights, path)
    else:
        write_weights(path, weights, {})
    return model


@pytest.fixture
def hub(monkeypatch):
    """Serve ./hub/OWNER/NAME/FILE, and record each requested FILE."""
    state = SimpleNamespace(requests=[], error_status=404)
    root = Path("hub").resolve()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, owner, name, _, _, file = self.path.split("/", 5)
            state.requests.append(file)
            path = root / owner / name / file
            if not path.is_file():
                self.send_error(state.error_status)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(path.stat().st_size))
            self.end_headers()
            self.wfile.write(path.read_bytes())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield state
        server.shutdown()


def test_forward_converts_epsilon_to_velocity():
    model = create_unet()
    x_t = torch.randn(2, 3, 8, 8)
    t = model.schedule.timesteps[300]
    noise = model.predict(x_t / (t**2 + (1 - t) ** 2) ** 0.5, torch.tensor([300, 300]))
    x0 = (x_t - t * noise) / (1 - t)
    v = model(x_t, torch.full((2,), t), torch.zeros(2, dtype=torch.long))
    assert_close(v, noise - x0, atol=1e-4, rtol=0)
    assert v.is_contiguous()


def test_stored_config_rebuilds_the_model():
    model = create_unet(in_channels=1, out_channels=1, sample_size=[8, 8], freq_shift=1)
    restored = UNet(json.loads(json.dumps(model.diffusers_config)), model.schedule)
    assert restored.arch == model.arch
    assert (model.arch.classes, model.arch.channels, model.arch.size) == (1, 1, 8)
    assert model.channels == 1


@pytest.mark.parametrize("is_frozen", [False, True])
def test_bf16_keeps_the_last_convolution_in_fp32(is_frozen):
    model = create_unet().requires_grad_(not is_frozen)
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    index = torch.tensor([10.0, 700.0])
    expected = model.predict(x, index)
    dtypes = []
    for layer in (model.mid_block.resnets[0].conv1, model.conv_out):
        layer.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    model.precision = torch.bfloat16
    actual = model.predict(x, index)
    assert dtypes == [torch.bfloat16, torch.float32]
    assert (actual - expected).norm() < 0.05 * expected.norm()
    gradients = [torch.autograd.grad(output.square().sum(), x)[0] for output in (actual, expected)]
    assert (gradients[0] - gradients[1]).norm() < 0.1 * gradients[1].norm()


def test_recompute_reruns_every_block_and_keeps_the_gradients():
    model = create_unet()
    inputs = (torch.randn(2, 3, 8, 8), torch.tensor([0.2, 0.8]), None)
    expected = torch.autograd.grad(model(*inputs).sum(), list(model.parameters()))
    calls = []
    for block in model.get_blocks():
        block.register_forward_pre_hook(lambda module, inputs: calls.append(module))
    model.recompute = True
    assert_close(torch.autograd.grad(model(*inputs).sum(), list(model.parameters())), expected)
    assert len(calls) == 2 * (8 + 4)  # resnets and attention blocks


@pytest.mark.parametrize(
    "option",
    [
        {"_class_name": "UNet2DConditionModel"},
        {"act_fn": "mish"},
        {"time_embedding_type": "fourier"},
        {"down_block_types": ["SkipDownBlock2D", "DownBlock2D"]},
        {"up_block_types": ["ResnetUpsampleBlock2D", "UpBlock2D"]},
        {"mid_block_type": None},
        {"downsample_type": "resnet"},
        {"downsample_padding": 2},
        {"resnet_time_scale_shift": "spatial"},
        {"num_class_embeds": 10},
        {"in_channels": 4, "out_channels": 4},
        {"out_channels": 6},
        {"sample_size": None},
        {"sample_size": [8, 16]},
        {"sample_size": 7},
        {"future_option": False},
    ],
)
def test_unsupported_option_is_named(option):
    with pytest.raises(UserError, match=next(iter(option))):
        create_unet(**option)


@pytest.mark.parametrize("has_subdirectories", [False, True])
@pytest.mark.parametrize("extension", ["safetensors", "bin"])
def test_each_layout_loads_from_a_directory_and_the_hub(hub, has_subdirectories, extension):
    expected = save_pipeline("hub/owner/name", has_subdirectories, extension).state_dict()
    assert is_diffusers_directory(Path("hub/owner/name"))
    for source in ("hub/owner/name", "owner/name"):
        model = load_unet(source)
        assert_close(model.state_dict(), expected, atol=0, rtol=0)
        assert not any(parameter.requires_grad for parameter in model.parameters())
    assert Path(".torch/hub/nanoturbo/owner--name", hub.requests[-1]).is_file()
    hub.requests.clear()
    assert_close(load_unet("owner/name").state_dict(), expected, atol=0, rtol=0)
    assert hub.requests == []


def test_subdirectories_take_precedence_over_root_files():
    save_pipeline("pipeline")
    expected = save_pipeline("pipeline", has_subdirectories=True, extension="bin")
    assert_close(load_unet("pipeline").state_dict(), expected.state_dict())


def test_run_directory_is_not_a_diffusers_directory():
    save_json(Path("run/config.json"), {"steps": 1})
    save_json(Path("run/scheduler_config.json"), {})
    assert not is_diffusers_directory(Path("run"))
    assert not is_diffusers_directory(Path("run/config.json"))


def test_latent_pipeline_is_rejected_from_its_index(hub):
    index = {"unet": ["diffusers", "UNet2DConditionModel"], "vae": ["diffusers", "AutoencoderKL"]}
    save_json(Path("hub/owner/name/model_index.json"), index)
    with pytest.raises(UserError, match="vae.*examples/text_to_image.py"):
        load_unet("owner/name")
    assert hub.requests == ["model_index.json"]


def test_unsupported_option_is_rejected_before_the_weights_download(hub):
    save_pipeline("hub/owner/name", act_fn="mish")
    with pytest.raises(UserError, match="act_fn='mish'"):
        load_unet("owner/name")
    assert not any("diffusion_pytorch_model" in file for file in hub.requests)


def test_pinned_weights_must_match_their_checksum(hub):
    save_pipeline("hub/google/ddpm-cifar10-32")
    with pytest.raises(UserError, match="checksum"):
        load_unet("google/ddpm-cifar10-32")


def test_only_status_404_means_a_missing_file(hub):
    with pytest.raises(UserError, match="owner/name has no unet/config.json or config.json"):
        load_unet("owner/name")
    hub.error_status = 401
    with pytest.raises(DownloadError, match="401"):
        load_unet("owner/name")


@pytest.mark.parametrize("name", ["scheduler_config.json", "diffusion_pytorch_model.safetensors"])
def test_missing_file_is_named(name):
    save_pipeline("pipeline")
    Path("pipeline", name).unlink()
    with pytest.raises(UserError, match=name):
        load_unet("pipeline")


def test_weights_must_match_the_config():
    save_pipeline("pipeline", layers_per_block=2)
    with pytest.raises(UserError, match="down_blocks.0.resnets.1.* is missing"):
        load_unet("pipeline")


def assert_matches_diffusers(model, reference):
    """Compare the outputs and the input gradients."""
    x = torch.randn(3, model.channels, model.arch.size, model.arch.size, requires_grad=True)
    index = torch.tensor([0, 412.5, 999])
    actual = model.predict(x, index)
    expected = reference.eval()(x, index).sample
    assert_close(actual, expected, atol=1e-4, rtol=0)
    direction = torch.randn_like(x)
    gradients = [torch.autograd.grad(output, x, direction) for output in (actual, expected)]
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.peers
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention_head_dim": None, "downsample_padding": 0, "norm_eps": 1e-2},
        {"flip_sin_to_cos": False, "freq_shift": 1, "time_embedding_dim": 24, "act_fn": "swish"},
        {"in_channels": 1, "out_channels": 1, "center_input_sample": True, "dropout": 0.5},
        {"mid_block_scale_factor": 2**0.5, "attention_head_dim": 12, "attn_norm_num_groups": 2},
        {"add_attention": False, "layers_per_block": 3},
        {"resnet_time_scale_shift": "scale_shift"},
        {"resnet_time_scale_shift": "scale_shift", "attn_norm_num_groups": 8},
        {
            "sample_size": 12,
            "block_out_channels": [16, 40, 24],
            "down_block_types": ["AttnDownBlock2D", "DownBlock2D", "AttnDownBlock2D"],
            "up_block_types": ["UpBlock2D", "AttnUpBlock2D", "AttnUpBlock2D"],
        },
    ],
)
def test_saved_pipeline_matches_diffusers(options):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    reference = randomize(UNet2DModel(**CONFIG | options), 0.05)
    scheduler = DDPMScheduler(prediction_type="v_prediction")
    DDPMPipeline(reference, scheduler).save_pretrained("pipeline")
    model = load_unet("pipeline")
    assert model.schedule.prediction_type == "v_prediction"
    assert_matches_diffusers(model, reference)


@pytest.mark.peers
def test_defaults_match_diffusers():
    from diffusers import UNet2DModel

    with torch.device("meta"):
        reference = UNet2DModel(sample_size=32)
        model = UNet({"sample_size": 32}, NoiseSchedule({}))
    assert model.diffusers_config.items() <= dict(reference.config).items()


@pytest.mark.peers
def test_lora_trained_on_this_unet_loads_into_diffusers():
    from diffusers import UNet2DModel
    from peft import LoraConfig, PeftModel, get_peft_model

    save_pipeline("pipeline")
    model = load_unet("pipeline")
    config = LoraConfig(r=2, target_modules=list(find_wide_layers(model)), init_lora_weights=False)
    get_peft_model(model, config).save_pretrained("adapter")
    reference = PeftModel.from_pretrained(UNet2DModel.from_pretrained("pipeline"), "adapter")
    assert_matches_diffusers(model, reference)


@pytest.mark.peers
@pytest.mark.downloads
def test_cifar10_weights_match_diffusers():
    from diffusers import UNet2DModel

    model = load_unet("google/ddpm-cifar10-32")
    reference = UNet2DModel.from_pretrained(get_cache_directory() / "google--ddpm-cifar10-32")
    assert_matches_diffusers(model, reference)
    assert model.schedule.timesteps == NoiseSchedule({}).timesteps
