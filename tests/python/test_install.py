"""The quick checks of an installation. `./dev test install` makes whole environments."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from kernel_client import Kernel

ROOT = Path(__file__).parents[2]
VICEROY = [sys.executable, "-m", "viceroy"]


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.timeout(1800)  # With an empty ccache it compiles everything.
def test_the_wheel_has_its_libraries_and_runs_from_awkward_paths(tmp_path):
    only = "--python={}.{}".format(*sys.version_info)
    wheel = run(sys.executable, ROOT / "tools/build_wheel.py", only, tmp_path).strip()
    prefix, folder = tmp_path / "my env", tmp_path / "my notebooks"
    temporary = tmp_path / ("long " * 40)  # Too long for a socket's address.
    folder.mkdir()
    temporary.mkdir()
    run(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", prefix)
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "JUPYTER_PATH")}
    environment["PATH"] = f"{prefix / 'bin'}:{environment['PATH']}"
    environment |= {"TMPDIR": str(temporary), "VICEROY_RUNTIME_DIR": str(temporary / "runtime")}
    python = prefix / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-index", "--no-deps", wheel, env=environment)

    (package,) = prefix.glob("lib/python*/site-packages/viceroy")
    loaded = run("ldd", package / "viceroy-agent", *package.rglob("*.cpython-*.so"))
    paths = [Path(path).resolve() for path in re.findall(r"=> (.+) \(0x", loaded)]
    assert "not found" not in loaded and any("libzmq" in path.name for path in paths)
    assert not [path for path in paths if path.is_relative_to(Path(sys.base_prefix).resolve())]

    # `echo` shows what an editor would be asked to do.
    cache = {"XDG_CACHE_HOME": str(tmp_path)}
    asked = run(python, "-m", "viceroy", "install-extension", "echo", env=environment | cache)
    assert asked == f"--install-extension {tmp_path}/viceroy/viceroy.vsix --force\n"
    assert "extension/extension.js" in zipfile.ZipFile(tmp_path / "viceroy/viceroy.vsix").namelist()

    assert "is over" in run(python, ROOT / "tests/python/tour.py", cwd=folder, env=environment)


def test_doctor_says_what_is_missing_and_how_to_get_it():
    without_torch = "import sys; sys.modules['torch'] = None; import viceroy.cli as c; c.main()"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    checks = json.loads(
        run(sys.executable, "-c", without_torch, "doctor", "--json", env=environment)
    )
    assert [checks[name]["status"] for name in ("procs", "Python", "libraries")] == ["ok"] * 3
    assert (checks["torch"]["status"], checks["GPU"]["status"]) == ("missing", "missing")
    assert "pip install torch" in checks["torch"]["remedy"]
    assert all(check["remedy"] for check in checks.values() if check["status"] == "missing"), checks


def test_a_build_without_the_kernel_says_so_and_installs_no_spec(tmp_path):
    def without_kernel(module, *arguments):
        hide = "import runpy, sys; sys.modules['viceroy.kernel._xeus'] = None"
        program = f"{hide}; runpy.run_module({module!r}, run_name='__main__')"
        environment = os.environ | {"JUPYTER_DATA_DIR": str(tmp_path)}
        command = [sys.executable, "-c", program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    doctor = without_kernel("viceroy", "doctor")
    assert doctor.returncode == 0
    assert re.search(r"missing +kernel +.*built without its kernel", doctor.stdout)
    for arguments in (["--install"], ["-f", "connection.json"]):
        refused = without_kernel("viceroy.kernel", *arguments)
        assert refused.returncode == 1
        assert re.fullmatch(r"viceroy: .* without its kernel.*%load_ext .*\n", refused.stderr)
    assert not list(tmp_path.iterdir())


def test_doctor_fails_where_procs_cannot_start(tmp_path):
    tmp_path.chmod(0o777)
    environment = os.environ | {"VICEROY_RUNTIME_DIR": str(tmp_path)}
    report = run(*VICEROY, "doctor", status=1, env=environment)
    assert re.search(r"broken +procs +.*only you can write to", report)
    assert re.search(r"broken +torch", report) and re.search(r"ok +open files", report)


def test_a_spec_for_a_jupyter_in_another_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("JUPYTER_PATH", raising=False)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    assert str(tmp_path) in run(sys.executable, "-m", "viceroy.kernel", "--install")
    with Kernel() as kernel:
        assert kernel.manager.kernel_spec.resource_dir.startswith(str(tmp_path))
        assert kernel.run("1 + 1").result == "2"
