"""The time from launching a kernel to its first result, and that of a cell, beside ipykernel."""

import os
import statistics
import subprocess
import tempfile
import time

from jupyter_client import KernelManager

STARTS = 7
CELLS = 40


def measure(name: str, profile: str) -> tuple[float, float]:
    manager = KernelManager(kernel_name=name)
    began = time.perf_counter()
    manager.start_kernel(env={**os.environ, "IPYTHONDIR": profile}, stderr=subprocess.DEVNULL)
    client = manager.client()
    try:
        client.start_channels(hb=False)
        # Not `wait_for_ready`, which sleeps, and retries only once a second.
        assert client.execute("1", reply=True, timeout=60)["content"]["status"] == "ok"
        ready = time.perf_counter() - began
        client.wait_for_ready(60)
        began = time.perf_counter()
        for _ in range(CELLS):
            client.execute_interactive("print(1); 1", output_hook=lambda message: None, timeout=60)
        return ready, (time.perf_counter() - began) / CELLS
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def main() -> None:
    runs: dict[str, list[tuple[float, float]]] = {"viceroy": [], "python3": []}
    with tempfile.TemporaryDirectory() as profile:
        for _ in range(1 + STARTS):
            for name, times in runs.items():
                times.append(measure(name, profile))
    for column, figure in enumerate(["launch to first result", "round trip of a small cell"]):
        # The first run makes the profile and warms the caches.
        ours, theirs = (statistics.median(run[column] for run in all[1:]) for all in runs.values())
        print(
            f"{figure}: {ours / theirs:.2f} of ipykernel's "
            f"({ours * 1000:.1f} ms against {theirs * 1000:.1f} ms)"
        )


if __name__ == "__main__":
    main()
