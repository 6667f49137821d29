import functools
import os
import queue
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import cloudpickle
import pytest

import viceroy.actor


def pytest_configure():
    # A shell starts background jobs with SIGINT ignored, which the tests' programs would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # So does nohup, with SIGHUP.
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker
    if (mark := marked("also_on_fake_gpu")) and not marked("not_on_fake_gpu"):
        metafunc.fixturenames.insert(0, "backend")
        nccl = pytest.param(
            "nccl", marks=[] if mark.kwargs.get("in_ci") else pytest.mark.exhaustive
        )
        gloo = pytest.param("gloo", id=pytest.HIDDEN_PARAM)
        metafunc.parametrize("backend", [gloo, nccl], indirect=True)


def pytest_collection_finish(session):
    # Procs cannot import test modules, so their classes travel like those of a notebook.
    for module in {item.module for item in session.items if hasattr(item, "module")}:
        sys.modules.setdefault(module.__name__, module)
        cloudpickle.register_pickle_by_value(module)
    if "torch" in sys.modules:
        import torch._dynamo  # noqa: F401  Optimizers need it, and so the zygote preloads it.


@pytest.fixture(scope="session", autouse=True)
def _contained(tmp_path_factory):
    """A fault does not end the run, and all that Viceroy saves goes to temporary folders."""
    viceroy.actor.unhandled_fault_hook = lambda failure: None
    os.environ["VICEROY_REPORT_DIR"] = str(tmp_path_factory.mktemp("reports"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["VICEROY_HISTORY_DIR"] = str(tmp_path_factory.mktemp("history"))
    os.environ["VICEROY_KEY_FILE"] = str(tmp_path_factory.mktemp("key") / "cluster.key")


@pytest.fixture(scope="session")
def fake_gpu_site(tmp_path_factory):
    """A folder for PYTHONPATH, by whose name Viceroy takes the stand-in for a library."""
    site = tmp_path_factory.mktemp("fake-gpu") / "site-packages"
    site.mkdir()
    (site / "fake_gpu").symlink_to(Path(__file__).parent / "python/fake_gpu")
    (site / "sitecustomize.py").symlink_to(site / "fake_gpu/sitecustomize.py")
    return site


@pytest.fixture
def on_fake_gpu(fake_gpu_site, monkeypatch):
    """Each process that the test starts has the stand-in for CUDA and NCCL."""
    if pytest.importorskip("torch").__version__ < "2.10":
        pytest.skip("the stand-in for NCCL needs torch 2.10")
    monkeypatch.setenv("PYTHONPATH", str(fake_gpu_site), prepend=os.pathsep)


@pytest.fixture
def backend(request):
    if request.param == "nccl":
        request.getfixturevalue("on_fake_gpu")
    return request.param


@pytest.fixture
def faults(monkeypatch):
    """The faults that reach the controller during this test."""
    unhandled = queue.Queue()
    monkeypatch.setattr(viceroy.actor, "unhandled_fault_hook", unhandled.put)
    return unhandled


@pytest.fixture
def spawn_procs():
    """`spawn_procs(4)` or `spawn_procs({"hosts": 2, "gpus": 2})`. They end with the test."""
    spawned = []

    def spawn(shape=1, on=None, **options):
        sizes = {"gpus": shape} if isinstance(shape, int) else shape
        spawned.append((on or viceroy.actor.this_host()).spawn_procs(sizes, **options))
        return spawned[-1]

    yield spawn
    for procs in spawned:
        procs.stop(timeout=0.3).get(60)


@pytest.fixture
def spawn_gpu_procs(spawn_procs):
    """`spawn_procs` for NCCL. With one GPU the procs share it, and NCCL takes each for a host."""
    import torch

    def share_the_gpu():
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
        os.environ.update(
            NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
        )

    if not (count := torch.cuda.device_count()):
        pytest.skip("needs a GPU")
    return functools.partial(spawn_procs, bootstrap=share_the_gpu if count == 1 else None)


@pytest.fixture
def run_script(tmp_path):
    """Runs source with `viceroy run`, and returns the finished process."""

    def run(source, *args, flags=(), **options):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "viceroy", "run", *flags, "script.py", *args]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=240, **options
        )

    return run
