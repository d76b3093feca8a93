"""The bookkeeping of graph replay, with CUDA mocked. test_gpu.py replays real graphs."""

import contextlib
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

from conftest import create_tiny_model
from nanoturbo.cuda_graph import WARMUP_CALLS, GraphedFunction, capture_cuda_graph


def test_function_is_unchanged_on_a_cpu():
    assert capture_cuda_graph(dict, create_tiny_model()) is dict


def test_each_shape_has_a_graph_and_each_replay_has_its_own_inputs_and_outputs(monkeypatch):
    def capture(inputs):
        static_inputs = [tensor.clone() for tensor in inputs]
        total = torch.zeros(())
        graph = SimpleNamespace(replay=lambda: total.copy_(static_inputs[0].sum()))
        return graph, static_inputs, {"total": total}

    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    update = MagicMock(side_effect=lambda x: {"total": x.sum()})
    graphed = GraphedFunction(update)
    graphed.capture = MagicMock(side_effect=capture)
    inputs = [torch.randn(length) for length in [2, 3] * (WARMUP_CALLS + 3)]
    outputs = [graphed(x) for x in inputs]
    assert outputs == [{"total": x.sum()} for x in inputs]
    assert (update.call_count, graphed.capture.call_count) == (2 * WARMUP_CALLS, 2)
