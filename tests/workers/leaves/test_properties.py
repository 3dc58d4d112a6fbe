"""Random jobs match the reference, with the same bits for any band count."""

import pytest

from tests import cases


@pytest.mark.parametrize("seed", range(120))
def test_filters(seed):
    cases.filter_case(seed).check()


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_filters_with_missing_samples(seed):
    cases.filter_case(seed, holes=True).check()


@pytest.mark.parametrize("seed", range(100))
def test_conv2d(seed):
    cases.conv_case(seed).check()
