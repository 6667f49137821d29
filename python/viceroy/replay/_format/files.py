"""Which of the files that an actor reads go into its trace."""

import os
import re
import stat

from viceroy.replay._state.owncode import is_library_path

LARGEST = 16 << 20

# The status field of a FILE record.
KEPT = b"kept"
UNCHANGED = b"unchanged"
MISSING = b"missing"
TOO_LARGE = b"too large"
PRIVATE = b"private"
SPECIAL = b"special"

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib/", "/run/")
_PRIVATE = re.compile(
    r"/\.(ssh|aws|azure|kube|docker|gnupg|config|netrc|env|pypirc|git-credentials)\b"
    r"|/[^/]*(secret|passw|credential)[^/]*$|[/_.-](token|key|pem)(\.txt)?$",
    re.IGNORECASE,
)


def is_the_programs(path: str) -> bool:
    """As opposed to the machine's or a library's, which a replay takes from its own machine."""
    if path.startswith("/dev/shm/"):
        return True
    return not (path.startswith(_SYSTEM) or path.endswith(".pyc") or is_library_path(path))


class Keeper:
    def __init__(self) -> None:
        self._versions: dict[str, tuple[int, ...]] = {}

    def forget(self) -> None:
        """At a checkpoint, since what came before it may be dropped."""
        self._versions.clear()

    def take(self, path: str) -> tuple[bytes, bytes]:
        """The file's status, and its content if that is to be kept."""
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                return SPECIAL, b""
            if status.st_size > LARGEST:
                return TOO_LARGE, b""
            if _PRIVATE.search(path):
                return PRIVATE, b""
            version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if self._versions.get(path) == version:
                return UNCHANGED, b""
            with open(path, "rb") as file:
                content = file.read()
        except (OSError, ValueError):
            return MISSING, b""
        self._versions[path] = version
        return KEPT, content
