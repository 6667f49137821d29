"""Runs Viceroy's GPU tests within 8 minutes, with this Python's torch, and writes a report.

It installs the wheels beside it into a temporary environment, and needs no network.
"""

import argparse
import importlib.util
import json
import os
import platform
import re
import site
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
SECONDS_IN_ALL = 465  # The rest of 8 minutes is for killing the last test.
SECONDS_FOR_A_FILE = 90
DESCRIBE = """
import torch
print("torch", torch.__version__, "with CUDA", torch.version.cuda, end="; ")
print(", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or "no GPU")
"""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the tests whose names have one of these")
    parser.add_argument("--cpu", action="store_true", help="run the variants that need no GPU")
    parser.add_argument("--report", type=Path, default=Path("report"), help="a folder to write")
    parser.add_argument("--slower", type=float, default=1, help="multiplies every time limit")
    parser.add_argument("--began", type=float, help=argparse.SUPPRESS)
    return parser.parse_args()


def install_and_run() -> int:
    began = time.time()
    (wheel,) = (wheels := HERE / "wheels").glob("viceroy_mesh-*.whl")
    if (tag := wheel.name.split("-")[2]) != "cp{}{}".format(*sys.version_info):
        sys.exit(f"This bundle is for Python 3.{tag[3:]}, and this is {platform.python_version()}.")
    if not importlib.util.find_spec("torch"):
        sys.exit(f"{sys.executable} has no torch. Run this with the Python that you train with.")
    with tempfile.TemporaryDirectory(prefix="viceroy-gpu-") as prefix:
        venv.create(prefix, symlinks=True)
        # For torch. A venv's "system" packages would not be those of the venv that runs this.
        (packages,) = Path(prefix).glob("lib/python*/site-packages")
        outer = [
            *site.getsitepackages(),
            *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE),
        ]
        (packages / "outer.pth").write_text("\n".join(outer))
        unwanted = ("PYTHONPATH", "JUPYTER_PATH")
        environment = {name: value for name, value in os.environ.items() if name not in unwanted}
        environment["PATH"] = f"{prefix}/bin:{environment.get('PATH', os.defpath)}"
        python, (pip,) = f"{prefix}/bin/python", wheels.glob("pip-*.whl")
        install = [python, pip / "pip", "--isolated", "install", "-q", "--no-index", "-f", wheels]
        # Compiled as they are imported, which few of them are.
        subprocess.run([*install, "--no-compile", f"{wheel}[test]"], env=environment, check=True)
        command = [python, "-P", __file__, *sys.argv[1:], f"--began={began}"]
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        return subprocess.run(command, env=environment).returncode


def run_tests(options: argparse.Namespace) -> int:
    from viceroy._doctor import gpu

    report = options.report.resolve()
    report.mkdir(parents=True, exist_ok=True)
    device, rows = "cpu" if options.cpu else "cuda", []

    def command(*arguments: str):
        def run(seconds: float) -> gpu.Outcome:
            with gpu.scratch() as (_, environment):
                if "pytest" in arguments:  # Its fixtures choose where traces go.
                    del environment["VICEROY_RECORD"]
                return gpu.run_limited([sys.executable, *arguments], seconds, HERE, environment)

        return run

    def check(name: str):
        return lambda seconds: gpu.run(name, device, False, seconds, keep=report)

    tests = {
        "machine": (command("-c", DESCRIBE), gpu.SECONDS),
        "doctor": (command("-m", "viceroy", "doctor"), gpu.SECONDS),
        **{name: (check(name), gpu.SECONDS) for name in gpu.ALL},
    }
    for path in sorted(HERE.glob("tests/python/**/test_*.py")):
        if "mark.gpu" in path.read_text() or path.match("rdma/test_behaviour.py"):
            name = str(path.relative_to(HERE))
            pytest = ["-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", name]
            limit = f"--timeout={gpu.SECONDS * options.slower}"
            tests[name] = (command(*pytest, limit), SECONDS_FOR_A_FILE)

    chosen = [name for name in tests if any(part in name for part in options.names or [""])]
    if not chosen:
        sys.exit(f"No test has such a name. They are: {', '.join(tests)}")
    for name in dict.fromkeys(["machine", *chosen]):
        run, seconds = tests[name]
        left = options.began + SECONDS_IN_ALL * options.slower - time.time()
        outcome = gpu.Outcome("failed", 0, "the 8 minutes were over before it began")
        if left > 1:
            outcome = run(min(seconds * options.slower, left))
        status, said = summary_of(name, outcome)
        log = name.removeprefix("tests/python/").removesuffix(".py").replace("/", "-") + ".log"
        (report / log).write_text(outcome.output)
        rows.append(
            {"name": name, "status": status, "seconds": outcome.seconds, "said": said, "log": log}
        )
        print(line_of(rows[-1]), flush=True)
        write(report, rows, device, time.time() - options.began)
        if said.endswith("no GPU") and not options.cpu:
            sys.exit("This torch sees no GPU. To try the bundle without one, add --cpu.")
    print(f"The report is in {report}")
    return any(row["status"] in ("failed", "timed out") for row in rows)


def summary_of(name: str, outcome) -> tuple[str, str]:
    """Its status, and one line about it."""
    if name == "doctor" and outcome.status != "timed out":
        found = re.findall(r"^(missing|broken) +(.+?)  ", outcome.output, re.MULTILINE)
        faults = ", ".join(f"{part} is {state}" for state, part in found)
        return outcome.status, faults or (outcome.last_line if outcome.status == "failed" else "ok")
    if name.endswith(".py") and re.match(r"\d+ skipped(?!.*error)", outcome.last_line):
        reasons = re.findall(r"^SKIPPED \[\d+] \S+ (.+)", outcome.output, re.MULTILINE)
        return "skipped", "; ".join(dict.fromkeys(reasons))
    return outcome.status, outcome.last_line


def line_of(row: dict) -> str:
    return f"{row['status']:<10} {row['seconds']:4.0f} s  {row['name']}: {row['said']}"


def write(report: Path, rows: list[dict], device: str, seconds: float) -> None:
    """After each test, so that there is one however this ends."""
    heading = (
        f"Viceroy's GPU tests on {device}, Python {platform.python_version()}: {seconds:.0f} s"
    )
    (report / "report.txt").write_text("\n".join([heading, *map(line_of, rows)]) + "\n")
    found = {"device": device, "seconds": seconds, "tests": rows}
    (report / "report.json").write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    options = parse()
    sys.exit(run_tests(options) if options.began else install_and_run())
