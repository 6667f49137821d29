"""What Monarch programs import from its private modules."""

import enum

from viceroy._native.shape import Slice
from viceroy.actor import *  # noqa: F403
from viceroy.actor import __all__ as _public
from viceroy.actor._actor_mesh import ActorMesh
from viceroy.actor._mesh import Shape
from viceroy.actor._mock import patch_actor
from viceroy.actor._telemetry import TracingForwarder

__all__ = [*_public, "ActorMesh", "AddrType", "Shape", "Slice", "TracingForwarder", "patch_actor"]


class AddrType(enum.Enum):
    Default = "default"
    IPv4 = "ipv4"
    IPv6 = "ipv6"
