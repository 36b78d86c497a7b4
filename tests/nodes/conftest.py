"""Ray nodes in network namespaces, and one memplane on them for all the tests of a file."""

import pytest

from memplane.benchmarks import namespaces


@pytest.fixture(scope="module")
def ray_nodes():
    if not namespaces.is_inside():
        pytest.fail("Run these with `make test-cluster`.")
    with namespaces.NamespaceCluster(2, store_bytes=512 << 20) as nodes:
        yield nodes
