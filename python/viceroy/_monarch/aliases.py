"""Makes `import monarch` give Viceroy. It imports nothing of Viceroy until that happens."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_SAME_MODULE = {
    "monarch": "viceroy",
    "monarch.actor": "viceroy.actor",
    "monarch.config": "viceroy.config",
    "monarch.rdma": "viceroy.rdma",
    "monarch.job": "viceroy.job",
    "monarch.job.kubernetes": "viceroy.job.kubernetes",
    "monarch.job.spmd": "viceroy.job.spmd",
    "monarch.spmd": "viceroy.spmd",
}
_SOURCE = "monarch._src.actor"
_RUST = "monarch._rust_bindings.monarch_hyperactor"
# Each lists a public module of ours, all of whose names it has, and then further names, each
# as MODULE:NAME, with Monarch's name after it if that is another.
_ACTOR_VIEW = (
    "viceroy.actor",
    "viceroy._meshes.actor_mesh:ActorMesh",
    "viceroy._meshes.mesh:Shape",
    "viceroy._meshes.mesh:Mesh:MeshTrait",
    "viceroy._meshes.mock:patch_actor",
    "viceroy._monarch.inert_types:AddrType",
    "viceroy._native.shape:Slice",
    "viceroy._native.shape:Slice:NDSlice",
    "viceroy._runtime.messages.endpoints:EndpointProperty",
    "viceroy.actor._telemetry:TracingForwarder",
)
_JOB_VIEW = (
    "viceroy.job",
    "viceroy._monarch.inert_types:CondaEnvironment",
    "viceroy._monarch.torchx_jobs:Config",
    "viceroy.job.kubernetes:ImageSpec",
    "viceroy.job.kubernetes:KubeConfig",
    "viceroy.job.kubernetes:KubernetesJob",
    "viceroy.job.kubernetes:_WORKER_BOOTSTRAP_SCRIPT",
)
# Monarch's private modules that programs import from.
_VIEWS: dict[str, tuple[str, ...]] = dict.fromkeys(
    [
        *(f"{_SOURCE}.{name}" for name in ("actor_mesh", "bootstrap", "endpoint", "future")),
        *(f"{_SOURCE}.{name}" for name in ("host_mesh", "proc_mesh", "shape", "telemetry", "mock")),
        *(f"{_RUST}.{name}" for name in ("channel", "host_mesh", "shape", "supervision")),
        "monarch.actor.concurrent",
    ],
    _ACTOR_VIEW,
)
_VIEWS |= dict.fromkeys(
    [
        *(f"monarch._src.job.{name}" for name in ("job", "kubernetes", "process", "slurm")),
        *(f"monarch.tools.config{name}" for name in ("", ".environment", ".workspace")),
        "monarch._src.tools.commands",
    ],
    _JOB_VIEW,
)
_VIEWS["monarch.tools.network"] = (
    *_ACTOR_VIEW,
    "viceroy._monarch.addressing:get_ipaddr",
    "viceroy._monarch.addressing:get_sockaddr",
)
_VIEWS[f"{_RUST}.config"] = ("viceroy.config",)
_VIEWS["monarch.fetch"] = ("viceroy.tensor",)
_VIEWS |= dict.fromkeys(
    ["monarch.tools.commands", "monarch.tools.mesh_spec"],
    (
        "viceroy._monarch.torchx_jobs",
        "viceroy.job:DEFAULT_JOB_PATH",
        "viceroy.job:load_current_job",
    ),
)


class _Finder:
    is_viceroy_alias = True

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "monarch":
            return None
        if name in _SAME_MODULE or any(f"{view}.".startswith(f"{name}.") for view in _VIEWS):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        raise ModuleNotFoundError(
            f"`monarch` is Viceroy here, and Viceroy does not have {name}", name=name
        )

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in _SAME_MODULE:
            sys.modules[name] = importlib.import_module(_SAME_MODULE[name])
        elif name in _VIEWS:
            public, *further = _VIEWS[name]
            exported = (f"{public}:{each}" for each in importlib.import_module(public).__all__)
            for home, *names in (path.split(":") for path in (*exported, *further)):
                vars(module)[names[-1]] = getattr(importlib.import_module(home), names[0])
            vars(module)["__getattr__"] = lambda attribute: lacking(name, attribute)
            for inner in _VIEWS:  # Programs reach these as attributes, with no import.
                if inner.rpartition(".")[0] == name:
                    importlib.import_module(inner)


def lacking(module: str, name: str) -> None:
    """For the `__getattr__` of a module that stands for one of Monarch's."""
    message = f"Viceroy does not have {module.replace('viceroy', 'monarch')}.{name}"
    # `from module import name` would replace the text of an AttributeError with its own.
    caller = sys._getframe(2)
    opcode = importlib.import_module("opcode")
    if caller.f_code.co_code[caller.f_lasti] == opcode.opmap["IMPORT_FROM"]:
        raise ImportError(message)
    raise AttributeError(message)


def install() -> None:
    if not any(hasattr(finder, "is_viceroy_alias") for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
