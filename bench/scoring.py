"""Time fid.py, pytorch-fid and torch-fidelity as whole commands: python -m bench.scoring

Needs the `peers` extra and a Unix. All three run the standard graph on the same weights, with
nothing cached. fid.py computes all six scores, and the peers compute only FID.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

import common
import fid
from common import define_flag

PEERS = ("pytorch-fid", "torch-fidelity")
PYTORCH_FID_PROGRAM = (  # it passes `disp` to `sqrtm`, which SciPy 1.18 does not accept
    "import scipy.linalg as linalg, pytorch_fid.fid_score as peer; sqrtm = linalg.sqrtm; "
    "linalg.sqrtm = lambda matrix, disp=True: sqrtm(matrix) if disp else (sqrtm(matrix), 0); "
    "peer.main()"
)


@dataclass
class Config:
    device: str = define_flag("cpu", "where all the commands run", choices=("cpu", "cuda"))
    count: int = define_flag(300, "images per side", minimum=2, maximum=common.MAX_SAMPLES)
    photos: str | None = define_flag(
        None, "crop 500x375 JPEGs from this directory (default: 32x32 PNGs)"
    )
    peers: Sequence[str] = define_flag((), "(default: both)", choices=PEERS)
    peer_batch_size: int | None = define_flag(None, "(default: each peer's own)", minimum=1)

    def __post_init__(self) -> None:
        common.check_flags(self)


def generate_inputs(config: Config) -> Iterator[Image.Image]:
    """Images of one size, because neither peer can batch mixed sizes."""
    data = common.open_data(config.photos or "shapes", "--photos")
    rng = np.random.default_rng(0)
    while True:
        image = data.read_image(int(rng.integers(len(data.labels))), None)
        if config.photos:
            bleed, x, y = rng.random(3)
            image = ImageOps.fit(image, (500, 375), bleed=bleed / 4, centering=(x, y))
        yield image


def write_stand_in(torch_home: Path) -> Path:
    """torchvision's weights with the standard file's keys and container, in pytorch-fid's cache."""
    weights, _ = common.read_weights(fid.download_inception("inception-tv"))
    weights |= {"fc.weight": torch.zeros(1008, 2048), "fc.bias": torch.zeros(1008)}
    path = torch_home / "hub" / "checkpoints" / Path(fid.STANDARD_URL).name
    path.parent.mkdir(parents=True)
    torch.save(weights, path, _use_new_zipfile_serialization=False)
    return path


def create_commands(config: Config, weights_path: Path) -> dict[str, list[str]]:
    """Python's arguments for each tool."""
    # fid.py loads this container only if it has the pinned checksum, so pin the stand-in's.
    program = (
        f"import sys; sys.path.insert(0, {str(Path(fid.__file__).parent)!r}); import fid; "
        f"fid.STANDARD_SHA256 = {fid.hash_file(weights_path)!r}; fid.main()"
    )
    arguments = ["fake", "real", "--device", config.device]
    commands = {"fid.py": ["-c", program, *arguments, "--weights", str(weights_path)]}
    peer_commands = {
        "pytorch-fid": ["-c", PYTORCH_FID_PROGRAM, *arguments],
        "torch-fidelity": [
            *("-m", "torch_fidelity.fidelity", "--fid", "--input1", "fake", "--input2", "real"),
            *("--no-cache", "--feature-extractor-weights-path", str(weights_path)),
            *(["--cpu"] if config.device == "cpu" else ["--gpu", "0"]),
        ],
    }
    batch_flags = ["--batch-size", str(config.peer_batch_size)] if config.peer_batch_size else []
    return commands | {name: peer_commands[name] + batch_flags for name in config.peers or PEERS}


def measure_command(name: str, arguments: list[str], directory: Path) -> None:
    environment = os.environ | {"TORCH_HOME": str(directory)}
    with tempfile.TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=directory, env=environment, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        log.seek(0)
        output = log.read()
    common.check_condition(status == 0, f"{name} failed:\n{output[-2000:]}")
    value = re.findall(r"(?mi)^(?:fid|frechet_inception_distance):? +([\d.]+)", output)[-1]
    megabytes = usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    print(f"{name} | {seconds:.1f} s | {megabytes} MB | FID {float(value):.3f}", flush=True)


def run_benchmark(config: Config) -> None:
    images = generate_inputs(config)
    extension = "jpg" if config.photos else "png"
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for side in (directory / "fake", directory / "real"):
            side.mkdir()
            for index in range(config.count):
                next(images).save(side / f"{index}.{extension}", quality=90)
        for tool, arguments in create_commands(config, write_stand_in(directory)).items():
            measure_command(tool, arguments, directory)


if __name__ == "__main__":
    common.run_command(Config, run_benchmark, __doc__)
