"""The checks. Each runs as `python -m` of this module in an empty folder, raises if something is
wrong, and returns what it saw."""

import contextlib
import importlib
import json
import math
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import viceroy
import viceroy.replay
from viceroy import debug
from viceroy._views import format_bytes
from viceroy.actor import ActorError, this_host
from viceroy.spmd import setup_torch_elastic_env
from viceroy.top import top

_RANK = """
from viceroy.actor import Actor, endpoint
import programs

class Rank(Actor):
    @endpoint
    def run(self, name, *arguments):
        return getattr(programs, name)(*arguments)
"""
_MOST_MORE_MEMORY = 1.03


@dataclass
class Setting:
    device: str
    quick: bool
    keep: str  # A folder for traces, or nothing.

    @contextlib.contextmanager
    def ranks(self, count: int = 2, joined: bool = True) -> Iterator[Any]:
        procs = this_host().spawn_procs({"gpus": count})
        try:
            setup_torch_elastic_env(procs)
            ranks = procs.spawn("ranks", importlib.import_module("rank").Rank)
            if joined:
                self.call(ranks, "join")
            yield ranks
        finally:
            procs.stop(timeout=0.5).get()

    def call(self, ranks: Any, name: str, *arguments: Any) -> list[Any]:
        return list(ranks.run.call(name, self.device, *arguments).get().values())


def _expect(holds: object, seen: str) -> str:
    if not holds:
        raise RuntimeError(seen)
    return seen


def start(setting: Setting) -> str:
    """A proc that was forked after `import torch` can use its device, and NCCL."""
    with setting.ranks() as ranks:
        totals = setting.call(ranks, "reduce_once")
    return _expect(totals == [4, 4], f"two forked procs reduced twice, and got {totals}")


def fsdp(setting: Setting) -> str:
    """FSDP2 has the loss and the peak memory that it has under torchrun."""
    found = []
    for launcher in (["torch.distributed.run"], ["viceroy", "run"]):
        with socket.create_server(("127.0.0.1", 0)) as free:
            flags = ["--nproc-per-node=2", f"--master-port={free.getsockname()[1]}"]
        width = "2048" if setting.device == "cuda" and not setting.quick else "128"
        command = [sys.executable, "-m", *launcher, *flags, "programs.py", setting.device, width]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        found.append(json.loads(printed.partition("RESULT ")[2].splitlines()[0]))
    plain, ours = found
    seen = (
        f"peak {format_bytes(ours['peak'])}, step {ours['step'] * 1000:.1f} ms, "
        f"loss {ours['loss']:.6g}; under torchrun {format_bytes(plain['peak'])}, "
        f"{plain['step'] * 1000:.1f} ms, {plain['loss']:.6g}"
    )
    # On a CPU the peak is the whole process's, with Viceroy's own code in it.
    fits = setting.device == "cpu" or ours["peak"] <= _MOST_MORE_MEMORY * plain["peak"]
    return _expect(fits and math.isclose(ours["loss"], plain["loss"], rel_tol=1e-4), seen)


def graphs(setting: Setting) -> str:
    """No thread of Viceroy's spoils the capture of a CUDA graph, and no hook changes one."""
    times = 5 if setting.quick else 20
    with setting.ranks() as ranks:
        counts = setting.call(ranks, "capture_graphs", times)
        _expect(counts == [times] * 2, f"{counts} of {times} graphs ran after a collective")
        eager, captured = setting.call(ranks, "train_in_a_graph")[0]
    is_same = all(math.isclose(*pair, rel_tol=1e-5) for pair in zip(eager, captured, strict=True))
    _expect(is_same, f"a captured step gave the weights {captured}, and not {eager}")
    return f"{times} graphs ran after a collective, and a captured step gave the right weights"


def hangs(setting: Setting) -> str:
    """Diagnosis names the rank that stays away."""
    names = ["skip_a_barrier", "skip_the_first_collective", "skip_a_batch"]
    seen = []
    with contextlib.ExitStack() as stack:
        meshes = [stack.enter_context(setting.ranks()) for _ in names[: 1 if setting.quick else 3]]
        for name, ranks in zip(names, meshes, strict=False):
            if name != "skip_the_first_collective":  # Or a slow start could be the finding.
                setting.call(ranks, "reduce_once")
            ranks.run.call(name, setting.device)
        for name, ranks in zip(names, meshes, strict=False):
            while not (found := [each for each in debug.diagnose(ranks).findings if each.victims]):
                print(f"{name}: no rank waits for another yet")
            _expect(found[0].ranks == [1], f"{name}: {found[0]}")
            seen.append(f"{name}: {found[0].kind}")
    return f"rank 1 was named in {', '.join(seen)}"


