"""LoRA files in the layouts of PEFT, diffusers and kohya.

Each stores two factors for a layer P, which add scale·B·A to its weight:

    layout      key of A                                  scale
    PEFT        base_model.model.P.lora_A.weight          from adapter_config.json
    diffusers   unet.P.lora_A.weight, or transformer.P    from a config in the header, or 1
    kohya       lora_unet_P.lora_down.weight, . as _      the tensor lora_unet_P.alpha / rank, or 1

A Linear has A [rank, in] and B [out, rank]; a Conv2d has A [rank, in, k, k], B [out, rank, 1, 1].
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nanoturbo.files import read_json, write_json
from nanoturbo.messages import UserError, check_condition, wrap_read_errors
from nanoturbo.weights import (
    Weights,
    is_safetensors,
    read_header,
    read_weights,
    strip_wrapper_prefixes,
    write_weights,
)

PEFT_FILE = "adapter_model.safetensors"
PEFT_CONFIG_FILE = "adapter_config.json"
DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
KOHYA_FILE = "adapter_kohya.safetensors"
ADAPTER_FILES = (PEFT_FILE, "adapter_model.bin", DIFFUSERS_FILE, "pytorch_lora_weights.bin")

PEFT_PREFIX = "base_model.model."
DOTTED_PREFIXES = (PEFT_PREFIX, "unet.", "transformer.", "diffusion_model.")
KOHYA_PREFIXES = ("lora_unet_", "lora_transformer_")
TENSOR_ROLES = {  # by the suffix of a key; the rest of the key is the layer's stem
    ".lora_A.weight": "A",
    ".lora_B.weight": "B",
    ".lora_down.weight": "A",
    ".lora_up.weight": "B",
    ".lora.down.weight": "A",
    ".lora.up.weight": "B",
    ".alpha": "alpha",
}

# Every option of a PEFT config must be in one of these three tables, or be unset.
SCALE_OPTIONS = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
IGNORED_OPTIONS = {
    # Provenance.
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    # The choice of layers, which the tensors' keys repeat.
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform"),
    # Training only.
    *("inference_mode", "lora_dropout", "eva_config"),
    # Parameters of options that are themselves checked.
    *("megatron_core", "qalora_group_size", "corda_config", "loftq_config"),
}
SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # Other initializations, such as PiSSA, also change the base weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
}


class LoRAFactors(NamedTuple):
    """The update W += scale * (B.flatten(1) @ A.flatten(1)).view_as(W)."""

    A: Tensor
    B: Tensor
    scale: float


@dataclass(frozen=True)
class AdapterFile:
    path: Path
    metadata: dict[str, Any]  # empty unless `write_adapter` wrote the file
    factors: dict[str, LoRAFactors]  # by stem: the layer's name as the file spells it

    def match_layers(self, model: nn.Module) -> dict[str, LoRAFactors]:
        """All the factors, by their layer's name in `model.named_modules()`."""
        # A name with underscores for dots cannot be parsed, so list each layer's possible stems.
        names_by_stem = defaultdict(list)
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                for stem in list_stems(strip_wrapper_prefixes(name)):
                    names_by_stem[stem].append(name)

        matched = {}
        for stem, factors in self.factors.items():
            names = names_by_stem[stem.replace("_orig_mod_", "")]
            message = f"{self.path} adapts {stem}, which is not a Linear or Conv2d of this model."
            check_condition(names, message)
            message = f"{self.path}: {stem} is ambiguous; it could be {' or '.join(names)}."
            check_condition(len(names) == 1, message)
            name = names[0]
            check_condition(name not in matched, f"{self.path} adapts {name} twice.")
            check_factor_shapes(self.path, name, model.get_submodule(name), factors)
            matched[name] = factors
        return matched


