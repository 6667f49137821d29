from collections.abc import Buffer

def fill_new_memory(address: int, source: Buffer, /) -> None:
    """Copies `source` to an allocation of its size that has not been written yet."""
