"""Monarch's functions that Viceroy does not have. Each says what to use in its place."""

from typing import Any, NoReturn


def check_trust(private_key: Any, ca: Any) -> None:
    if private_key is not None or ca != "trust_all_connections":
        raise NotImplementedError(
            'TLS security plumbing is not there: pass ca="trust_all_connections" and no '
            "private_key. Connections are still encrypted, and need the cluster key"
        )


def serve(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "Viceroy does not have monarch.job.spmd.serve, which launches through TorchX. Run a "
        "torchrun script on many hosts with `viceroy run --launcher`"
    )
