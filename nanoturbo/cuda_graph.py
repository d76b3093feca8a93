"""Replaying a whole training step as one CUDA graph.

A GPU runs a small model's kernels faster than Python launches them. A graph records the launches
once and repeats them with no Python in between. The result is the same.
"""

import gc
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from nanoturbo.distributed import get_world_size
from nanoturbo.model import DiffusionModel

type Metrics = dict[str, Tensor]  # scalars that stay on the device until they are logged
type Scalar = float | Tensor  # a number, which inside a graph is a tensor with no dimensions

WARMUP_CALLS = 2  # they create the optimizer's state, the cached tables and any compiled code


def capture_cuda_graph(update: Callable[..., Metrics], model: nn.Module) -> Callable[..., Metrics]:
    """`update`, replayed as a graph if `model` is a small model of ours on a single GPU.

    Its arguments must be tensors and numbers, it must change its state in place, and it must not
    branch on a value or copy between devices.
    """
    is_small = isinstance(model, DiffusionModel) and not model.recompute
    if is_small and next(model.parameters()).is_cuda and get_world_size() == 1:
        return GraphedFunction(update)
    return update


class GraphedFunction:
    """Holds one graph for each combination of argument shapes."""

    def __init__(self, function: Callable[..., Metrics]) -> None:
        self.function = function
        self.stream = torch.cuda.Stream()
        self.call_counts: Counter[object] = Counter()
        self.graphs: dict[object, tuple[torch.cuda.CUDAGraph, list[Tensor], Metrics]] = {}

    def __call__(self, *arguments: Scalar) -> Metrics:
        inputs = [
            value if isinstance(value, Tensor) else torch.full((), value, device="cuda")
            for value in arguments
        ]
        shapes = tuple(tensor.shape for tensor in inputs)
        self.call_counts[shapes] += 1
        if self.call_counts[shapes] <= WARMUP_CALLS:
            return self.warm_up(inputs)
        if shapes not in self.graphs:
            self.graphs[shapes] = self.capture(inputs)
        graph, static_inputs, static_metrics = self.graphs[shapes]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return {name: value.detach().clone() for name, value in static_metrics.items()}

    def warm_up(self, inputs: list[Tensor]) -> Metrics:
        """An ordinary call, on the stream that will capture: autograd remembers the stream."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            metrics = self.function(*inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return metrics

    def capture(self, inputs: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Metrics]:
        gc.collect()  # freeing an earlier graph during the capture would invalidate it
        graph = torch.cuda.CUDAGraph()
        static_inputs = [tensor.clone() for tensor in inputs]
        with torch.cuda.graph(graph, stream=self.stream):
            static_metrics = self.function(*static_inputs)
        return graph, static_inputs, static_metrics
