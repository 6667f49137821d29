"""Hosts from a scheduler, with the names of `monarch.job`. docs/jobs.md is the manual."""

from typing import Any

from viceroy._jobs.job import (
    DEFAULT_JOB_PATH,
    JobError,
    JobState,
    JobTrait,
    job_load,
    job_loads,
)
from viceroy._monarch import addressing as _addressing
from viceroy._monarch import aliases as _alias
from viceroy._monarch.inert_types import MeshAdminConfig, TelemetryConfig
from viceroy._workspace import Workspace
from viceroy.actor import hosts_from_config
from viceroy.job._commands import exec_command, shell
from viceroy.job._current import load_current_job, set_current_job
from viceroy.job._forwarding import PortForwarder
from viceroy.job._local import LocalJob, ProcessJob
from viceroy.job._ray import RayJob
from viceroy.job._slurm import SlurmJob
from viceroy.job._ssh import SSHJob

__all__ = [
    "DEFAULT_JOB_PATH",
    "JobError",
    "JobState",
    "JobTrait",
    "LocalJob",
    "MeshAdminConfig",
    "PortForwarder",
    "ProcessJob",
    "RayJob",
    "SSHJob",
    "SlurmJob",
    "TelemetryConfig",
    "Workspace",
    "exec_command",
    "hosts_from_config",
    "job_load",
    "job_loads",
    "load_current_job",
    "set_current_job",
    "shell",
]


def __getattr__(name: str) -> Any:
    if name.startswith("_") or name in ("kubernetes", "spmd"):  # Then it is tried as a module.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if "service_proc" in name.lower() and hasattr(_addressing, name):
        return getattr(_addressing, name)
    return _alias.lacking(__name__, name)