def list_stems(name: str) -> list[str]:
    """The spellings of a layer's name in each layout, saved with or without a DDP wrapper."""
    stems = []
    for saved_name in (name, f"module.{name}"):
        stems += [prefix + saved_name for prefix in ("", *DOTTED_PREFIXES)]
        stems += [prefix + saved_name.replace(".", "_") for prefix in KOHYA_PREFIXES]
    return stems


def check_factor_shapes(path: Path, name: str, layer: nn.Module, factors: LoRAFactors) -> None:
    message = f"{path} adapts {name}, a grouped convolution, which is not supported."
    check_condition(getattr(layer, "groups", 1) == 1, message)
    output_width, input_width, *kernel = layer.get_parameter("weight").shape
    rank = len(factors.A)
    expected = [[rank, input_width, *kernel], [output_width, rank, *(1 for _ in kernel)]]
    actual = [list(factors.A.shape), list(factors.B.shape)]
    message = f"{path} is for another model: A and B of {name} are {actual}, expected {expected}."
    check_condition(actual == expected, message)


# ---- Writing ----------------------------------------------------------------------------------


def write_adapter(
    directory: Path,
    factors: Mapping[str, tuple[Tensor, Tensor]],
    metadata: dict[str, Any],
    component: str,
) -> None:
    """Write each layer's (A, B) in all three layouts. `component` is "unet" or "transformer".

    Alpha equals the rank, so the scale is 1 even in a loader that ignores alpha.
    """
    check_condition(factors, f"The adapter for {directory} has no layers.")
    factors = {strip_wrapper_prefixes(name): pair for name, pair in factors.items()}
    config = create_peft_config({name: len(A) for name, (A, _) in factors.items()})
    write_json(directory / PEFT_CONFIG_FILE, config)
    write_weights(directory / PEFT_FILE, create_dotted_weights(factors, PEFT_PREFIX), metadata)
    write_weights(
        directory / DIFFUSERS_FILE,
        create_dotted_weights(factors, f"{component}."),
        metadata,
        lora_adapter_metadata=json.dumps({f"{component}.{k}": v for k, v in config.items()}),
    )
    write_weights(
        directory / KOHYA_FILE,
        create_kohya_weights(factors),
        metadata,
        ss_network_module="networks.lora",
        ss_network_dim=str(config["r"]),
        ss_network_alpha=str(config["lora_alpha"]),
    )


def create_peft_config(ranks: dict[str, int]) -> dict[str, Any]:
    rank = max(ranks.values())
    pattern = {f"^{re.escape(name)}": value for name, value in ranks.items() if value != rank}
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": pattern,
        "alpha_pattern": pattern,
        "bias": "none",
        # PEFT matches a list of names by suffix, but a regular expression against the whole name.
        "target_modules": "|".join(map(re.escape, ranks)),
    }


def create_dotted_weights(factors: Mapping[str, tuple[Tensor, Tensor]], prefix: str) -> Weights:
    weights = {}
    for name, (A, B) in factors.items():
        weights[f"{prefix}{name}.lora_A.weight"] = A
        weights[f"{prefix}{name}.lora_B.weight"] = B
    return weights


def create_kohya_weights(factors: Mapping[str, tuple[Tensor, Tensor]]) -> Weights:
    stems = ["lora_unet_" + name.replace(".", "_") for name in factors]
    if len(set(stems)) < len(stems):  # a.b_c and a_b.c collide; ComfyUI also reads dotted names
        stems = [f"diffusion_model.{name}" for name in factors]
    weights = {}
    for stem, (A, B) in zip(stems, factors.values(), strict=True):
        weights[f"{stem}.lora_down.weight"] = A
        weights[f"{stem}.lora_up.weight"] = B
        weights[f"{stem}.alpha"] = torch.tensor(float(len(A)))
    return weights


# ---- Reading ----------------------------------------------------------------------------------


