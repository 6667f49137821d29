"""What transfers raise and warn of."""


class RDMAError(RuntimeError):
    """A transfer failed. Its target may hold a mixture of old and new bytes."""


class RDMATcpFallbackWarning(Warning):
    """Given once in a process, when a transfer finds no faster way than TCP."""


class RDMAReadTransferWarning(Warning):
    """For programs that filter it. Reads into GPU memory need no warning here."""


class RDMAWriteTransferWarning(Warning):
    """For programs that filter it. Writes from GPU memory need no warning here."""
