"""Each trainer's step against the usual way to write it: python -m bench.steps

It needs the `peers` extra. The sides of a comparison alternate, a few steps at a time.
"""

import copy
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
lazy import peft

import common
import dmd2_lora
import repa
import sra
from bench.timing import measure_seconds
from common import define_flag, predict_x0

type TrainStep = Callable[[int], object]
PARTS = ("dmd", "teacher", "alignment", "help")
STEPS_PER_ROUND = 4  # the usual distillation loop visits each sampler step once in four steps


@dataclass
class Config:
    device: str = define_flag("auto", "auto, cpu, mps, cuda or cuda:N")
    parts: Sequence[str] = define_flag((), "(default: all)", choices=PARTS)
    shape: str = define_flag("", "flags of repa.py, such as '--width 256 --depth 8 --heads 4'")
    batch_size: int | None = define_flag(None, "(default: each script's own)", minimum=1)
    rounds: int = define_flag(10, "turns for each side", minimum=1)
    compile: bool = define_flag(False, "compile both sides")

    def __post_init__(self) -> None:
        common.check_flags(self)


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that are not views. On a GPU, most of them launch a kernel."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.is_view:
            self.count += 1
        return op(*args, **kwargs or {})


def compare_step_times(config: Config, sides: Mapping[str, TrainStep]) -> None:
    """Print each side's time per step, and its speed relative to the first side."""

    def run_round(train_step: TrainStep, steps: itertools.count[int]) -> None:
        for step in itertools.islice(steps, STEPS_PER_ROUND):
            train_step(step)

    jobs = [partial(run_round, train_step, itertools.count(1)) for train_step in sides.values()]
    measure_seconds(*jobs, rounds=2)  # compiles, captures graphs and fills caches
    times = measure_seconds(*jobs, rounds=config.rounds)
    for name, job, seconds in zip(sides, jobs, times, strict=True):
        row = f"{name} | {1000 * seconds / STEPS_PER_ROUND:.1f} ms | {times[0] / seconds:.2f}x"
        if common.select_device(config.device).type == "cpu" and not config.compile:
            with OperatorCounter() as counter:
                job()
            row += f" | {counter.count // STEPS_PER_ROUND} operators"
        print(row, flush=True)


def parse_teacher_flags(config: Config, script: Any, flags: str = "") -> Any:
    """So few images that the first rounds cache nearly all their features."""
    np.savez(
        "few.npz", np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), np.uint8), range(10)
    )
    words = f"{config.shape} {flags} --data few.npz --device {config.device} --no-recompute".split()
    teacher_config = common.parse_args(script.Config, words, common.TEACHER_PRESETS)
    batch_size = config.batch_size or teacher_config.batch_size
    return replace(teacher_config, batch_size=batch_size, compile=config.compile)


