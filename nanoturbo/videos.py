"""Reading and writing video files, and loading a directory of clips.

Pillow decodes animations and encodes GIFs. Other formats are piped through the ffmpeg program.
"""

import itertools
import re
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import torch
from PIL import GifImagePlugin, Image, ImageOps, ImageSequence
from torch import Tensor

from nanoturbo.directories import Parts, abbreviate_names, assign_classes, list_files
from nanoturbo.files import check_writable, reserve_temporary_path, write_atomically
from nanoturbo.images import (
    IMAGE_EXTENSIONS,
    SOFTWARE_NAME,
    VIDEO_EXTENSIONS,
    convert_to_rgb,
    convert_to_tensor,
    is_animation,
    is_own_image,
    open_image,
    read_image,
)
from nanoturbo.messages import check_condition, log_message

MAX_CLIP_BYTES = 4 << 30  # of all frames after resizing, which are held in memory
MAX_GIF_FPS = 50  # viewers slow down any frame shorter than 20 ms
OUTPUT_EXTENSIONS = (".gif", ".mp4", ".webm", ".mov")
INPUT_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,asf"  # no playlists, which name other files


# ---- ffmpeg -----------------------------------------------------------------------------------


def check_ffmpeg(path: Path) -> None:
    message = (
        f"{path} needs the ffmpeg program, which is not on the PATH; install it, or use a GIF."
    )
    check_condition(shutil.which("ffmpeg"), message)


def format_file_url(path: Path) -> str:
    """ffmpeg would parse a name such as -y.mp4 as an option, and a:b.mp4 as a protocol."""
    return f"file:{path.absolute()}"


@contextmanager
def open_ffmpeg_pipe(path: Path, mode: str, arguments: Sequence[str]) -> Iterator[IO[bytes]]:
    """ffmpeg's output, if `mode` is "read", or its input, if "write". Errors name `path`."""
    check_ffmpeg(path)
    with tempfile.TemporaryFile() as errors:  # a full pipe would block ffmpeg
        process = subprocess.Popen(
            ["ffmpeg", "-nostdin", "-loglevel", "error", "-xerror", *arguments],
            stdin=subprocess.PIPE if mode == "write" else subprocess.DEVNULL,
            stdout=subprocess.PIPE if mode == "read" else subprocess.DEVNULL,
            stderr=errors,
        )
        pipe = process.stdin or process.stdout
        assert pipe is not None
        try:
            with suppress(BrokenPipeError), pipe:  # ffmpeg has exited; its reason is raised below
                yield pipe
            process.wait()
        finally:
            process.kill()
            process.wait()
        errors.seek(0)
        reason = errors.readline().decode(errors="replace").strip()
    # After some decoding errors, such as a truncated WebM file, the exit status is still 0.
    has_failed = process.returncode != 0 or (mode == "read" and reason)
    check_condition(not has_failed, f"ffmpeg cannot {mode} {path} ({reason}).")


def get_input_arguments(path: Path) -> list[str]:
    return ["-format_whitelist", INPUT_CONTAINERS, "-i", format_file_url(path)]


def decode_with_ffmpeg(path: Path, size: int) -> Iterator[Image.Image]:
    crop = "crop='min(iw,ih/sar)':'min(ih,iw*sar)':exact=1"  # the central square, as displayed
    scale = f"scale={size}:{size}:flags=bicubic+accurate_rnd+full_chroma_int"
    output = ["-map", "0:V:0", "-vf", f"{crop},{scale}", "-f", "rawvideo", "-pix_fmt", "rgb24"]
    with open_ffmpeg_pipe(path, "read", [*get_input_arguments(path), *output, "pipe:1"]) as pipe:
        while len(data := pipe.read(3 * size**2)) == 3 * size**2:
            yield Image.frombytes("RGB", (size, size), data)


