"""Which directory a command trains in, and when it resumes."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from conftest import make_pixels, read_log_rows, read_tree, run_repa
from nanoturbo.cli import define_flag, parse_args
from nanoturbo.configs import TrainingConfig
from nanoturbo.files import read_json, write_json
from nanoturbo.messages import UserError
from nanoturbo.run import Run
from nanoturbo.run_directory import list_saved_weights


@dataclass
class LaterConfig(TrainingConfig):
    """`TrainingConfig`, after two flags have been added."""

    momentum: float = define_flag(0.9, "", legacy_value=0.0)
    levels: int = define_flag(3, "")


def train_nothing(flags, config_class=TrainingConfig):
    run = Run(parse_args(config_class, flags.split()), "test")
    with run.open({}):
        for step in range(run.step + 1, run.config.steps + 1):
            run.log(step, {"loss": torch.ones(())})
            run.save_checkpoint()
    return run


def test_other_flags_or_data_never_change_an_earlier_run(tiny_files, skip_previews, capsys):
    first = run_repa("--steps 2")
    expected = read_tree(first)
    assert run_repa("--steps 2 --seed 1") == Path(f"{first}-2")
    assert "holds a run with seed 0, not 1, so this is a new run" in capsys.readouterr().err
    assert run_repa("--steps 3 --seed 1") == Path(f"{first}-2")
    for flags, cause in [("--steps 2 --lr 0.5", "lr"), ("--steps 1", "already at step 2")]:
        with pytest.raises(UserError, match=cause):
            run_repa(f"--out {first} {flags}")
    np.savez("data.npz", images=make_pixels(12, 8, 8, 3, seed=1), labels=np.arange(12) % 3)
    with pytest.raises(UserError, match="images"):
        run_repa(f"--out {first} --steps 3")
    with pytest.raises(UserError, match="other files"):
        run_repa("--out . --steps 1")
    assert read_tree(first) == expected


def test_deleting_files_loses_neither_a_run_nor_its_weights(tiny_files, skip_previews):
    first = run_repa("--steps 3")
    second = run_repa("--steps 3 --seed 1")
    (first / "checkpoint.pt").unlink()
    assert run_repa("--steps 2") == Path(f"{first}-3")
    shutil.rmtree(first)
    (second / "log.jsonl").unlink()
    assert run_repa("--steps 4 --seed 1") == second
    assert [row["step"] for row in read_log_rows(second)] == [4]


def test_flag_added_later_takes_its_legacy_value_in_a_stored_run():
    directory = train_nothing("--steps 1").directory
    for flags in ("--steps 2", "--steps 3", "--steps 4 --momentum 0 --levels 3"):
        run = train_nothing(flags, LaterConfig)
        assert (run.directory, run.config.momentum, run.config.levels) == (directory, 0, 3)
    for flags in ("--momentum 0.9", "--levels 4"):
        run = train_nothing(f"--steps 5 {flags}", LaterConfig)
        assert run.directory != directory and run.config.momentum == 0.9


def test_changed_world_size_is_an_error_unless_the_run_is_finished():
    path = train_nothing("--steps 2").directory / "config.json"
    write_json(path, read_json(path) | {"world_size": 2})
    with pytest.raises(UserError, match="global batch; use --nproc-per-node 2"):
        train_nothing("--steps 3")
    assert train_nothing("--steps 2").directory == path.parent
    with pytest.raises(UserError, match="global batch; use --nproc-per-node 2"):
        train_nothing("--steps 3")


def test_another_tools_run_directory_is_never_used():
    write_json(Path("runs/test/config.json"), {"model_type": "bert"})
    with pytest.raises(UserError, match="another tool's config.json"):
        train_nothing("--steps 1 --out runs/test")
    assert train_nothing("--steps 1").directory == Path("runs/test-2")


def test_saved_weights_are_listed_by_step_and_stray_files_are_ignored():
    Path("weights").mkdir()
    for name in ("step-1000000", "step-999999", "step-000005 copy", "best", "._step-000001"):
        Path("weights", f"{name}.safetensors").touch()
    assert list(list_saved_weights(Path())) == [999_999, 1_000_000]
