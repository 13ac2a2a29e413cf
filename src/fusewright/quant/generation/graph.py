"""Recording a step as a CUDA graph."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[], Tensor]
Recorder = Callable[[Step], Step]
"""Runs a step up to three times. Each call of its result runs the same operators on the same tensors."""


def cuda_graph(step: Step) -> Step:
    """Raises if the step waits for a value on the GPU, which a replay would not read again."""
    stream, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            step()  # compiles the kernels, which may wait
            torch.cuda.set_sync_debug_mode("error")  # a wait inside the capture would spoil the stream
            step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
