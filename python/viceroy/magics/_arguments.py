"""What the magics share in taking their arguments, and in refusing them."""

import contextlib
from collections.abc import Iterator

from IPython.core.error import UsageError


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
