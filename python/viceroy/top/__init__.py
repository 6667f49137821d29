"""The live view: `top` says what each rank is doing and using, and `meshes` who owns what."""

from viceroy.top._monitor import Monitor, top
from viceroy.top._report import Gpu, RankStatus, Top
from viceroy.top._tree import MeshNode, MeshTree, meshes

__all__ = ["Gpu", "MeshNode", "MeshTree", "Monitor", "RankStatus", "Top", "meshes", "top"]
