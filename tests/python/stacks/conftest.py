import time

import pytest


@pytest.fixture(scope="session")
def until():
    """Looks again until the result is as wanted: a rank cannot announce that it has blocked."""

    def until(look, wanted):
        deadline = time.monotonic() + 90
        while not wanted(result := look()):
            assert time.monotonic() < deadline, result
            time.sleep(0.05)
        return result

    return until
