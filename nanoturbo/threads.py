"""An ordered parallel map, for work that releases the GIL."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def map_in_threads[T, U](
    function: Callable[[T], U], items: Iterable[T], thread_count: int
) -> Iterator[U]:
    """`map(function, items)`, in order. It buffers at most 2 * `thread_count` results."""
    if thread_count == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=2 * thread_count)
