"""The range algebra against counting samples one by one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haloband.planner.ranges import Reach, Span, Spans, fold, merged
from tests import reference

BORDERS = ["reflect", "mirror", "nearest", "wrap", "constant"]
quick = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("length", [1, 2, 3, 10])
def test_fold_repeats_as_numpy_pad_does(border, length):
    expected = reference.padded(np.arange(length)[None], [(0, 0), (25, 25)], border, -1)[0]
    np.testing.assert_array_equal(fold(np.arange(-25, length + 25), length, border), expected)


@quick
@given(
    st.builds(
        Reach,
        size=st.integers(1, 9),
        step=st.integers(1, 4),
        offset=st.integers(-30, 5),
        per=st.integers(1, 4),
        tile=st.sampled_from([1, 4]),
        phase=st.integers(0, 3),
        border=st.sampled_from(BORDERS),
    ),
    st.integers(0, 30),
    st.integers(0, 12),
    st.integers(1, 20),
)
def test_needs_is_the_hull_of_what_is_read(reach, start, count, length):
    tiles = {(i + reach.phase) // reach.tile for i in range(start, start + count)}
    outputs = [t * reach.tile - reach.phase + k for t in tiles for k in range(reach.tile)]
    firsts = [(i * reach.step + reach.offset) // reach.per for i in outputs]
    between = np.arange(min(firsts), max(firsts) + reach.size) if firsts else np.arange(0)
    read = set(fold(between, length, reach.border).tolist()) - {-1}
    needed = reach.needs(Spans(start, start + count), length).one()
    covered = {i for part in needed.wrapped(length) for i in range(*part)}
    assert covered == (
        read if reach.border == "wrap" or not read else set(range(min(read), max(read) + 1))
    )


def test_merged_joins_what_touches():
    assert merged([Span(7, 9), Span(0, 2), Span(2, 4), Span(5, 5)]) == [Span(0, 4), Span(7, 9)]
