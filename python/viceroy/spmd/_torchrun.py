"""Runs a torchrun script as a mesh named "ranks"."""

import os
import subprocess
import sys
import tempfile
import tokenize
from pathlib import Path

import viceroy.actor
from viceroy._runtime import output, script, sources
from viceroy.actor import ActorError, SupervisionError, current_rank, endpoint, this_host
from viceroy.spmd import SPMDActor
from viceroy.spmd._flags import Options


class Rank(SPMDActor):
    """Its constructor sets the environment that torchrun would."""

    def __init__(self, options: Options, attempt: int) -> None:
        local = current_rank().rank
        rank, world = options.node_rank * options.per_node + local, options.nodes * options.per_node
        environment = {
            "RANK": rank,
            "WORLD_SIZE": world,
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": world,
            "ROLE_NAME": options.role,
            "LOCAL_RANK": local,
            "LOCAL_WORLD_SIZE": options.per_node,
            "GROUP_RANK": options.node_rank,
            "GROUP_WORLD_SIZE": options.nodes,
            "TORCHELASTIC_RUN_ID": options.run_id,
            "TORCHELASTIC_RESTART_COUNT": attempt,
            "TORCHELASTIC_MAX_RESTARTS": options.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        if options.virtual_local_rank:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            device = visible.split(",")[local] if visible else local
            environment |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": device}
        os.environ.update({name: str(value) for name, value in environment.items()})
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        self._no_python = options.no_python

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: list[str]) -> bool:
        os.environ.update(MASTER_ADDR=master_addr, MASTER_PORT=str(master_port))
        if self._no_python:
            subprocess.run(script_args, check=True)
        else:
            script.run_as_rank(script_args)
        return True


def launch(options: Options) -> int:
    """Returns the exit status."""
    if options.per_node > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if not options.no_python and os.path.isfile(path := os.path.abspath(options.program[0])):
        with tokenize.open(path) as file:  # Its imports decide what the zygote preloads.
            sources.register(path, file.read())
    # Every failure also reaches the call below, which reports it with its cause.
    viceroy.actor.unhandled_fault_hook = lambda failure: None
    for attempt in range(options.max_restarts + 1):
        procs = this_host().spawn_procs({"gpus": options.per_node}, name="workers")
        _route_output(procs._target.id, options, attempt)
        patience = 2.0
        try:
            ranks = procs.spawn("ranks", Rank, options, attempt)
            port = options.master_port or ranks.slice(gpus=0).get_host_port.call_one().get()[1]
            ranks.main.call(options.master_addr, port, options.program).get()
            patience = 300.0  # For the threads and exit handlers of the script.
            return 0
        except (ActorError, SupervisionError) as error:
            lines = [f"viceroy: {error}", *getattr(error, "__notes__", [])]
            print("\n".join(lines), file=sys.stderr, flush=True)
        except KeyboardInterrupt:
            return 130
        finally:
            procs.stop(timeout=patience).get()
    return 1


def _route_output(mesh: int, options: Options, attempt: int) -> None:
    """Writes the files that --redirects and --tee ask for, laid out as torchrun's are."""
    if options.shown_ranks is None and not any(
        (*options.redirects.values(), *options.tee.values())
    ):
        return
    folder = Path(options.log_dir or tempfile.mkdtemp(prefix="torchelastic_"))
    folder = folder / options.run_id / f"attempt_{attempt}"

    def write(rank: int, stream: int, text: bytes) -> bytes:
        teed = options.tee.get(rank, 0) & stream
        redirected = options.redirects.get(rank, 0) & stream
        if teed or redirected:
            (folder / str(rank)).mkdir(parents=True, exist_ok=True)
            with open(folder / str(rank) / ("stdout.log", "stderr.log")[stream - 1], "ab") as file:
                file.write(text)
        if options.shown_ranks is not None and rank not in options.shown_ranks:
            return b""
        if teed:
            prefix = f"[{options.role}{rank}]:".encode()
            return b"".join(prefix + line for line in text.splitlines(keepends=True))
        return b"" if redirected else text

    output.filters[mesh] = write
