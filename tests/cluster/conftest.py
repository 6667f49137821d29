import pytest

import namespaces


def _network():
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.Network() as made:
        yield made


network = pytest.fixture(_network, name="network")
"""Hosts in namespaces, and a new controller that can reach them and nothing else."""
shared_network = pytest.fixture(_network, name="shared_network", scope="module")
