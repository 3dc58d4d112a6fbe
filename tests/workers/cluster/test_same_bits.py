"""Random array calls on actors match the reference, with the bits that one thread gives."""

import pytest

from tests import cases


@pytest.mark.parametrize("seed", range(16))
def test_filters(seed, embedded):
    cases.filter_case(seed).check(cluster=embedded, workers=2)


@pytest.mark.parametrize("seed", range(1000, 1006))
def test_filters_with_missing_samples(seed, embedded):
    cases.filter_case(seed, holes=True).check(cluster=embedded, workers=2)


@pytest.mark.parametrize("seed", range(12))
def test_conv2d(seed, embedded):
    cases.conv_case(seed).check(cluster=embedded, workers=2)