def encode_with_ffmpeg(path: Path, frames: Iterator[Image.Image], fps: float) -> None:
    first = next(frames)
    with reserve_temporary_path(path) as temporary_path:
        arguments = [
            *("-f", "rawvideo", "-pix_fmt", "rgb24", "-framerate", str(fps)),
            *("-video_size", f"{first.width}x{first.height}", "-i", "pipe:0"),
            # Players need 4:2:0 chroma, which needs even sides.
            *("-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p"),
            *("-metadata", f"comment={SOFTWARE_NAME}", "-f", path.suffix[1:].lower()),
            format_file_url(temporary_path),
        ]
        with open_ffmpeg_pipe(path, "write", arguments) as pipe:
            for frame in itertools.chain([first], frames):
                pipe.write(frame.tobytes())
        temporary_path.replace(path)


# ---- Writing ----------------------------------------------------------------------------------


def is_own_video(path: Path) -> bool:
    """Whether `write_video` wrote `path`."""
    if path.suffix.lower() not in VIDEO_EXTENSIONS:
        return is_own_image(path)
    arguments = [*get_input_arguments(path), "-f", "ffmetadata", "pipe:1"]
    with open_ffmpeg_pipe(path, "read", arguments) as pipe:
        return f"comment={SOFTWARE_NAME}".encode() in pipe.read().lower().splitlines()


def check_video_output(path: Path, flag: str, fps: float, input_path: str | None = None) -> None:
    """Raise unless `path` can be written, and is neither `input_path` nor an unrelated file."""
    message = f"{flag} ({path}) must end in one of {', '.join(OUTPUT_EXTENSIONS)}."
    check_condition(path.suffix.lower() in OUTPUT_EXTENSIONS, message)
    if path.suffix.lower() == ".gif":
        check_condition(fps <= MAX_GIF_FPS, f"--fps ({fps}) must be <= {MAX_GIF_FPS} for a GIF.")
    else:
        check_ffmpeg(path)
    check_writable(path.parent, flag)
    if path.exists():
        is_input = input_path is not None and path.resolve() == Path(input_path).resolve()
        check_condition(not is_input, f"{flag} ({path}) is also an input; choose another name.")
        message = f"{flag} ({path}) exists and is not marked as ours; remove it or change the name."
        check_condition(path.is_file() and is_own_video(path), message)


def write_video(path: Path, frames: Iterable[Image.Image], fps: float) -> None:
    """Encode RGB `frames` as they arrive, in the format that the extension of `path` names."""
    if path.suffix.lower() != ".gif":
        encode_with_ffmpeg(path, iter(frames), fps)
        return
    with write_atomically(path) as file:  # Pillow's `save_all` would hold every frame in memory
        for index, frame in enumerate(frames):
            frame = frame.quantize()
            if index == 0:
                info = {"loop": 0, "comment": SOFTWARE_NAME}
                file.writelines(GifImagePlugin.getheader(frame, info=info)[0])
            # A duration is a multiple of 10 ms. Rounding the end times keeps the mean rate.
            duration = 10 * (round(100 * (index + 1) / fps) - round(100 * index / fps))
            chunks = GifImagePlugin.getdata(frame, duration=duration, include_color_table=True)
            file.writelines(chunks)
        file.write(b";")


# ---- Reading ----------------------------------------------------------------------------------


def is_video_file(path: Path) -> bool:
    if path.suffix.lower() in VIDEO_EXTENSIONS:
        return True
    with open_image(path) as image:
        return is_animation(image)


def decode_animation(path: Path) -> Iterator[Image.Image]:
    """Encoders store equal consecutive frames as one long frame, which is repeated here."""
    with open_image(path) as image:
        message = f"{path} holds values of unknown range; save it with 8 or 16 unsigned bits."
        check_condition(image.mode not in ("F", "I"), message)
        first_index = 1 if image.info.get("default_image") else 0  # an APNG's still preview
        durations = []
        for frame in itertools.islice(ImageSequence.Iterator(image), first_index, None):
            frame.load()  # a WebP frame has no duration until then
            durations.append(frame.info.get("duration") or 100)
    period = statistics.median_low(durations)
    with open_image(path) as image:
        frames = itertools.islice(ImageSequence.Iterator(image), first_index, None)
        for frame, duration in zip(frames, durations, strict=True):
            rgb = convert_to_rgb(ImageOps.exif_transpose(frame))
            yield from itertools.repeat(rgb, max(1, round(duration / period)))