def create_peft_step(config: dmd2_lora.Config, teacher: common.PixelDiT) -> TrainStep:
    """DMD2 as it is usually written: two PEFT adapters, a rollout from noise for each step, a
    call for each score, and torch's default Adam."""
    layers = list(common.find_wide_layers(teacher))
    adapter = peft.LoraConfig(r=config.rank, lora_alpha=config.rank, target_modules=layers)
    model = peft.get_peft_model(teacher, adapter, "student")
    model.add_adapter("critic", adapter)
    weights = {
        role: [weight for name, weight in model.named_parameters() if role in name]
        for role in ("student", "critic")
    }
    optimizers = {role: torch.optim.Adam(weights[role], 1e-5, (0.0, 0.99)) for role in weights}
    averages = copy.deepcopy(weights["student"])
    n = config.batch_size

    def predict(role: str | None, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        if role and model.active_adapter != role:
            model.set_adapter(role)
        with nullcontext() if role else model.disable_adapter():
            parts = zip(x.split(n), t.split(n), y.split(n), strict=True)
            return torch.cat([model(*part) for part in parts])

    def update(role: str, loss: Tensor) -> None:
        for weight in weights[role]:
            weight.requires_grad_()  # switching adapters froze it
        loss.backward()
        nn.utils.clip_grad_norm_(weights[role], 1.0)
        optimizers[role].step()
        optimizers[role].zero_grad()

    null = torch.tensor(teacher.arch.classes, device=teacher.device)
    objective = dmd2_lora.Objective(
        config, partial(predict, None), partial(predict, "critic"), null
    )

    def train_step(step: int) -> None:
        y = torch.randint(teacher.arch.classes, (n,), device=teacher.device)
        x_t = torch.randn(n, 3, teacher.card.size, teacher.card.size, device=teacher.device)
        t = torch.ones(n, device=teacher.device)
        with torch.no_grad():
            for _ in range(step % 4):
                x0 = predict_x0(x_t, t, predict("student", x_t, t, y))
                t = t - 0.25
                x_t = common.add_noise(x0, t, torch.randn_like(x0))
        x_hat = predict_x0(x_t, t, predict("student", x_t, t, y))
        prediction = dmd2_lora.StudentPrediction(x_hat.detach(), y, t, t - 0.25)
        with torch.no_grad():
            gradient, *_ = objective.compute_gradient(prediction, config.cfg)
        update("student", (gradient * x_hat).mean())
        for average, weight in zip(averages, weights["student"], strict=True):
            average.data.lerp_(weight.data, 0.002)
        for _ in range(config.critic_updates):
            update("critic", objective.run_critic(prediction)[-1])

    return train_step


def compare_distillation(config: Config) -> None:
    teacher_config = parse_teacher_flags(config, repa)
    models = []
    for _ in range(2):
        images, model, _ = common.create_teacher(teacher_config)
        model.card = common.create_teacher_metadata(teacher_config, images)
        models.append(model.requires_grad_(False))
    usual_model, model = models
    dmd_config = dmd2_lora.Config(config.device, predicts=model.arch.predicts)
    dmd_config.batch_size = config.batch_size or dmd_config.batch_size
    prompts = dmd2_lora.create_class_prompts(dmd_config, model).move_labels(model.device)
    trainer = dmd2_lora.Trainer(dmd_config, model, model, prompts, common.Sampler("renoise", 4))
    with trainer.backbone:
        trainer.warm_up(critic_updates=0)
        sides = {
            "PEFT": create_peft_step(dmd_config, usual_model),
            "dmd2_lora.py": trainer.train_step,
        }
        compare_step_times(config, sides)


def create_usual_teacher_step(config: repa.Config) -> TrainStep:
    """The same recipe with torch's own Muon, Adam, EMA and whole-model compilation."""
    images, model, _ = common.create_teacher(replace(config, compile=False))
    matrices = [layer.weight for layer in common.find_wide_layers(model).values()]
    others = [weight for weight in model.parameters() if weight not in set(matrices)]
    optimizers = [
        torch.optim.Muon(matrices, config.lr, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(others, config.lr, fused=True),
    ]
    swa = torch.optim.swa_utils
    ema = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(config.ema))
    forward = torch.compile(model, dynamic=False, disable=not config.compile)

    def train_step(step: int) -> None:
        x0, labels, _ = common.load_batch(config, images, step)
        t = common.sample_logit_normal(len(x0), config.t_mean, config.t_std, x0.device)
        noise = torch.randn_like(x0)
        v = forward(
            common.add_noise(x0, t, noise), t, common.drop_labels(labels, model.arch.classes)
        )
        common.flow_loss(v, x0, noise, t, config.knee).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        ema.update_parameters(model)

    return train_step


def create_teacher_step(config: Config, script: Any, flags: str = "") -> TrainStep:
    teacher_config = parse_teacher_flags(config, script, flags)
    images, model, _ = common.create_teacher(teacher_config)
    return script.Trainer(teacher_config, images, model).train_step


def compare_teacher(config: Config) -> None:
    usual_step = create_usual_teacher_step(parse_teacher_flags(config, repa))
    compare_step_times(config, {"torch": usual_step, "repa.py": create_teacher_step(config, repa)})


def compare_alignment(config: Config) -> None:
    commands = [
        (repa, ""),
        (repa, "--variant dino"),
        (repa, "--variant dino --cache-gb 0"),
        (sra, ""),
    ]
    sides = {
        f"{script.__name__}.py {flags}".strip(): create_teacher_step(config, script, flags)
        for script, flags in commands
    }
    compare_step_times(config, sides)


def compare_start_up(config: Config) -> None:
    scripts = ["dmd2_lora", "blockcausal_dmd", "repa", "sra", "fid"]
    commands = [["-c", "import torch"], *(["-m", script, "--help"] for script in scripts)]
    run = partial(subprocess.run, check=True, capture_output=True, cwd=Path(common.__file__).parent)
    jobs = [partial(run, [sys.executable, *command]) for command in commands]
    for command, seconds in zip(commands, measure_seconds(*jobs, rounds=3), strict=True):
        print(f"python {' '.join(command)} | {seconds:.2f} s")


def main(config: Config) -> None:
    functions = [compare_distillation, compare_teacher, compare_alignment, compare_start_up]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for part, function in zip(PARTS, functions, strict=True):
            if part in (config.parts or PARTS):
                function(config)


if __name__ == "__main__":
    common.run_command(Config, main, __doc__)
