import textwrap
from pathlib import Path

import pytest

from dap_client import Client


@pytest.fixture
def dap():
    client = Client()
    yield client
    client.close()


@pytest.fixture
def script(tmp_path):
    def write(source, name="job.py") -> Path:
        path = tmp_path / name
        path.write_text(textwrap.dedent(source))
        return path

    return write
