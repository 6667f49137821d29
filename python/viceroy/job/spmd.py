"""`monarch.job.spmd`, which needs TorchX."""

from typing import Any, NoReturn

__all__ = ["serve"]


def serve(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "Viceroy does not have monarch.job.spmd.serve, which launches through TorchX. Run a "
        "torchrun script on many hosts with `viceroy run --launcher`"
    )
