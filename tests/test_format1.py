"""Files that release 45bfc4f stored still open, and the Python names that its manual shows work.

fixtures/format1.tar.xz holds a project directory as that release left it: `photos/`, a small random
DINOv2, three steps of each trainer, `samples/` and `photos.npz`. Its files record absolute paths
that no longer exist. Never regenerate it.
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import blockcausal_dmd
import common
import dmd2_lora
import fid
import repa
import sra

TEACHER_FLAGS = "--data photos --size 8 --patch 2 --pixel-width 4 --heads 1 --batch-size 4 "
TEACHER_FLAGS += "--warmup 0"
COMMANDS = {
    "repa-dino-photos": (
        repa,
        f"{TEACHER_FLAGS} --width 20 --depth 1 --variant dino --dino dino.safetensors --lr 0.05",
    ),
    "sra-staged-photos": (sra, f"{TEACHER_FLAGS} --width 8 --depth 2 --variant staged --refresh 2"),
    "dmd2-repa-dino-photos": (
        dmd2_lora,
        "--teacher runs/repa-dino-photos --data photos --rank 2 --batch-size 2 --head-start 2 "
        "--lr 0.01 --num-samples 6",
    ),
    "video-bounce": (
        blockcausal_dmd,
        "--size 8 --patch 2 --pixel-width 4 --frames 2 --window 1 --width 4 --heads 1 --depth 1 "
        "--teacher-steps 3 --forcing-steps 3 --flow-batch-size 2 --batch-size 2",
    ),
}


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """Unpack the project into the working directory, and return a function that runs a script."""
    with tarfile.open(Path(__file__).parent / "fixtures" / "format1.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / ".torch"))

    def run_script(script, flags):
        monkeypatch.setattr(sys, "argv", [script.__name__, *flags.split(), "--device", "cpu"])
        script.main()

    return run_script


def load_checkpoint(name):
    return torch.load(Path("runs", name, "checkpoint.pt"), weights_only=True)


def get_adam_steps(checkpoint):
    optimizers = [part for part in checkpoint["state"].values() if "adam" in part]
    return [int(optimizer["adam"]["state"][0]["step"]) for optimizer in optimizers]


def read_samples(directory):
    paths = sorted(Path(directory).glob("*.png"))
    return np.stack([np.array(Image.open(path)) for path in paths]).astype(int)


@pytest.mark.parametrize("name", COMMANDS)
def test_stored_run_restores_every_tensor_and_resumes_in_place(run_script, name):
    script, flags = COMMANDS[name]
    directories = sorted(Path("runs").iterdir())
    stored = load_checkpoint(name)
    stored_weights = common.load_model(f"runs/{name}").state_dict()

    run_script(script, f"{flags} --steps 3")  # no step is left: it exports the restored state
    torch.testing.assert_close(common.load_model(f"runs/{name}").state_dict(), stored_weights)

    for step in (4, 5):  # the second resumes from the files that the first rewrote
        run_script(script, f"{flags} --steps {step}")
    assert sorted(Path("runs").iterdir()) == directories
    rows = Path("runs", name, "log.jsonl").read_text().splitlines()
    assert [json.loads(row)["step"] for row in rows] == [3, 4, 5]
    step_pairs = zip(get_adam_steps(stored), get_adam_steps(load_checkpoint(name)), strict=True)
    assert all(after >= before + 2 for before, after in step_pairs)


@pytest.mark.parametrize("stage", ["teacher", "forcing"])
def test_stored_video_stage_resumes_in_place(run_script, stage):
    directories = sorted(Path("runs").iterdir())
    _, flags = COMMANDS["video-bounce"]
    flags = flags.removesuffix(" --batch-size 2")
    if stage == "teacher":
        flags = flags.replace(" --forcing-steps 3", "").replace(" --window 1", "")
    run_script(blockcausal_dmd, f"{flags} --{stage}-steps 4 --stop-after {stage}")
    assert sorted(Path("runs").iterdir()) == directories
    assert load_checkpoint(f"video-bounce-{stage}")["step"] == 4


@pytest.mark.parametrize(
    "flags",
    [
        "--lora runs/dmd2-repa-dino-photos --teacher runs/repa-dino-photos",
        "--teacher runs/dmd2-repa-dino-photos",
    ],
)
def test_stored_adapter_and_merged_model_reproduce_stored_samples(run_script, flags):
    shutil.copytree("samples", "expected")
    run_script(dmd2_lora, f"--sample {flags} --num-samples 6")
    assert np.abs(read_samples("samples") - read_samples("expected")).max() <= 1


def test_stored_video_student_streams(run_script):
    run_script(blockcausal_dmd, "--stream 5 --model runs/video-bounce --gif stream.gif")
    assert Image.open("stream.gif").n_frames == 5


@pytest.mark.parametrize("reference", ["photos.npz", "photos"])
def test_stored_samples_and_statistics_keep_their_score(run_script, reference, capsys):
    run_script(fid, f"samples {reference} --features dinov2 --weights dino.safetensors --json")
    scores = json.loads(capsys.readouterr().out)
    assert scores["fd_dinov2"] == pytest.approx(0.00074696, rel=1e-3)
    assert (scores["n_samples"], scores["n_reference"]) == (6, 12)


def test_documented_model_interface(run_script):
    model = common.load_model("runs/repa-dino-photos")
    images = common.TrainingSet(common.open_data("photos"), 8)
    pixels, y = images.batch(16, seed=0, step=1)
    x0 = pixels / 127.5 - 1
    t = torch.rand(16)
    noise = torch.randn_like(x0)
    x_t = common.add_noise(x0, t, noise)
    v = model(x_t, t, common.drop_labels(y, null=model.arch.classes))
    assert common.flow_loss(v, x0, noise, t, common.KNEE) > 0
    assert model.run(x_t, t, y, taps=[1], stop=True).features[0].shape == (16, 16, 20)
    assert (model.arch.classes, model.card.size, model.card.sampler.steps) == (3, 8, 28)
    assert model.card.data.endswith("photos")
    clip_velocity = model(x_t[:, None], t, y, common.Frames())
    torch.testing.assert_close(clip_velocity[:, 0], model(x_t, t, y))


def test_documented_distillation_interface(run_script):
    class Teacher(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(20, 20)

        def forward(self, x, t, text):
            return self.linear(x + text)

    teacher = Teacher()
    texts = torch.randn(3, 20)
    empty = torch.zeros(20)
    prompts = dmd2_lora.Prompts(texts, empty, (20,))
    config = dmd2_lora.Config(steps=2, batch_size=1, cfg=4.5, ramp=1000, head_start=20)
    lora, directory = dmd2_lora.distil(teacher, prompts, config, shift=3)
    dmd2_lora.save_adapter(directory, lora)
    assert directory == Path("runs/dmd2") and (directory / "adapter_model.safetensors").exists()
    sampler = common.Sampler("renoise", 4, shift=3)
    assert sampler(teacher, lambda: torch.randn(3, 20), texts, empty).shape == (3, 20)
