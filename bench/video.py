"""Measure streaming video: python -m bench.video

    validation   the clip distance of real clips that are frozen, shuffled or tinted
    quality      real clips, the teacher, teacher forcing and the student, early and late
    switch       three ways to change a stream's class
    speed        the student's frames per second against the teacher's

FD-clip is a Fréchet distance between sets of clips. It is not FVD, which needs a video network.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

import blockcausal_dmd as video
import common
from bench.timing import measure_seconds
from common import PixelDiT, Sampler, define_flag

PARTS = ("validation", "quality", "switch", "speed")
ROWS = ("real", "teacher", "forcing", "student")
DINO_GRID = 2  # patches a side


# ---- The clip distance ------------------------------------------------------------------------


def extract_frame_features(dino: common.Weights, clips: Tensor) -> Tensor:
    """DINOv2's class token for each frame: [B, F, width]."""
    device = next(iter(dino.values())).device
    batches = clips.flatten(0, 1).clamp(-1, 1).split(256)
    tokens = [common.run_dinov2(dino, x.to(device), DINO_GRID)[:, 0].cpu() for x in batches]
    return torch.cat(tokens).unflatten(0, clips.shape[:2])


def compute_relative_distance(features: Tensor, reference: Tensor) -> float:
    """The Fréchet distance between Gaussians fitted to two sets of [..., width], as a percentage
    of the total variance of `reference`. A constant at the reference's mean scores 100."""
    a, b = (x.flatten(0, -2).double() for x in (features, reference))
    covariance_a, covariance_b = a.T.cov(), b.T.cov()
    trace_sqrt = torch.linalg.eigvals(covariance_a @ covariance_b).real.clamp(min=0).sqrt().sum()
    mean_term = (a.mean(0) - b.mean(0)).square().sum()
    distance = mean_term + covariance_a.trace() + covariance_b.trace() - 2 * trace_sqrt
    return float(100 * distance / covariance_b.trace())


def compute_clip_distance(features: Tensor, reference: Tensor) -> tuple[float, float]:
    """FD-clip is the sum of these: the distances of the frames' features, and of their changes."""
    appearance = compute_relative_distance(features, reference)
    motion = compute_relative_distance(features.diff(dim=1), reference.diff(dim=1))
    return appearance, motion


# ---- Other measures ---------------------------------------------------------------------------


def measure_bounce(clips: Tensor, y: Tensor) -> dict[str, Tensor]:
    """How well each frame follows the rules of `bounce`: [B, F] for each measure.

    Area and speed are fractions of the true ones. Color is how far the objects' green has moved
    since frame 0, and sky how far the background is from that of class `y`, in levels of 255.
    """
    x = (clips.cpu().clamp(-1, 1) + 1) / 2
    size = x.shape[-1]
    red, green, blue = x.unbind(2)
    masks = torch.stack([(red > 0.55) & (red > blue), (blue > 0.55) & (blue > red)], 2)
    area = masks.sum((3, 4))  # [B, F, objects]

    def average_over_objects(values: Tensor) -> Tensor:  # NaN where an object is missing
        return (masks * values).sum((3, 4)) / area

    def count_components(mask: np.ndarray) -> int:
        return int((np.bincount(ndimage.label(mask)[0].ravel())[1:] > 2).sum())

    columns = torch.arange(size) * 2 / size
    centers = torch.stack([average_over_objects(columns), average_over_objects(columns[:, None])])
    speed = centers.diff(dim=2).norm(dim=0) / video.SPEED
    speed = torch.cat([speed[:, :1], speed], 1)
    hue = average_over_objects((green / red.maximum(blue).clamp(min=0.1))[:, :, None])
    counts = [count_components(mask) for mask in masks.flatten(0, 2).numpy()]
    sky_error = (x - video.render_sky(y, size)[:, None]).abs().mean(2)
    return {
        "objects": torch.tensor(counts).view_as(area).sum(2).float(),
        "area": area.sum(2) / ((math.pi + 2 * 1.2**2) * (video.RADIUS * size / 2) ** 2),
        "color": 255 * (hue - hue[:, :1]).abs().nanmean(2),
        "sky": 255 * sky_error.flatten(2).median(2).values,
        "speed": speed.nanmean(2),
        "frozen": (speed < 0.25).float().mean(2),
        "jumps": (speed > 2).float().mean(2),
    }


