"""Tries on a GPU what differs there. `viceroy doctor --gpu` and the GPU bundle both run these."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Literal

SECONDS = 45.0

#: Each is a function of `checks`.
ALL = (
    *("start", "fsdp", "graphs", "hangs", "replay"),
    *("large_model", "no_waits", "pause", "transfers"),
)
#: About a minute's worth, at small sizes.
QUICK = ("start", "graphs", "hangs", "no_waits", "replay")


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "timed out", "skipped"]
    seconds: float
    output: str

    @property
    def last_line(self) -> str:
        if self.status == "timed out":
            return f"it had not ended after {self.seconds:.0f} s"
        return (self.output.strip().splitlines() or [""])[-1]


def run_limited(
    command: Sequence[str], seconds: float, folder: Path, environment: Mapping[str, str]
) -> Outcome:
    """At the limit it is asked for its stacks and killed. Its agent then ends its procs."""
    began = monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**environment, "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        status: Literal["passed", "failed", "timed out"] = "timed out"
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGABRT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the driver.
                process.wait(2)
        output.seek(0)
        return Outcome(status, monotonic() - began, output.read())


@contextlib.contextmanager
def scratch() -> Iterator[tuple[Path, dict[str, str]]]:
    """A folder, and an environment in which Viceroy saves nothing outside it."""
    with tempfile.TemporaryDirectory(prefix="viceroy-check-", ignore_cleanup_errors=True) as name:
        places = {"VICEROY_HISTORY_DIR": f"{name}/history", "VICEROY_REPORT_DIR": f"{name}/reports"}
        yield Path(name), os.environ | places | {"VICEROY_RECORD": f"directory={name}/traces"}


def run(
    name: str, device: str, quick: bool, seconds: float = SECONDS, keep: Path | None = None
) -> Outcome:
    """One check, in a process of its own. The traces that it replays are copied into `keep`."""
    with scratch() as (folder, environment):
        size = "quick" if quick else "full"
        command = [sys.executable, "-m", f"{__name__}.checks", name, device, size, str(keep or "")]
        return run_limited([*command, str(seconds)], seconds, folder, environment)
