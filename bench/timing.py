"""Timing that the benchmarks share."""

import statistics
import time
from collections.abc import Callable

import torch


def measure_seconds(*jobs: Callable[[], object], rounds: int = 30) -> list[float]:
    """Each job's median time. The jobs alternate, so that any other load slows them all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, job_times in zip(jobs, times, strict=True):
            start_time = time.perf_counter()
            job()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            job_times.append(time.perf_counter() - start_time)
    return [statistics.median(job_times) for job_times in times]
