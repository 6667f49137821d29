"""`monarch.config`, and torch.distributed's environment from `monarch.spmd`."""

import asyncio
import json
import os
import socket
import tempfile
from pathlib import Path

from checks import check, report
from monarch.actor import Actor, ChannelTransport, endpoint, this_host
from monarch.config import (
    Encoding,
    clear_runtime_config,
    configure,
    configured,
    get_global_config,
    get_runtime_config,
)
from monarch.spmd import SPMDActor, setup_torch_elastic_env, setup_torch_elastic_env_async
from monarch.tools.network import AddrType

import monarch


def setting(key, value):
    with configured(**{key: value}) as settings:
        return settings[key]


for key, default in sorted(get_global_config().items()):
    if not key.startswith("default_") and not isinstance(default, float):
        report(f"{key} by default, and when set to that", (default, setting(key, default)))
check(lambda: monarch.configure is configure)
check(lambda: configure(nope=1))
check(lambda: configure())
check(lambda: [setting("cleanup_timeout", text) for text in ("5s", "1500ms", "300s", "1h 30m")])
check(lambda: [setting("cleanup_timeout", text) for text in ("2 minutes", "1.5s", "1day", "0s")])
check(lambda: setting("cleanup_timeout", "soon"))
check(lambda: setting("cleanup_timeout", 5))
check(lambda: setting("tail_log_lines", "many"))
check(lambda: setting("tail_log_lines", -1))
check(lambda: setting("enable_file_capture", 1))
check(lambda: setting("supervision_watchdog_timeout", "10m"))
check(lambda: setting("prefix_with_rank", False))
check(lambda: setting("message_latency_sampling_rate", 0.5))
check(lambda: setting("default_encoding", Encoding.Json) == Encoding.Json)
check(lambda: setting("default_transport", ChannelTransport.Unix) is None)
check(lambda: (setting("tail_log_lines", 7), get_global_config()["tail_log_lines"]))
check(lambda: (configure(tail_log_lines=9), get_runtime_config()["tail_log_lines"]))
check(lambda: (clear_runtime_config(), get_global_config()["tail_log_lines"]))
check(lambda: "tail_log_lines" in get_runtime_config())


class Reader(Actor):
    @endpoint
    def environment(self):
        prefixes = ("RANK", "WORLD_", "LOCAL_", "GROUP_", "ROLE_", "MASTER_")
        return {name: os.environ[name] for name in sorted(os.environ) if name.startswith(prefixes)}

    @endpoint
    def setting(self, key):
        return get_global_config()[key]


with configured(cleanup_timeout="7s"):
    procs = this_host().spawn_procs({"hosts": 2, "gpus": 2})
    readers = procs.spawn("readers", Reader)
    check(lambda: set(readers.setting.call("cleanup_timeout").get().values()))


def environments(*names):
    return [[each[name] for name in names] for each in readers.environment.call().get().values()]


check(lambda: setup_torch_elastic_env(procs, master_addr="localhost"))
check(lambda: setup_torch_elastic_env(procs, "localhost", 1234))
check(lambda: readers.slice(hosts=1, gpus=0).environment.call_one().get())
check(lambda: environments("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"))
check(lambda: asyncio.run(setup_torch_elastic_env_async(procs.flatten("all"))))
check(lambda: environments("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"))
check(lambda: environments("MASTER_ADDR") == [[socket.gethostname()]] * 4)
check(lambda: len({port for (port,) in environments("MASTER_PORT")}))
check(lambda: (setup_torch_elastic_env(procs.slice(gpus=1)), environments("RANK", "WORLD_SIZE")))

ranks = procs.slice(hosts=1).spawn("ranks", SPMDActor)
first = ranks.slice(gpus=0)
check(lambda: [type(part).__name__ for part in first.get_host_port.call_one(None).get()])
check(lambda: first.get_host_port.call_one(AddrType.IPv4).get()[0].count("."))
check(lambda: [each.name for each in AddrType])
check(lambda: list(ranks.setup_env.call("localhost", 99).get().values()))
check(lambda: environments("MASTER_PORT", "RANK")[2:])

SCRIPT = """
import json, os, sys
if sys.argv[1] == "raise":
    raise KeyError("in the script")
with open(sys.argv[1] + os.environ["RANK"], "w") as file:
    json.dump([__name__, os.path.basename(sys.argv[0]), sys.argv[2:]], file)
"""
with tempfile.TemporaryDirectory() as folder:
    script, result = Path(folder, "script.py"), Path(folder, "result")
    script.write_text(SCRIPT)

    def main(*args):
        return list(ranks.main.call("localhost", 99, [*map(str, args)]).get().values())

    def written(name):
        return json.loads(Path(folder, name).read_text())

    check(lambda: (main(script, result, "--lr", 1), written("result1")))
    check(lambda: (main("-m", "json.tool", f"{result}0", result), written("result")))
    check(lambda: main(script, "raise"))
    check(lambda: main(Path(folder, "missing.py")))
    check(lambda: main())
