import pytest

import namespaces


@pytest.fixture
def network():
    """Hosts in namespaces, and a new controller that can reach them and nothing else."""
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.Network() as made:
        yield made
