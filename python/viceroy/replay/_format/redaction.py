"""Keeps the values of secret environment variables out of traces."""

import re

_SECRET_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|AUTHORIZATION|(KEYS?|TOKEN)(?![A-Z])"
    r"|(?<![A-Z])(PASS|AUTH|COOKIES?|PAT)\b|(API|ACCESS|REFRESH|BEARER) TOKENS|(?<=[A-Z] )PWD\b"
)
_PASSWORD_IN_URL = re.compile(r"://[^/@\s]*:[^/@\s]+@")
_SHORTEST = 6  # Anything shorter would also match what is no secret.


def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.upper().replace("_", " ")))


class Secrets:
    """The secrets that an actor has read. Asterisks of the same length stand for each, which leaves
    a pickle valid and lets a replay compute the same digests."""

    def __init__(self) -> None:
        #: The longest first, since one may hold another, as a URL holds a password.
        self.values: list[bytes] = []

    def admit(self, name: str, value: str | None) -> str | None:
        """The variable's value as it may be recorded."""
        if not value or not (names_a_secret(name) or _PASSWORD_IN_URL.search(value)):
            return value
        encoded = value.encode(errors="surrogateescape")
        if len(encoded) >= _SHORTEST and encoded not in self.values:
            self.values = sorted([*self.values, encoded], key=len, reverse=True)
        return "*" * len(encoded)

    def scrub(self, data: bytes) -> bytes:
        for value in self.values:
            data = data.replace(value, b"*" * len(value))
        return data

    def scrub_text(self, text: str) -> str:
        return self.scrub(text.encode(errors="backslashreplace")).decode()
