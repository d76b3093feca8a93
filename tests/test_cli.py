"""Flags, presets, and how a command ends."""

import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import pytest
import torch

from conftest import run_python
from nanoturbo.cli import apply_defaults, define_flag, parse_args, reject_flags, run_command
from nanoturbo.configs import TrainingConfig
from nanoturbo.messages import UserError

PRESETS = {"a": {"batch_size": 8, "rate": 0.1}, "b": {"batch_size": 16}}


@dataclass
class Config(TrainingConfig):
    batch_size: int = define_flag(4, "100% of a batch", minimum=1, maximum=1000)
    rate: float = define_flag(0.5, "")
    shuffle: bool = define_flag(True, "")
    levels: Sequence[float] = define_flag((), "", maximum=1)


def parse_flags(flags):
    return parse_args(Config, flags.split(), PRESETS)


def get_exit_code(monkeypatch, command, flags=""):
    monkeypatch.setattr(sys, "argv", ["script.py", *flags.split()])
    with pytest.raises(SystemExit) as exit_info:
        run_command(Config, command, "Summary.", PRESETS, "--micro-batch")
    return exit_info.value.code


def test_flags_accept_dashes_or_underscores_and_values_are_unchanged():
    config = parse_flags("--save_every 2 --batch-size=3 --out=my_run --no_shuffle --levels 1 .5")
    assert config == Config(
        save_every=2, batch_size=3, out="my_run", shuffle=False, levels=[1, 0.5]
    )
    assert config.given_flags == {"save_every", "batch_size", "out", "shuffle", "levels"}


def test_later_presets_override_earlier_ones_and_flags_override_all():
    assert parse_flags("--preset a b") == Config(batch_size=16, rate=0.1)
    assert parse_flags("--batch-size 4 --preset b --preset a") == Config(batch_size=4, rate=0.1)


def test_derived_defaults_yield_to_flags_and_presets():
    defaults = {"batch_size": 2, "rate": 0.9, "seed": 7}
    config = apply_defaults(parse_flags("--preset b --rate 0.5"), defaults)
    assert config == Config(batch_size=16, rate=0.5, seed=7)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--batch-size 0", "--batch-size (0) must be >= 1."),
        ("--batch-size 1001", "--batch-size (1001) must be <= 1,000."),
        ("--rate nan", "--rate (nan) must be finite."),
        ("--rate inf", "--rate (inf) must be finite."),
        ("--levels 0.5 2", "--levels (2.0) must be <= 1."),
        ("--precision fp8", "--precision (fp8) must be one of auto, fp32, bf16, fp16."),
    ],
)
def test_invalid_value_ends_in_one_message_with_the_flag_and_its_limit(monkeypatch, flags, message):
    assert get_exit_code(monkeypatch, pytest.fail, flags) == message


def test_mistyped_rule_is_an_error():
    with pytest.raises(TypeError, match="minumum"):
        define_flag(1, "", minumum=1)


def test_only_flags_on_the_command_line_are_rejected():
    reject_flags(parse_flags("--preset a"), {"rate": "here"})
    with pytest.raises(UserError, match="--batch-size has no effect here"):
        reject_flags(parse_flags("--batch-size 4"), {"batch_size": "here"})


def test_help_shows_the_defaults(monkeypatch, capsys):
    assert get_exit_code(monkeypatch, pytest.fail, "--help") == 0
    assert "100% of a batch (default: 4)" in " ".join(capsys.readouterr().out.split())


def test_out_of_memory_error_names_the_flag_to_lower(monkeypatch):
    code = get_exit_code(monkeypatch, lambda config: torch.empty(1 << 60, dtype=torch.uint8))
    assert code == "Out of memory; lower --micro-batch."


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_gives_the_conventional_exit_code(monkeypatch, number):
    # A process that a shell starts in the background inherits SIGINT as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    handler = signal.getsignal(signal.SIGTERM)
    assert get_exit_code(monkeypatch, lambda config: signal.raise_signal(number)) == 128 + number
    assert signal.getsignal(signal.SIGTERM) is handler


def test_programming_errors_keep_their_traceback(monkeypatch):
    with pytest.raises(RuntimeError, match="size"):
        get_exit_code(monkeypatch, lambda config: torch.ones(2) + torch.ones(3))


def test_compile_without_a_compiler_ends_in_one_message(tiny_files, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    flags = "--sample --teacher teacher.safetensors --num-samples 1 --compile --device cpu"
    result = run_python("-m", "dmd2_lora", *flags.split())
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("--compile found no C++ compiler")
