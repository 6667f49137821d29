import pytest

import namespaces


@pytest.fixture(scope="module", autouse=True)
def _light_zygotes():
    """Other tests have imported torch here, and so the zygote of every host would."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VICEROY_PRELOAD", "")
        yield


def _network():
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.Network() as made:
        yield made


network = pytest.fixture(_network, name="network")
"""Hosts in namespaces, and a new controller that can reach them and nothing else."""
shared_network = pytest.fixture(_network, name="shared_network", scope="module")
