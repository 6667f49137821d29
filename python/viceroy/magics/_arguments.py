"""What the magics share in taking their arguments, and in refusing them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from IPython.core.error import UsageError

from viceroy._commands import job


def unquoted(word: str) -> str:
    """IPython splits a line at quotes, and leaves them on."""
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] in "'\"" else word


@contextlib.contextmanager
def as_usage_errors(*kinds: type[Exception]) -> Iterator[None]:
    """Shows such an error as its one line, with no traceback."""
    try:
        yield
    except kinds as error:
        raise UsageError(str(error)) from None


def add_job_options(parser: Any) -> None:
    parser.add_argument("--pid", type=int, help=job.PID_HELP)
    parser.add_argument("--slurm-job", metavar="ID", help=job.SLURM_JOB_HELP)
    parser.add_argument("--hosts", type=unquoted, metavar="LIST", help=job.HOSTS_HELP)


def job_of(given: Any, shell: Any) -> job.Job:
    """From a magic's parsed arguments."""
    outside = {name: getattr(given, name, None) for name in ("pid", "slurm_job", "hosts")}
    source = given.source and unquoted(given.source)
    return job.Job(given.target, source, namespace=shell.user_ns, **outside)
