"""One cluster for all these tests."""

import numpy as np
import pytest

import numba_kernels as nk

from .cluster import local_client


@pytest.fixture(scope="package")
def two_workers():
    with local_client(2) as client:
        yield client


@pytest.fixture
def client(two_workers):
    with two_workers.as_current(), nk.using("cpu"):
        yield two_workers


@pytest.fixture
def rng():
    return np.random.default_rng(0)
