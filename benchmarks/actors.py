"""Calls, large arguments and start-up, beside Monarch, Ray and bare ZeroMQ.

Each figure comes from a fresh process. Arguments choose among the groups: small, large, wide."""

import json
import os
import subprocess
import sys
from pathlib import Path

WORKLOADS = Path(__file__).parent / "workloads"
GROUPS = {
    "small": {"round trip": "Round trip, median", "pipelined": "Pipelined call"},
    "large": {"array": "64 MiB array", "tensor": "64 MiB tensor"},
    "wide": {"call on all": "Call on 64 procs", "start": "Start 64 procs, first reply"},
}


def measure(command: list[str | Path], group: str) -> dict[str, float]:
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment = os.environ | quiet | {"PYTHONPATH": f"{WORKLOADS}:{os.environ['PYTHONPATH']}"}
    done = subprocess.run([*command, group], capture_output=True, text=True, env=environment)
    for line in done.stdout.splitlines():
        if line.startswith("figures "):
            return json.loads(line.removeprefix("figures "))
    sys.exit(f"{command} gave no figures:\n{done.stderr[-3000:]}")


def main() -> None:
    peer = Path(os.environ["VICEROY_PEERS"], "bin", "python")
    commands: dict[str, list[str | Path]] = {
        "Monarch": [peer, WORKLOADS / "on_meshes.py"],
        "Ray": [peer, WORKLOADS / "on_ray.py"],
    }
    for group in sys.argv[1:] or GROUPS:
        ours = measure(["viceroy", "run", WORKLOADS / "on_meshes.py"], group)
        theirs = {name: measure(command, group) for name, command in commands.items()}
        if group == "small":
            theirs["pyzmq"] = measure([sys.executable, WORKLOADS / "on_zeromq.py"], group)
        for key, title in GROUPS[group].items():
            beside = [
                f"{name} {figures[key] * 1e3:.4g} ms ({figures[key] / ours[key]:.1f}x)"
                for name, figures in theirs.items()
                if key in figures
            ]
            print(f"{title}: Viceroy {ours[key] * 1e3:.4g} ms; {'; '.join(beside)}", flush=True)


if __name__ == "__main__":
    main()
