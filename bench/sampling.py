"""A student's sampling speed against its teacher's: python -m bench.sampling RUN"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import common
from bench.timing import measure_seconds


@dataclass
class Config:
    run: str = common.define_flag("runs/dmd2-shapes", "a run of dmd2_lora.py", positional=True)
    device: str = common.define_flag("auto", "auto, cpu, mps, cuda or cuda:N")


def generate_samples(model: common.DiffusionModel, count: int) -> None:
    list(common.generate_images(model, model.card.sampler, range(count), seed=0))


def main(config: Config) -> None:
    adapter = common.read_adapter(Path(config.run))
    teacher = common.decode_stored_path(adapter.metadata["teacher"], adapter.path)
    flags = common.TrainingConfig(config.device)
    models = [common.prepare_model(common.load_model(str(s)), flags) for s in (teacher, config.run)]
    print("images | teacher, images/s | student, images/s | speed-up")
    for count in (1, 64):
        jobs = [partial(generate_samples, model, count) for model in models]
        teacher_seconds, student_seconds = measure_seconds(*jobs, rounds=7)
        rates = f"{count / teacher_seconds:.1f} | {count / student_seconds:.1f}"
        print(f"{count} | {rates} | {teacher_seconds / student_seconds:.1f}x")


if __name__ == "__main__":
    common.run_command(Config, main, __doc__)
