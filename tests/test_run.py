"""A run's log, chart, exported weights, lock and signals. test_all.py resumes each trainer."""

import os
import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from conftest import read_tree, run_repa
from nanoturbo.configs import TEACHER_PRESETS, TrainingConfig
from nanoturbo.messages import UserError
from nanoturbo.run import EXPORT_BYTES, Run, read_log
from nanoturbo.run_directory import list_saved_weights
from nanoturbo.weights import read_weights


def create_run(**options):
    return Run(TrainingConfig(out="run", **options), "")


def test_log_rows_hold_the_mean_since_the_previous_row():
    run = create_run(steps=13)
    with run.open({}):
        for step in range(1, 14):
            run.log(step, {"loss": torch.tensor(float(step))})
    with Path("run/log.jsonl").open("a") as log:
        log.write('{"step": 2')  # as a killed process leaves it
    assert [(row["step"], row["loss"]) for row in read_log(Path("run"))] == [(10, 5.5), (13, 12)]


def test_each_preview_comes_with_a_chart_of_the_log(tiny_files):
    directory = run_repa("--steps 2")
    texts = {text.text for text in ElementTree.parse(directory / "log.svg").iterfind("{*}text")}
    assert {"flow against step", "grad_norm against step"} <= texts
    assert (directory / "step-000002.png").exists()


def test_weights_are_exported_at_each_checkpoint_unless_they_are_large(
    tiny_files, skip_previews, monkeypatch
):
    directory = run_repa("--steps 7 --save-every 2")
    paths = list_saved_weights(directory)
    assert list(paths) == [2, 4, 6, 7]
    final_weights = read_weights(directory / "model.safetensors")[0]
    assert_close(read_weights(paths[7])[0], final_weights, atol=0, rtol=0)
    monkeypatch.setattr("nanoturbo.run.EXPORT_BYTES", paths[7].stat().st_size / 2.9)
    directory = run_repa("--steps 7 --save-every 1 --out large")
    assert list(list_saved_weights(directory)) == [1, 3, 6, 7]


@pytest.mark.parametrize("save_every", [TEACHER_PRESETS["xl"]["save_every"], 3000, 7001])
def test_large_weights_are_exported_at_least_every_10000_steps(monkeypatch, save_every):
    monkeypatch.setattr("nanoturbo.run.EXPORT_BYTES", 1)
    run = create_run(steps=70_000, save_every=save_every)
    Path("run/weights").mkdir(parents=True)
    for run.step in range(1, 70_001):
        if run.is_export_due():
            run.weights_path.write_bytes(bytes(3_200_000_000 // EXPORT_BYTES))  # XL, to scale
    intervals = torch.tensor([0, *list_saved_weights(run.directory)]).diff()
    assert intervals.max() <= 10_000 and intervals.sum() == 70_000 and len(intervals) <= 11


def test_second_run_is_locked_out_until_the_first_closes():
    second = create_run()
    with (
        create_run().open({}),
        pytest.raises(UserError, match="Another process is training in run"),
        second.open({}),
    ):
        pytest.fail("both runs are open")
    with second.open({}):
        assert second.step == 0


def test_opening_a_run_removes_a_killed_processs_temporaries():
    with create_run().open({}):
        expected = read_tree("run") | {"weights": {}}
    Path("run/weights").mkdir()
    for name in (".checkpoint.pt", "weights/.step-000007.safetensors"):
        Path("run", f"{name}.{os.getpid()}.partial").touch()
    with create_run().open({}):
        assert read_tree("run") == expected


def test_non_finite_weights_are_never_saved():
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.bias, torch.inf)
    run = create_run(steps=1)
    with run.open({"layer": layer}), pytest.raises(UserError, match="layer was not finite"):
        run.log(1, {"loss": torch.ones(())})


def test_second_sigint_stops_at_once_but_a_second_sigterm_does_not():
    run = create_run()
    with pytest.raises(KeyboardInterrupt), run.open({}):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGTERM):
            signal.raise_signal(number)
        run.log(1, {})
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the second SIGINT was deferred")
    assert run.step == 1 and run.is_checkpoint_due()