def measure_color_drift(clips: Tensor, first_frame: Tensor) -> float:
    """How far the frames' mean color is from that of `first_frame`, in levels of 255."""
    return float(127.5 * (clips - first_frame).mean((-2, -1)).abs().mean())


# ---- The benchmark ----------------------------------------------------------------------------


@dataclass
class Config(common.TrainingConfig):
    teacher: str = define_flag("bounce", "the bidirectional model")
    forced: str = define_flag("runs/video-bounce-forcing", "the model after teacher forcing")
    student: str = define_flag("runs/video-bounce", "the model after DMD")
    held_out: str | None = define_flag(None, "clips to score against, besides the training data")
    count: int = define_flag(128, "clips or streams for each row", minimum=4)
    clips: Sequence[int] = define_flag((), "a stream's clips to score (default: 1 16)", minimum=1)
    parts: Sequence[str] = define_flag((), "(default: all)", choices=PARTS)
    rows: Sequence[str] = define_flag((), "of quality (default: all)", choices=ROWS)


def sample_real_clips(card: common.ModelMetadata, count: int) -> Tensor:
    """Clip i has class i % classes, as in `generate_clips`."""
    data = video.open_clip_data(card)
    clips: list[Tensor] = []
    while len(clips) < count:
        for clip, label in zip(*data.sample_batch(64), strict=True):
            if label == len(clips) % len(data.class_names):
                clips.append(clip)
    return torch.stack(clips[:count])


class Scorer:
    def __init__(self, config: Config, card: common.ModelMetadata) -> None:
        self.is_bounce = card.data == "bounce"
        self.dino = common.load_dinov2("small", common.select_device(config.device))
        self.references = {}
        for name, source in {"training": card.data, "held out": config.held_out}.items():
            if source:
                common.set_seed(0, 1)
                clips = sample_real_clips(replace(card, data=source), 2 * config.count)
                self.references[name] = extract_frame_features(self.dino, clips)

    def format_row(self, title: str, clips: Tensor, first_frame: Tensor | None = None) -> str:
        first_frame = clips[:, :1] if first_frame is None else first_frame
        features = extract_frame_features(self.dino, clips)
        cells = [title]
        for name, reference in self.references.items():
            appearance, motion = compute_clip_distance(features, reference)
            cells.append(f"{name} {appearance + motion:.1f} = {appearance:.1f} + {motion:.1f}")
        if self.is_bounce:
            y = torch.arange(len(clips)) % len(video.SKY_COLORS)
            measures = measure_bounce(torch.cat([first_frame, clips], 1), y)
            cells += [f"{name} {x[:, 2:].nanmean():.2f}" for name, x in measures.items()]
        else:
            cells.append(f"color {measure_color_drift(clips[:, 1:], first_frame):.2f}")
        return " | ".join(cells)


def validate_distance(config: Config, card: common.ModelMetadata) -> Iterator[str]:
    scorer = Scorer(config, card)
    common.set_seed(config.seed, 2)
    clips = sample_real_clips(card, config.count)
    tinted = clips.clone()
    tinted[:, :, 1] += torch.linspace(0, 0.4, card.frames)[:, None, None]
    yield scorer.format_row("real", clips)
    yield scorer.format_row("frozen", clips[:, :1].expand_as(clips))
    yield scorer.format_row("shuffled", torch.stack([x[torch.randperm(len(x))] for x in clips]))
    yield scorer.format_row("tinted", tinted)


