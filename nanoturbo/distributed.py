"""The processes that torchrun starts. Without torchrun there is one, of rank 0."""

import torch
import torch.distributed as dist


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def is_main_process() -> bool:
    """Only the main process writes files."""
    return get_rank() == 0


def gather_objects[T](value: T) -> list[T]:
    """Every process's `value`, ordered by rank. It is also a barrier."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def reduce_max(value: int) -> int:
    """The largest `value` of any process. It uses a CPU tensor, so no GPU is synchronized."""
    if get_world_size() == 1:
        return value
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)
