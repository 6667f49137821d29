import pytest
import torch  # noqa: F401  So that the zygote preloads it.

import viceroy.actor


@pytest.fixture(scope="module")
def mesh():
    """Two by two. A file's tests share it, and leave it working."""
    procs = viceroy.actor.this_host().spawn_procs({"hosts": 2, "gpus": 2}, name="shared")
    yield procs
    procs.stop(timeout=0.3).get(60)


@pytest.fixture(scope="session")
def shards():
    """Every rank's value of a tensor, in the order of its mesh."""
    identity = viceroy.remote(lambda tensor: tensor)
    return lambda tensor: list(identity.call(tensor).get(60).values())
