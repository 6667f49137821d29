"""Data-parallel training that goes on while a replica group is restarted and healed.

TorchFT forms each step's quorum and heals those that are behind. Viceroy notices failures, restarts
procs in place, and asks the scheduler for a host when one is lost.
"""

import importlib.util

if importlib.util.find_spec("torchft") is None:
    raise ModuleNotFoundError(
        'viceroy.fault_tolerance needs TorchFT: pip install torchft "opentelemetry-sdk<1.45"',
        name="torchft",
    )

from viceroy.fault_tolerance._groups import ReplicaGroups
from viceroy.fault_tolerance._replica import Replica

__all__ = ["Replica", "ReplicaGroups"]
