import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanoturbo.threads import map_in_threads


@given(st.integers(0, 30), st.integers(1, 4))
def test_map_preserves_order_and_bounds_lookahead(count, thread_count):
    consumed = []
    items = (consumed.append(index) or index for index in range(count))
    results = map_in_threads(lambda index: index * index, items, thread_count)
    for index in range(count):
        assert next(results) == index * index
        assert len(consumed) <= index + 1 + 2 * thread_count
    assert not list(results)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_map_propagates_exceptions(thread_count):
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda value: 1 / value, [1, 0], thread_count))
