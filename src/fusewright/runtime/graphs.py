"""Records GPU work as CUDA graphs, in the middle of a caller's step."""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")


def is_usable(device: torch.device) -> bool:
    """Whether work for the device goes to its default stream, where graphs that share memory cannot overlap.

    Deterministic mode fills new tensors, so a graph would overwrite its inputs.
    """
    if device.type != "cuda" or torch.version.hip or device.index != torch._C._cuda_getDevice():
        return False
    return not (torch._C._cuda_getCurrentRawStream(device.index) or torch.are_deterministic_algorithms_enabled())


def has_room(device: torch.device) -> bool:
    """A graph cannot use the memory that PyTorch has cached, and only its own allocator has pools."""
    free, total = torch.cuda.mem_get_info(device)
    return free > total // 4 and torch.cuda.get_allocator_backend() == "native"


def new_pool() -> Any:
    return torch.cuda.graph_pool_handle()


def unowned(tensor: Tensor) -> Tensor:
    """The same memory, without a claim on it."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


@cache
def _recording_state(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.MemPool, Tensor]:
    square = torch.ones(2, 64, 64, device=device, dtype=torch.float16)
    return torch.cuda.Stream(device, priority=-1), torch.cuda.MemPool(), square


def record(run: Callable[[], _T], pool: Any, device: torch.device) -> tuple[torch.cuda.CUDAGraph, _T]:
    """The graph, and the result of `run`, which holds values only after `graph.replay()`. It allocates from `pool`."""
    (stream, workspaces, (square, out)), graph = _recording_state(device), torch.cuda.CUDAGraph()
    collects = gc.isenabled()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # Others free cuBLAS's workspaces, Inductor among them. In this pool, ours stay reserved for our graphs.
        with torch.cuda.use_mem_pool(workspaces):
            torch.mm(square, square, out=out)
            torch.addmm(square[0], square, square, out=out)
        try:
            gc.disable()  # it might destroy another graph
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = run()
            finally:
                graph.capture_end()
        finally:
            if collects:
                gc.enable()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, result
