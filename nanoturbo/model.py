"""The base class of the networks that `common.load_model` returns."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

lazy from nanoturbo.noise_schedule import NoiseSchedule


def autocast(device: torch.device, precision: torch.dtype) -> AbstractContextManager[Any]:
    """Compute matrix products in `precision`. Weights and everything outside stay in fp32."""
    if precision == torch.float32:
        return nullcontext()
    return torch.autocast(device.type, precision, cache_enabled=False)  # no copy of the weights


class DiffusionModel(nn.Module):
    """A network that is called as `model(x_t, t, y)` and returns the velocity in fp32."""

    arch: Any  # the subclass's configuration, which includes `classes`
    card: Any  # a `common.ModelMetadata`
    channels: int = 3
    precision: torch.dtype = torch.float32
    recompute: bool = False  # activation checkpointing
    schedule: NoiseSchedule | None = None  # for a network that was trained on discrete timesteps

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.precision)

    def get_blocks(self) -> list[nn.Module]:
        """The repeated blocks, which --compile compiles one at a time."""
        raise NotImplementedError

    def compile_blocks(self) -> None:
        # Blocks of one shape share their compiled code, but each adapter, batch size, cache
        # length and gradient mode needs a version of its own.
        torch._dynamo.config.recompile_limit = 256
        for block in self.get_blocks():
            block.compile(dynamic=False)

    def run_block(self, block: nn.Module, *inputs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=False)
        return block(*inputs)


def find_wide_layers(model: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    """The Linears and ungrouped convolutions with more than 16 input and output channels. They
    hold nearly all the weights; the others map to or from a pixel's few channels."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        and getattr(layer, "groups", 1) == 1
        and min(layer.weight.shape[:2]) > 16
    }


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