def read_frames(paths: Sequence[Path], size: int, stride: int = 1) -> Generator[Tensor]:
    """Every `stride`-th frame of one video file or of still images, as uint8 [3, size, size]."""
    if paths[0].suffix.lower() in VIDEO_EXTENSIONS:
        frames = decode_with_ffmpeg(paths[0], size)
    elif is_video_file(paths[0]):
        frames = decode_animation(paths[0])
    else:
        frames = map(read_image, paths)
    for frame in itertools.islice(frames, 0, None, stride):
        yield convert_to_tensor(frame, size)


def get_natural_key(path: Path) -> list[int | str]:
    """A sort key that puts frame2 before frame10."""
    parts = re.split(r"(\d+)", path.stem)
    return [int(part) if part.isdecimal() else part.lower() for part in parts]


def find_clips(root: Path) -> dict[Parts, list[Path]]:
    """The files of each clip, by its path below `root`: a video file, or a directory of stills."""
    clips = {}
    for parts, names in list_files(root, IMAGE_EXTENSIONS | VIDEO_EXTENSIONS):
        stills = []
        for path in (root.joinpath(*parts, name) for name in names):
            if not is_video_file(path):
                stills.append(path)
            elif not is_own_video(path):
                clips[*parts, path.name] = [path]
        if stills:
            clips[parts] = sorted(stills, key=get_natural_key)
    return clips


class ClipSet(NamedTuple):
    pixels: Tensor  # uint8 [N, 3, size, size]: the frames of one clip after another
    starts: Tensor  # [windows, 2]: the first frame of each training window, and its label
    class_names: list[str]


def load_clips(root: Path, size: int, frame_count: int, stride: int = 1) -> ClipSet:
    """The clips in `root`, each of at least `frame_count` frames. Their parents are the classes."""
    message = f"There is no directory at {root}; give a directory of clips, or bounce, with --data."
    check_condition(root.is_dir(), message)
    clips = find_clips(root)
    check_condition(clips, f"--data ({root}) holds no video files, animations or frames.")
    classes = assign_classes(root, (parts[:-1] for parts in clips))
    labels = {parts: classes.labels[parts[:-1]] for parts in clips if parts[:-1] in classes.labels}
    too_large = (
        f"{root} exceeds {MAX_CLIP_BYTES >> 30} GiB of frames; raise --stride or lower --size."
    )
    pixels = bytearray()
    frame_bytes = 3 * size**2
    starts = []
    for parts, label in labels.items():
        path = root.joinpath(*parts)
        check_condition(label >= 0, f"{path} is beside the class directories; move it into one.")
        first = len(pixels) // frame_bytes
        with closing(read_frames(clips[parts], size, stride)) as frames:
            for frame in frames:
                check_condition(len(pixels) + frame_bytes <= MAX_CLIP_BYTES, too_large)
                pixels += frame.numpy().tobytes()
        length = len(pixels) // frame_bytes - first
        message = f"{path} has {length} frames at --stride {stride}; --frames needs {frame_count}."
        check_condition(length >= frame_count, message)
        starts += [(first + offset, label) for offset in range(length - frame_count + 1)]
    log_message(
        f"Found {len(labels):,} clip(s) with {len(pixels) // frame_bytes:,} frames in {root}, used "
        f"at {size}x{size}, in {len(classes.names):,} class(es): {abbreviate_names(classes.names)}."
    )
    tensor = torch.frombuffer(pixels, dtype=torch.uint8).view(-1, 3, size, size)
    return ClipSet(tensor, torch.tensor(starts), classes.names)