def read_adapter(path: Path) -> AdapterFile:
    """Read a LoRA file in any of the three layouts, or the one in the directory `path`."""
    if path.is_dir():
        files = [path / name for name in ADAPTER_FILES if (path / name).exists()]
        check_condition(files, f"{path} has no {PEFT_FILE}; give the path of the LoRA file itself.")
        path = files[0]
    weights, metadata = read_weights(path)
    factors = {}
    with wrap_read_errors(path, "a LoRA"):
        config = read_config(path, weights, is_ours=bool(metadata))
        check_options(path, config)
        for stem, tensors in group_tensors(path, weights).items():
            message = f"{path} holds only part of the factors A and B for {stem}."
            check_condition("A" in tensors and "B" in tensors, message)
            scale = compute_scale(path, stem, tensors, config)
            factors[stem] = LoRAFactors(tensors["A"].float(), tensors["B"].float(), scale)
    check_condition(factors, f"{path} adapts no layers.")
    return AdapterFile(path, metadata, factors)


def read_config(path: Path, weights: Weights, is_ours: bool) -> dict[str, Any]:
    """The PEFT config that applies to `path`, or {} if its layout has none."""
    config_path = path.with_name(PEFT_CONFIG_FILE)
    if path.stem == "adapter_model" and config_path.exists():
        return read_json(config_path)
    if any(key.startswith(PEFT_PREFIX) for key in weights) and not is_ours:
        message = f"{path} needs its {PEFT_CONFIG_FILE} in the same directory, for lora_alpha."
        check_condition(config_path.exists(), message)
        return read_json(config_path)
    header_strings = read_header(path)[1] if is_safetensors(path) else {}
    config = json.loads(header_strings.get("lora_adapter_metadata", "{}"))
    return {remove_component_prefix(option): value for option, value in config.items()}


def remove_component_prefix(name: str) -> str:
    prefix = next((prefix for prefix in DOTTED_PREFIXES if name.startswith(prefix)), "")
    return name.removeprefix(prefix)


def check_options(path: Path, config: dict[str, Any]) -> None:
    for option, value in config.items():
        if option in SUPPORTED_VALUES:
            is_supported = value in SUPPORTED_VALUES[option]
        else:
            is_unset = value is False or value in (None, [], {})
            is_supported = is_unset or option in SCALE_OPTIONS | IGNORED_OPTIONS
        message = f"{path} uses {option}={value!r}, which is not supported; give a plain LoRA."
        check_condition(is_supported, message)


def group_tensors(path: Path, weights: Weights) -> dict[str, Weights]:
    """Each stem's tensors, by role: "A", "B" or "alpha"."""
    groups: dict[str, Weights] = defaultdict(dict)
    for key, tensor in weights.items():
        suffix = next(filter(key.endswith, TENSOR_ROLES), None)
        if suffix is None:
            raise UserError(f"{path} holds {key}, which is not a factor of a plain LoRA.")
        tensors = groups[key.removesuffix(suffix)]
        check_condition(TENSOR_ROLES[suffix] not in tensors, f"{path} holds {key} under two names.")
        tensors[TENSOR_ROLES[suffix]] = tensor
    return groups


def compute_scale(path: Path, stem: str, tensors: Weights, config: dict[str, Any]) -> float:
    rank = len(tensors["A"])
    if not config:
        return float(tensors.get("alpha", rank)) / rank
    check_condition("alpha" not in tensors, f"{path} has both {stem}.alpha and a lora_alpha.")
    name = remove_component_prefix(stem)
    config_rank = get_layer_option(name, config.get("rank_pattern"), config.get("r", 8))
    message = f"{path}: {name} has rank {rank}, but the adapter's config has r={config_rank}."
    check_condition(config_rank == rank, message)
    alpha = get_layer_option(name, config.get("alpha_pattern"), config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def get_layer_option(name: str, patterns: dict[str, float] | None, default: float) -> float:
    """The value of the first regular expression that matches a dotted suffix of `name`."""
    for pattern, value in (patterns or {}).items():
        if re.search(rf"(^|\.)({pattern})$", name):
            return value
    return default
