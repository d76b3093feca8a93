"""Command lines from dataclasses: each flag is declared once, with its default, help and limits."""

import argparse
import math
import re
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, NoReturn, get_args

import torch.distributed as dist

from nanoturbo.distributed import get_world_size
from nanoturbo.messages import UserError, check_condition, log_message

type Presets = Mapping[str, Mapping[str, Any]]  # the flag values for each name that --preset takes
NO_PRESETS: Presets = {}


@dataclass(frozen=True)
class Flag:
    help: str
    choices: Sequence[str] = ()
    minimum: float = 0
    maximum: float = math.inf
    positional: bool = False
    group: str = ""  # its heading in --help
    mutable_on_resume: bool = False  # it does not affect the result of training
    legacy_value: Any = None  # for a run stored before the flag existed, if not the default


def define_flag(default: Any, help: str, **rules: Any) -> Any:
    """A dataclass field that is also a flag. `rules` are fields of `Flag`."""
    return field(default=default, metadata={"flag": Flag(help, **rules)})


def get_flags(config: Any) -> list[tuple[Field[Any], Flag]]:
    return [(field, field.metadata["flag"]) for field in fields(config) if field.metadata]


def get_flag_names(config: Any, *groups: str) -> list[str]:
    return [field.name for field, flag in get_flags(config) if flag.group in groups]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_flags(config: Any) -> None:
    """Check each value of a config against its flag's choices and limits."""
    for setting, flag in get_flags(config):
        values = getattr(config, setting.name)
        for value in values if isinstance(values, list | tuple) else [values]:
            prefix = f"{format_flag(setting.name)} ({value}) must be"
            if flag.choices and value is not None:
                choices = ", ".join(flag.choices)
                check_condition(value in flag.choices, f"{prefix} one of {choices}.")
            if isinstance(value, int | float):
                check_condition(abs(value) < math.inf, f"{prefix} finite.")
                check_condition(value >= flag.minimum, f"{prefix} >= {flag.minimum:,}.")
                check_condition(value <= flag.maximum, f"{prefix} <= {flag.maximum:,}.")


def reject_flags(config: Any, reasons: Mapping[str, str]) -> None:
    """Raise if the command line gave a flag that would be ignored. `reasons` maps each such flag
    to a phrase such as "with --sample"."""
    for name, reason in reasons.items():
        message = f"{format_flag(name)} has no effect {reason}; remove it."
        check_condition(name not in config.given_flags, message)


def is_flag_set(config: Any, name: str) -> bool:
    """Whether the command line, a preset or a Python caller chose the value of flag `name`."""
    return name in config.given_flags or getattr(config, name) != getattr(type(config), name)


def apply_defaults[C](config: C, defaults: Mapping[str, Any]) -> C:
    """A copy of `config` with `defaults` for the flags that are not set."""
    changes = {name: value for name, value in defaults.items() if not is_flag_set(config, name)}
    return replace(config, **changes)  # type: ignore[type-var]


def create_parser(
    config_class: type, description: str, presets: Presets
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description.partition("\n")[0],
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    groups: dict[str, Any] = {"": parser}
    for setting, flag in get_flags(config_class):
        if flag.group not in groups:
            groups[flag.group] = parser.add_argument_group(flag.group)
        if flag.positional:
            parser.add_argument(setting.name, nargs="?", help=flag.help)
            continue
        value_type = (get_args(setting.type) or [setting.type])[0]
        options: dict[str, Any] = {"help": flag.help.replace("%", "%%")}
        if setting.default not in (None, ()) and setting.default is not False:
            options["help"] += f" (default: {setting.default})"
        if value_type is not bool:
            options["type"] = value_type
        elif setting.default is False:
            options["action"] = "store_true"
        else:
            options["action"] = argparse.BooleanOptionalAction
        if setting.default == ():
            options |= {"action": "extend", "nargs": "+"}
        if flag.choices:
            options["metavar"] = "|".join(flag.choices)
        groups[flag.group].add_argument(format_flag(setting.name), **options)
    if presets:
        text = "named sets of flags; later ones override earlier ones, and your flags override all"
        parser.add_argument("--preset", choices=presets, action="extend", nargs="+", help=text)
    return parser


def parse_args[C](
    config_class: type[C], argv: Sequence[str], presets: Presets = NO_PRESETS, description: str = ""
) -> C:
    """The config for a command line. Its `given_flags` names the flags that `argv` contains."""
    argv = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word) for word in argv]
    given = vars(create_parser(config_class, description, presets).parse_args(argv))
    values: dict[str, Any] = {}
    for name in given.pop("preset", []):
        values |= presets[name]
    config: Any = config_class(**values | given)
    config.given_flags = frozenset(given)
    return config


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM, as an exception. Its argument is the signal's number."""


def raise_interrupted(signal_number: int, frame: object = None) -> NoReturn:
    raise Interrupted(signal_number)


def run_command[C](
    config_class: type[C],
    command: Callable[[C], object],
    description: str | None,
    presets: Presets = NO_PRESETS,
    memory_flag: str = "--batch-size",
) -> None:
    """Parse `sys.argv` and run `command`. Errors that the user can correct end in one message."""
    previous_handler = signal.signal(signal.SIGTERM, raise_interrupted)  # so that cleanup runs
    try:
        command(parse_args(config_class, sys.argv[1:], presets, description or ""))
    except (UserError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt as error:
        log_message("Stopped. The same command resumes from what was last saved.")
        sys.exit(128 + (error.args[0] if isinstance(error, Interrupted) else signal.SIGINT))
    except RuntimeError as error:
        if re.search("out of memory|allocate memory|not enough memory", str(error)):
            sys.exit(f"Out of memory; lower {memory_flag}.")
        if re.search("InvalidCxxCompiler|find C compiler|working triton", str(error)):
            sys.exit("--compile found no C++ compiler or no Triton; install it or drop the flag.")
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        if get_world_size() > 1:
            dist.destroy_process_group()
