import inspect
import time

import pytest

from viceroy import debug
from viceroy.actor import this_host


@pytest.fixture(scope="module")
def procs():
    procs = this_host().spawn_procs({"hosts": 2, "gpus": 2})
    yield procs
    procs.stop().get(60)


@pytest.fixture(autouse=True)
def _clean_session():
    yield
    for point in debug.list_breakpoints():
        point.remove()
    debug.resume()


@pytest.fixture
def spawn(procs):
    """Spawns a class on the module's four procs, for the length of the test."""
    meshes = []

    def spawn(cls, *args, name="trainers"):
        meshes.append(procs.spawn(name, cls, *args))
        return meshes[-1]

    yield spawn
    for mesh in meshes:
        mesh.stop().get(60)


@pytest.fixture
def line(request):
    """The number of the line of the test's file that ends in the comment `# MARK`."""
    lines = inspect.getsource(request.module).split("\n")

    def line(mark):
        (found,) = [n for n, text in enumerate(lines, 1) if text.endswith(f"# {mark}")]
        return found

    return line


@pytest.fixture
def at(request, line):
    return lambda mark: f"{request.module.__file__}:{line(mark)}"


@pytest.fixture
def eventually(capfd):
    """Everything printed, once it holds `text`. Ranks' output has no event to wait for."""
    printed = []

    def eventually(text):
        deadline = time.monotonic() + 60
        while text not in "".join(printed):
            assert time.monotonic() < deadline, "".join(printed)
            time.sleep(0.02)
            printed.extend(capfd.readouterr())
        return "".join(printed)

    return eventually
