"""Settings of the runtime, with the names of `monarch.config`. Procs get their spawner's."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

__all__ = [
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
]

_DEFAULTS: dict[str, Any] = {
    "cleanup_timeout": "3s",
    "codec_max_frame_length": 10 << 30,
    "enable_log_forwarding": False,
    "error_grace": "2s",
    "host_timeout": "60s",
    "message_delivery_timeout": "30s",
    "stop_timeout": "10s",
    # Accepted for Monarch programs, with no effect here.
    "actor_spawn_max_idle": "30s",
    "default_transport": "unix",
    "enable_file_capture": False,
    "host_spawn_ready_timeout": "30s",
    "mesh_proc_spawn_max_idle": "30s",
    "rdma_allow_tcp_fallback": True,
    "rdma_disable_ibverbs": False,
    "tail_log_lines": 0,
}
_DURATIONS = {key for key in _DEFAULTS if key.endswith(("timeout", "idle", "grace"))}
_UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_TERM = rf"\s*(\d+(?:\.\d+)?)\s*({'|'.join(sorted(_UNITS, key=len, reverse=True))})\s*"

_overrides: dict[str, Any] = {}


def configure(**settings: Any) -> None:
    """Changes settings. If one is refused, none changes."""
    for key, value in settings.items():
        if key not in _DEFAULTS:
            raise ValueError(f"invalid configuration key {key!r}; known: {', '.join(_DEFAULTS)}")
        if key in _DURATIONS:
            _parse_duration(key, value)
        elif key != "default_transport" and type(value) is not type(_DEFAULTS[key]):
            raise TypeError(f"{key} takes a {type(_DEFAULTS[key]).__name__}, not {value!r}")
        elif isinstance(value, int) and not 0 <= value <= 1 << 40:
            raise ValueError(f"{key} must be from 0 to 2**40, not {value}")
    _replace(_overrides | settings)


@contextlib.contextmanager
def configured(**overrides: Any) -> Iterator[dict[str, Any]]:
    """Changes settings for a block."""
    before = get_runtime_config()
    configure(**overrides)
    try:
        yield get_global_config()
    finally:
        _replace(before)


def get_global_config() -> dict[str, Any]:
    return _DEFAULTS | {"enable_log_forwarding": _in_ipython()} | _overrides


def get_runtime_config() -> dict[str, Any]:
    """Just what `configure` has set."""
    return dict(_overrides)


def clear_runtime_config() -> None:
    _replace({})


def get(key: str) -> Any:
    return get_global_config()[key]


def seconds(key: str) -> float:
    return _parse_duration(key, get(key))


def _in_ipython() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and ipython.get_ipython() is not None


def _replace(overrides: dict[str, Any]) -> None:
    global _overrides
    _overrides = overrides
    runtime = sys.modules.get("viceroy._runtime.connection")
    if connection := runtime and runtime.active():
        connection.node.limit = get("codec_max_frame_length")


def _parse_duration(key: str, text: Any) -> float:
    if not isinstance(text, str) or not re.fullmatch(f"(?:{_TERM})+", text):
        raise TypeError(f"{key} takes a duration such as '30s' or '1m 500ms', not {text!r}")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_TERM, text))