def score_stream(
    config: Config, scorer: Scorer, title: str, model: PixelDiT, sampler: Sampler
) -> Iterator[str]:
    card = model.card
    numbers = config.clips or (1, 16)
    stream = video.Stream(model, torch.arange(config.count).to(model.device) % model.arch.classes)
    for number in range(1, max(numbers) + 1):
        blocks = [stream.generate_block(sampler) for _ in range(card.frames // card.block)]
        clips = torch.cat(blocks, 1).cpu()
        if number == 1:
            first_frame = clips[:, :1]
        if number in numbers:
            yield scorer.format_row(f"{title}, clip {number}", clips, first_frame)


def measure_quality(config: Config, teacher: PixelDiT, student: PixelDiT) -> Iterator[str]:
    card = teacher.card
    scorer = Scorer(config, card)
    for row in config.rows or ROWS:
        common.set_seed(config.seed, 2)
        if row == "real":
            yield scorer.format_row(row, sample_real_clips(card, config.count))
        elif row == "teacher":
            clips = video.generate_clips(teacher, card.sampler, config.count, card.frames)
            yield scorer.format_row(row, clips.cpu())
        else:
            model = video.load_video_model(config.forced, config) if row == "forcing" else student
            yield from score_stream(config, scorer, row, model, student.card.sampler)


def measure_switch(config: Config, student: PixelDiT) -> Iterator[str]:
    """For `bounce`. A speed far above 1 means that the scene jumped."""
    old_labels = torch.arange(config.count, device=student.device) % len(video.SKY_COLORS)
    new_labels = (old_labels + 1) % len(video.SKY_COLORS)
    sampler = student.card.sampler
    for method in ("encode again", "keep the cache", "clear the cache"):
        common.set_seed(config.seed, 3)
        stream = video.Stream(student, old_labels)
        last_frame = [stream.generate_block(sampler) for _ in range(8)][-1][:, -1:]
        if method == "encode again":
            stream.switch_label(new_labels)
        elif method == "keep the cache":
            stream.y = new_labels
        else:
            stream = video.Stream(student, new_labels)
        clips = torch.cat([last_frame, stream.generate_block(sampler)], 1)
        measures = measure_bounce(clips, new_labels.cpu())
        before, after = measures["sky"][:, :2].mean(0)
        speed = measures["speed"][:, 1].nanmean()
        yield f"{method} | sky {before:.1f} before, {after:.1f} after | speed {speed:.2f}"


def measure_speed(teacher: PixelDiT, student: PixelDiT) -> Iterator[str]:
    """The student is timed with a full cache, and the teacher's time is for its whole clip."""
    card = student.card

    def continue_stream(stream: video.Stream, frame_count: int) -> None:
        for _ in range(frame_count // card.block):
            stream.generate_block(card.sampler)

    for count, rounds in ((1, 15), (64, 1)):
        stream = video.Stream(student, torch.zeros(count, dtype=torch.long, device=student.device))
        continue_stream(stream, (card.window + 2) * card.block)  # also compiles, with --compile
        video.generate_clips(teacher, replace(teacher.card.sampler, steps=1), count, card.frames)
        clip_seconds, stream_seconds, first_seconds = measure_seconds(
            partial(video.generate_clips, teacher, teacher.card.sampler, count, card.frames),
            partial(continue_stream, stream, 4 * card.frames),
            partial(video.generate_clips, student, card.sampler, count, card.block),
            rounds=rounds,
        )
        teacher_rate = count * card.frames / clip_seconds
        student_rate = count * 4 * card.frames / stream_seconds
        cache_bytes = sum(k.nbytes + v.nbytes for k, v in stream.kv_cache.prefix) // count
        yield (
            f"{count} at a time | teacher {teacher_rate:.0f} and student {student_rate:.0f} "
            f"frames/s, {student_rate / teacher_rate:.1f}x | first frame after {clip_seconds:.3f} "
            f"and {first_seconds:.3f} s | cache {cache_bytes:,} bytes a stream"
        )


@torch.inference_mode()
def run_benchmark(config: Config) -> None:
    teacher = video.load_video_model(config.teacher, config)
    student = video.load_video_model(config.student, config, "--student")
    parts = {
        "validation": validate_distance(config, teacher.card),
        "quality": measure_quality(config, teacher, student),
        "switch": measure_switch(config, student) if teacher.card.data == "bounce" else [],
        "speed": measure_speed(teacher, student),
    }
    for part in config.parts or PARTS:
        for line in parts[part]:
            print(line, flush=True)


if __name__ == "__main__":
    common.run_command(Config, run_benchmark, __doc__, memory_flag="--count")
