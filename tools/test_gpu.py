"""Runs the tests that need a GPU against a wheel, on a machine with Python, torch and no compiler.

    python tools/test_gpu.py dist/viceroy_mesh-*.whl [PYTEST OPTIONS]

Other packages come from pip's index, or from wheels that lie beside this one.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        sys.exit(__doc__)
    wheel = Path(sys.argv[1]).resolve()
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
    with tempfile.TemporaryDirectory() as prefix:
        venv.create(prefix, symlinks=True, with_pip=True)
        # For torch. A venv's "system" packages would not be those of the venv that runs this.
        (packages,) = Path(prefix).glob("lib/python*/site-packages")
        (packages / "outer.pth").write_text(sysconfig.get_path("platlib"))
        environment = {
            k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "JUPYTER_PATH")
        }
        environment["PATH"] = f"{prefix}/bin:{environment['PATH']}"

        def run(*arguments: str | Path) -> int:
            command = [f"{prefix}/bin/python", "-m", *arguments]
            return subprocess.run(command, cwd=ROOT, env=environment).returncode

        return (
            run("pip", "install", "-q", "--find-links", wheel.parent, f"{wheel}[test]")
            or run("viceroy", "doctor")
            or run("pytest", "-m", "gpu", *sys.argv[2:], *sorted(files))
        )


if __name__ == "__main__":
    sys.exit(main())
