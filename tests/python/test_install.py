import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

CELL = """
from monarch.actor import Actor, endpoint, this_host

class Where(Actor):
    @endpoint
    def package(self):
        import viceroy
        return viceroy.__file__

mesh = this_host().spawn_procs({"gpus": 2}).spawn("where", Where)
print(*set(mesh.package.call().get().values()))
%stacks mesh
"""


@pytest.mark.timeout(1800)  # With an empty ccache it compiles everything.
def test_pip_installs_a_package_whose_kernel_runs_meshes(tmp_path):
    prefix = tmp_path / "env"
    subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", prefix], check=True)
    # With the flags of ./dev's own build, so that ccache has every object.
    settings = ["build-dir=build/wheel", "cmake.build-type=", "cmake.define.CMAKE_CXX_FLAGS=-O2"]
    settings += ["cmake.define.CMAKE_CXX_COMPILER=g++"]
    settings += ["cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache"]
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "JUPYTER_PATH")}
    environment["PATH"] = f"{prefix / 'bin'}:{environment['PATH']}"

    def run(*command, **options):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    run("pip", "install", "--no-build-isolation", "--no-index", *(f"-C{s}" for s in settings), ROOT)
    assert "replay" in run(prefix / "bin" / "viceroy", "--help")

    cell = {"cell_type": "code", "id": "a", "metadata": {}, "source": CELL}
    cell |= {"outputs": [], "execution_count": None}
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": [cell]}
    convert = ["python", "-m", "nbconvert", "--stdin", "--stdout", "--execute", "--to", "notebook"]
    executed = run(
        *convert, "--ExecutePreprocessor.kernel_name=viceroy", input=json.dumps(notebook)
    )
    printed, stacks = json.loads(executed)["cells"][0]["outputs"]
    assert "".join(printed["text"]).startswith(str(prefix))
    assert "ranks 0,1" in "".join(stacks["data"]["text/html"])
