"""The file names of cells."""

from viceroy.kernel import _xeus


def filename(text: str) -> str:
    """The `co_filename` of the code in a cell with this text, whether or not it has run."""
    return _xeus.cell_path(text)
