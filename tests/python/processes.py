import psutil
import pytest


def wait_until_gone(processes):
    """Also for those that are not children, and that nobody may reap."""

    def alive():
        return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]

    for _ in range(600):
        try:
            if not psutil.wait_procs(alive(), timeout=0.1)[1]:
                return
        except psutil.NoSuchProcess:
            continue
    pytest.fail(f"left running: {alive()}")
