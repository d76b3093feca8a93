import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from conftest import make_pixels, read_tree, save_image
from nanoturbo import videos
from nanoturbo.messages import UserError
from nanoturbo.videos import check_video_output, load_clips, read_frames, write_video

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
LEVELS = [0, 20, 20, 20, *range(40, 200, 20)]  # an encoder stores the three equal frames as one


def make_frames(levels=LEVELS, size=(8, 8)):
    return [Image.new("RGB", size, (level, 0, 9)) for level in levels]


def save_animation(path, levels=LEVELS, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    first, *rest = make_frames(levels)
    first.save(path, save_all=True, append_images=rest, duration=50, lossless=True, **options)


def run_ffmpeg(arguments, data=b""):
    command = ["ffmpeg", "-loglevel", "error", *arguments.split()]
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout


def save_movie(path, frames, options=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    source = "-f rawvideo -pix_fmt rgb24 -s {}x{} -i -".format(*frames[0].size)
    run_ffmpeg(f"{source} {options} {path}", b"".join(frame.tobytes() for frame in frames))


def read_red_levels(path, size=8, stride=1):
    return [int(frame[0, 0, 0]) for frame in read_frames([Path(path)], size, stride)]


@pytest.mark.parametrize("extension", ["GIF", "webp", "png"])
def test_animations_equal_their_frames_in_natural_order(extension):
    for name in ("run/é 1", "walk/1"):
        save_animation(f"animations/{name}.{extension}")
        for index, frame in enumerate(make_frames()):
            save_image(f"stills/{name}/frame{index}.png", np.array(frame))
    stills, animations = (load_clips(Path(name), 8, 11) for name in ("stills", "animations"))
    assert stills.pixels[:, 0, 0, 0].tolist() == 2 * LEVELS
    assert torch.equal(stills.pixels, animations.pixels)
    assert (
        stills.starts.tolist() == animations.starts.tolist() == [[0, 0], [1, 0], [12, 1], [13, 1]]
    )
    assert stills.class_names == animations.class_names == ["run", "walk"]
    for name in ("stills/run/é 1", "stills/run"):
        assert len(load_clips(Path(name), 8, 4).class_names) == 1
    with pytest.raises(UserError, match=f"1.{extension} has 12 frames"):
        load_clips(Path("animations"), 8, 13)


def test_nine_animated_webps_are_nine_clips(capsys):
    for index in range(9):
        save_animation(f"clips/{index}.webp")
    assert load_clips(Path("clips"), 8, 12).starts.tolist() == [[12 * i, 0] for i in range(9)]
    assert "9 clip(s) with 108 frames" in capsys.readouterr().err


def test_apng_default_image_is_not_a_frame():
    save_animation("clip.png", [255, 10, 20, 30], default_image=True)
    assert read_red_levels("clip.png") == [10, 20, 30]


@given(st.lists(st.integers(0, 255), min_size=2, max_size=9, unique=True), st.integers(1, 4))
def test_stride_keeps_every_nth_frame(levels, stride):
    save_animation("clip.gif", levels)
    assert read_red_levels("clip.gif", stride=stride) == levels[::stride]
    paths = [Path(f"{index}.png") for index in range(len(levels))]
    for path, frame in zip(paths, make_frames(levels), strict=True):
        frame.save(path)
    assert [int(frame[0, 0, 0]) for frame in read_frames(paths, 8, stride)] == levels[::stride]


def test_only_the_training_split_is_loaded():
    for name in ("train/a/1", "train/b/1", "test/a/1"):
        save_animation(f"clips/{name}.gif")
    clips = load_clips(Path("clips"), 8, 12)
    assert (clips.class_names, clips.starts.tolist()) == (["a", "b"], [[0, 0], [12, 1]])


def test_invalid_directories_name_the_cause(monkeypatch):
    with pytest.raises(UserError, match="--data"):
        load_clips(Path("clips"), 8, 2)
    Path("clips").mkdir()
    with pytest.raises(UserError, match="holds no video"):
        load_clips(Path("clips"), 8, 2)
    for name in ("a/1", "b/1", "stray"):
        save_animation(f"clips/{name}.gif")
    with pytest.raises(UserError, match="stray.gif is beside the class directories"):
        load_clips(Path("clips"), 8, 2)
    Path("clips/stray.gif").write_bytes(b"not a GIF")
    with pytest.raises(UserError, match="Cannot read .*stray.gif"):
        load_clips(Path("clips"), 8, 2)
    monkeypatch.setattr(videos, "MAX_CLIP_BYTES", 11 * 3 * 8 * 8)
    with pytest.raises(UserError, match="raise --stride"):
        load_clips(Path("clips/a"), 8, 2)


def test_gif_is_written_incrementally_and_keeps_its_colors():
    arrays = make_pixels(3, 12, 12, 3).repeat(150, 0)  # several times a file's buffer
    sizes = []

    def generate_frames():
        for array in arrays:
            sizes.append(sum(path.stat().st_size for path in Path().glob(".*.partial")))
            yield Image.fromarray(array)

    write_video(Path("long.gif"), generate_frames(), 12.5)
    expected = np.stack([Image.fromarray(array).quantize().convert("RGB") for array in arrays])
    actual = torch.stack(list(read_frames([Path("long.gif")], 12))).permute(0, 2, 3, 1)
    assert np.array_equal(actual, expected)
    assert sizes[-1] > Path("long.gif").stat().st_size / 2
    assert Image.open("long.gif").info["loop"] == 0


@given(st.floats(1, 50))
def test_gif_duration_matches_the_frame_rate(fps):
    write_video(Path("clip.gif"), make_frames(range(30)), fps)
    durations = [frame.info["duration"] for frame in ImageSequence.Iterator(Image.open("clip.gif"))]
    assert sum(durations) == pytest.approx(30_000 / fps, abs=5.001)
    assert min(durations) >= 20


@pytest.mark.parametrize("extension", ["gif", pytest.param("webm", marks=needs_ffmpeg)])
def test_own_output_is_replaceable_and_never_data(extension):
    path = Path(f"clips/stream.{extension}")
    write_video(path, make_frames(), 10)
    check_video_output(path, "--output", 10)
    with pytest.raises(UserError, match="is also an input"):
        check_video_output(path, "--output", 10, f"clips/../{path}")
    save_animation("clips/real.gif")
    assert len(load_clips(Path("clips"), 8, 2).pixels) == len(LEVELS)


@pytest.mark.parametrize(
    "name, fps, message",
    [
        ("real.gif", 10, "not marked as ours"),
        ("directory.gif", 10, "not marked as ours"),
        ("real.gif/new.gif", 10, "not a directory"),
        ("new.txt", 10, "must end in"),
        ("new.gif", 60, "--fps"),
    ],
)
def test_invalid_output_is_rejected(name, fps, message):
    save_animation("real.gif")
    Path("directory.gif").mkdir()
    with pytest.raises(UserError, match=message):
        check_video_output(Path(name), "--output", fps)


def test_missing_ffmpeg_is_an_error_for_input_and_output(monkeypatch):
    save_animation("clips/a.gif")
    Path("clips/b.mp4").write_bytes(b"")
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(UserError, match="b.mp4 needs the ffmpeg program"):
        load_clips(Path("clips"), 8, 2)
    with pytest.raises(UserError, match="new.mov needs the ffmpeg program"):
        check_video_output(Path("new.mov"), "--output", 10)


@needs_ffmpeg
@pytest.mark.parametrize("extension, container", [("MP4", "mp4"), ("webm", "webm"), ("mov", "mov")])
def test_ffmpeg_reads_what_is_written_at_its_frame_rate(extension, container):
    write_video(Path(f"clip.{extension}"), make_frames(size=(33, 32)), 24)
    fields = "-show_entries stream=width,avg_frame_rate,pix_fmt:format=format_name -of csv=p=0"
    probe = subprocess.check_output(
        f"ffprobe -v error {fields} clip.{extension}".split(), text=True
    )
    assert probe.startswith("34,yuv420p,24/1") and container in probe
    data = run_ffmpeg(f"-i clip.{extension} -f rawvideo -pix_fmt rgb24 -")
    red_levels = np.frombuffer(data, np.uint8).reshape(-1, 32, 34, 3)[:, 8, 8, 0]
    assert red_levels.tolist() == pytest.approx(LEVELS, abs=8)
    assert videos.is_own_video(Path(f"clip.{extension}"))


@needs_ffmpeg
@pytest.mark.parametrize("extension", ["mp4", "webm", "mov"])
def test_video_file_is_a_clip_of_its_central_square(extension):
    frames = [Image.new("RGB", (96, 32), "white") for _ in LEVELS]
    for frame, square in zip(frames, make_frames(size=(48, 32)), strict=True):
        frame.paste(square, (24, 0))
    save_movie(f"clips/clip.{extension}", frames)
    pixels = load_clips(Path("clips"), 8, 4, stride=2).pixels
    assert pixels[:, 0].amax((1, 2)).tolist() == pytest.approx(LEVELS[::2], abs=10)
    with pytest.raises(UserError, match="not marked as ours"):
        check_video_output(Path(f"clips/clip.{extension}"), "--output", 10)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["-y.mp4", "take:1.mp4", "é 100%d.mp4"])
def test_file_name_is_not_parsed_as_an_option_or_protocol(name):
    write_video(Path(name), make_frames(size=(16, 16)), 10)
    assert list(read_tree(".")) == [name]
    assert read_red_levels(name) == pytest.approx(LEVELS, abs=8)


@needs_ffmpeg
@pytest.mark.parametrize("extension", ["mp4", "webm"])
def test_truncated_video_is_an_error(extension):
    path = Path(f"clips/clip.{extension}")
    save_movie(path, [Image.fromarray(array) for array in make_pixels(30, 32, 32, 3)])
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(UserError, match=f"ffmpeg cannot read .*clip.{extension}"):
        load_clips(Path("clips"), 8, 2)


@pytest.mark.parametrize("extension", ["gif", pytest.param("mp4", marks=needs_ffmpeg)])
def test_interrupted_write_keeps_the_previous_file(extension):
    def generate_frames():
        yield from make_frames()
        raise KeyboardInterrupt

    Path(f"clip.{extension}").write_bytes(b"previous")
    with pytest.raises(KeyboardInterrupt):
        write_video(Path(f"clip.{extension}"), generate_frames(), 10)
    assert read_tree(".") == {f"clip.{extension}": b"previous"}
