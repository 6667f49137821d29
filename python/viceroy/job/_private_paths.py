"""What Monarch programs import from its private modules of jobs, and from `monarch.tools`."""

from viceroy._workspace import CondaEnvironment
from viceroy.job import *  # noqa: F403
from viceroy.job import __all__ as _public
from viceroy.job.kubernetes import _WORKER_BOOTSTRAP_SCRIPT, ImageSpec, KubeConfig, KubernetesJob

__all__ = [
    *_public,
    "_WORKER_BOOTSTRAP_SCRIPT",
    "CondaEnvironment",
    "ImageSpec",
    "KubeConfig",
    "KubernetesJob",
]
