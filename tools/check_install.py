"""Installs Viceroy as strangers would, in fresh environments, and uses it: `./dev test install`.

Give names to run only some of the ways. Each is used from a path with spaces, with a long TMPDIR,
by a user who is not root, and with the checkout's build hidden. What is installed from git is the
last commit. It needs micromamba and the network, and takes half an hour with an empty ccache.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from build_wheel import BUILD_SETTINGS

ROOT = Path(__file__).resolve().parents[1]
FROM_GIT = f"git+{ROOT.as_uri()}"
NOBODY = 65534
FOR_NOTEBOOKS = ["nbclient", "matplotlib", "numpy"]
ENVIRONMENT = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "JUPYTER_PATH")}


def run(*command: str | Path, **variables: str) -> None:
    print("$", *command, flush=True)
    subprocess.run(command, env=ENVIRONMENT | variables, check=True)


def as_stranger(scratch: Path, prefix: Path, *command: str, hidden: list[Path]) -> None:
    home = Path(tempfile.mkdtemp(prefix="my home ", dir=scratch))
    temporary = home / ("long " * 40)
    temporary.mkdir()
    for name in ("tests/python/tour.py", "tests/python/kernel_client.py", "tools/demo.py"):
        shutil.copy(ROOT / name, home)
    shutil.copy(ROOT / "notebooks/quickstart.ipynb", home)
    if os.getuid() == 0:
        run("chown", "-R", str(NOBODY), home)
        enter = ["unshare", "--mount"]
        become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    else:
        enter = ["unshare", "--mount", "--map-root-user"]
        become = ["unshare", f"--map-user={os.getuid()}", f"--map-group={os.getgid()}"]
    hide = (
        'while [ "$1" != -- ]; do mount -t tmpfs none "$1" || exit; shift; done; shift; exec "$@"'
    )
    variables = [f"HOME={home}", f"TMPDIR={temporary}", f"PATH={prefix}/bin:/usr/bin:/bin"]
    hidden = [ROOT / "build", ROOT / "python", *hidden]
    run(
        *enter,
        "sh",
        "-c",
        hide,
        "sh",
        *hidden,
        "--",
        *become,
        "env",
        "-iC",
        home,
        *variables,
        *command,
    )


def use(scratch: Path, prefix: Path, hidden: list[Path], quickstart: bool) -> None:
    as_stranger(scratch, prefix, "viceroy", "doctor", hidden=hidden)
    program = ["demo.py", "quickstart.ipynb"] if quickstart else ["tour.py"]
    as_stranger(scratch, prefix, "python", *program, hidden=hidden)


def wheel(scratch: Path) -> None:
    """In an environment that has only Python: first without torch, and then with pip's."""
    run(sys.executable, ROOT / "tools/build_wheel.py", scratch)
    bare, prefix = scratch / "bare", scratch / "my env"
    run("micromamba", "create", "-yq", "-p", bare, "-c", "conda-forge", "python=3.12")
    run(bare / "bin/python", "-m", "venv", prefix)
    pip = [prefix / "bin/python", "-m", "pip", "install", "-q", "--no-compile"]
    run(*pip, *scratch.glob("*.whl"), "jupyter-client")
    use(scratch, prefix, [Path(sys.prefix)], quickstart=False)
    run(*pip, "torch", *FOR_NOTEBOOKS)
    use(scratch, prefix, [Path(sys.prefix)], quickstart=True)


def install_from_git(scratch: Path, prefix: Path, optimise: str = "-O2") -> None:
    settings = [setting.replace("=-O2", f"={optimise}") for setting in BUILD_SETTINGS]
    (scratch / "tmp").mkdir()
    # ccache then sees the same relative paths each time.
    places = {"TMPDIR": str(scratch / "tmp"), "CCACHE_BASEDIR": str(scratch)}
    pip = [prefix / "bin/python", "-m", "pip", "install", "-q", "--no-build-isolation"]
    run(
        *pip,
        *settings,
        FROM_GIT,
        PATH=f"{prefix}/bin:{os.environ['PATH']}",
        **places,
    )


def git(scratch: Path) -> None:
    """On top of the environment that ./dev has made from environment.yml."""
    prefix = scratch / "my env"
    run(sys.executable, "-m", "venv", "--system-site-packages", prefix)
    install_from_git(scratch, prefix)
    use(scratch, prefix, [], quickstart=True)


def other_python(scratch: Path, version: str) -> None:
    """In environment.yml's environment, less its notebooks and tests, and so with no torch."""
    needed = (ROOT / "environment.yml").read_text().partition("  # Notebooks")[0]
    listing = scratch / "environment.yml"
    listing.write_text(re.sub(r"python=3\.\d+", f"python={version}\n  - jupyter_client", needed))
    prefix = scratch / "env"
    run("micromamba", "create", "-yq", "-p", prefix, "-f", listing)
    install_from_git(scratch, prefix, "-O0")
    use(scratch, prefix, [Path(sys.prefix)], quickstart=False)


WAYS = {
    "wheel": wheel,
    "git": git,
    "3.14": lambda scratch: other_python(scratch, "3.14"),
}


def main() -> int:
    if unknown := set(sys.argv[1:]) - set(WAYS):
        sys.exit(f"there is no way {unknown.pop()}; there are {', '.join(WAYS)}")
    failed = []
    for name in sys.argv[1:] or WAYS:
        print(f"\n== {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="install-") as scratch:
            os.chmod(scratch, 0o755)
            try:
                WAYS[name](Path(scratch))
            except subprocess.CalledProcessError:
                failed.append(name)
    print(f"failed: {', '.join(failed) or 'none'}")
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