def replay(setting: Setting) -> str:
    """Results are recorded as they arrived, and a device-side assert replays on its own line."""
    errors = []
    with setting.ranks() as ranks:
        for name in ["fail_on_results", "index_too_far"][: 1 if setting.quick else 2]:
            try:
                setting.call(ranks, name)
            except ActorError as error:
                errors.append((name, error))
            else:
                raise RuntimeError(f"{name} did not fail")
    seen = [str(errors[0][1].exception)]
    _expect(seen == ["a mean of 1.5, and 7.0 received"], f"the rank itself saw {seen[0]}")
    for name, failure in errors:
        _expect(failure.trace, f"{name} left no trace: {failure}")
        if setting.keep:
            shutil.copy(str(failure.trace), Path(setting.keep, f"{name}.vtrace"))
        result = viceroy.replay.run(str(failure.trace))
        _expect(result.outcome == "reproduced", str(result))
        if name == "index_too_far":
            seen.append(_expect("table[index]" in (line := result.frames[-1].code), f"`{line}`"))
    return f"reproduced {', and '.join(seen)}"


def _expect_recording(ranks: Any) -> None:
    trace = viceroy.replay.save_trace(ranks, "recording.vtrace")
    stopped = viceroy.replay.info(trace).manifest.get("stopped")
    _expect(not stopped, f"recording stopped: {stopped}")


def large_model(setting: Setting) -> str:
    """Frozen weights are never copied to the host."""
    size = 20 * 10**9 if setting.device == "cuda" and not setting.quick else 400 << 20
    with setting.ranks(1, joined=False) as ranks:
        (found,) = setting.call(ranks, "train_beside_frozen_weights", size, 450)
    seen = (
        f"with {format_bytes(found['size'])} of weights, host memory grew by "
        f"{format_bytes(found['grown'])}, and the longest step took {found['longest']:.3f} s"
    )
    return _expect(found["grown"] < min(found["size"] // 2, 1 << 30), seen)


def no_waits(setting: Setting) -> str:
    """Nothing on the training thread waits for the device, checkpoints included."""
    steps = 50 if setting.quick else 450
    with setting.ranks() as ranks:
        setting.call(ranks, "train_without_waiting", steps)
        _expect_recording(ranks.slice(gpus=1))
    return f"{steps} steps of DDP were recorded"


def pause(setting: Setting) -> str:
    """A pause outlasts the timeout, and a tensor can be read while its stream waits."""
    seconds, timeout = (8, 5) if setting.quick else (20, 5)
    with setting.ranks() as ranks:
        running = ranks.run.call("pause_in_a_collective", setting.device, timeout)
        stopped = debug.wait(2)
        until = time.monotonic() + seconds
        weights = stopped.eval("weights")[0]
        _expect(weights.tolist() == list(range(9)), f"rank 0's tensor was read as {weights}")
        time.sleep(max(until - time.monotonic(), 0))
        stopped.resume()
        totals = list(running.get().values())
    return _expect(totals == [4, 4], f"after {seconds} s with a timeout of {timeout} s: {totals}")


def transfers(setting: Setting) -> str:
    """Buffers move within a host and through its memory, and NVML shows who uses the device."""
    seen = []
    for backend in ("cuda_ipc" if setting.device == "cuda" else "same_host", "tcp"):
        with viceroy.configured(rdma_backend=backend), setting.ranks(joined=False) as ranks:
            (buffer,) = setting.call(ranks.slice(gpus=0), "lend")
            (route,) = setting.call(ranks.slice(gpus=1), "fetch", buffer)
            _expect(route == (backend, True), f"{backend} gave {route}")
            used = [rank["gpus"] for rank in top(ranks).to_json()["ranks"]]
        seen.append(backend)
    return _expect(
        all(used) == (setting.device == "cuda"), f"16 MiB moved by {seen}; NVML shows {used}"
    )


def _show_the_ranks() -> None:
    print(f"It has not ended yet.\n{debug.stacks()}", flush=True)
    print(debug.diagnose(), flush=True)


def main(name: str, device: str, size: str, keep: str, seconds: str = "45") -> None:
    """It will be killed after `seconds`, so it first says where its ranks are."""
    late = threading.Timer(float(seconds) * 0.85, _show_the_ranks)
    shutil.copy(Path(__file__).with_name("programs.py"), ".")
    Path("rank.py").write_text(_RANK)
    importlib.invalidate_caches()
    importlib.import_module("rank")  # And so torch, which the procs are forked with.
    late.start()
    try:
        seen = globals()[name](Setting(device, size == "quick", keep))
    finally:  # The last line is the verdict.
        late.cancel()
        late.join()
    print(seen)


if __name__ == "__main__":
    main(*sys.argv[1:])
