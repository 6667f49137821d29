"""Keeps secrets out of what Viceroy saves: it learns their values, and puts asterisks for them.

There are as many asterisks as the secret has bytes, which leaves a pickle valid.
"""

import functools
import html
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from viceroy._secrets import names, text

_LONGEST_TEXT = 16 << 20
_MOST_OBJECTS = 1_000_000
_SHORTEST_PART = 12


class Secrets:
    def __init__(self) -> None:
        #: What each is, by its value.
        self.found: dict[str, str] = {}
        self._patterns: tuple[int, list[bytes], list[bytes]] = (0, [], [])

    @staticmethod
    def of_this_process() -> "Secrets":
        secrets = Secrets()
        secrets.learn_environment()
        secrets.learn_object(sys.argv)
        return secrets

    # Learning

    def add(self, found: Iterable[tuple[str, str]]) -> None:
        for value, label in found:
            if len(value) >= names.SHORTEST and value.strip("*"):
                self.found.setdefault(value, label)

    def learn_environment(self) -> None:
        for name, value in list(os.environb.items()):  # A recorder takes no note of these reads.
            self.learn_variable(os.fsdecode(name), os.fsdecode(value))

    def learn_variable(self, name: str, value: str) -> None:
        self.add((secret, name) for secret in _secrets_of_variable(name, value))

    def learn_text(self, content: str, is_code: bool = True) -> None:
        if names.SHORTEST <= len(content) <= _LONGEST_TEXT:
            self.add(text.by_name(content, quoted_only=is_code))
            self.add(text.by_shape(content))

    def learn_file(self, path: str, content: str) -> None:
        name = os.path.basename(path)
        found = [*text.by_shape(content)]
        found += text.by_name(content, path.endswith(".py"), names.may_hold_secrets(path))
        self.add((value, f"{label} in {name}") for value, label in found)
        if names.is_file_of_secrets(path):
            self.add((value, f"the values in {name}") for value in text.values_in(content))
        elif names.may_hold_secrets(path):
            long = (
                value for value in text.values_in(content) if re.fullmatch(r"[\w+=]{20,}", value)
            )
            self.add((value, f"a value in {name}") for value in filter(names.looks_generated, long))

    def learn_object(self, root: Any, on_bytes: Any = None) -> None:
        """From plain data: its texts, the keys of its dicts, and the flags in its lists."""
        todo, seen = [root], set[int]()
        while todo and len(seen) < _MOST_OBJECTS:
            value = todo.pop()
            if not isinstance(value, str | bytes | dict | list | tuple) or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, str):
                self.learn_text(value)
            elif isinstance(value, bytes):
                todo += on_bytes(value) if on_bytes else ()
            elif isinstance(value, dict):
                self._learn_pairs(value.items())
                todo += value.values()
            else:
                pairs = itertools.pairwise(value)
                self._learn_pairs(pair for pair in pairs if len(value) == 2 or _is_flag(pair[0]))
                todo += value

    def _learn_pairs(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        for name, value in pairs:
            if type(value) in (list, tuple) and type(name) is str and len(value) < 100:
                if names.names_a_secret(name, in_environment=False) and value[:1] != ("items",):
                    self._learn_pairs((name, each) for each in value if _is_generated(each))
                continue
            value = value.decode("latin-1") if type(value) is bytes and len(value) < 4096 else value
            if type(name) is str and len(name) < 100 and type(value) is str:
                value = value[1:-1] if value[:1] == value[-1:] == "'" else value  # As it is shown.
                # As a command line gives it, or the digest of a field or an item.
                if names.is_secret(
                    name := name.strip(".[]'"), value, in_environment=name.isupper()
                ):
                    self.add([(value, name)])

    # Hiding

    def _spellings(self) -> tuple[list[bytes], list[bytes]]:
        """Of those that occur nowhere by chance, and of plain words. The longest come first, since
        one may hold another."""
        if self._patterns[0] != len(self.found):
            kinds: tuple[set[bytes], set[bytes]] = (set(), set())
            for value in self.found:
                is_plain = len(value) < 12 and not names.looks_generated(value)
                spelt = (value, json.dumps(value)[1:-1], repr(value)[1:-1], html.escape(value))
                kinds[is_plain].update(each.encode(errors="backslashreplace") for each in spelt)
            self._patterns = (
                len(self.found),
                *(sorted(each, key=len, reverse=True) for each in kinds),
            )  # type: ignore[assignment]
        return self._patterns[1:]

    def scrub(self, data: bytes, before_words: bytes | None = rb"[\"'=\0]|: |\n[ \t-]+") -> bytes:
        """A secret that is a plain word is hidden only where it is a value of its own: after what
        `before_words` matches, or after its length, as in a pickle."""
        generated, words = self._spellings()
        for value in generated:
            data = data.replace(value, b"*" * len(value))
        for word in [word for word in words if before_words is not None and word in data]:
            before = b"(%s|\\x%02x)" % (before_words, len(word))
            data = re.sub(before + re.escape(word), _hidden_if_whole, data)
        return data

    def scrub_text(self, content: str) -> str:
        """For what is only read by people. It also hides the ends of a secret that has been cut."""
        if not self.found:
            return content
        data = self.scrub_cut(self.scrub(content.encode(errors="surrogatepass"), rb"^|[^\w]"))
        return (
            data.decode(errors="replace")
            if data != content.encode(errors="surrogatepass")
            else content
        )

    def scrub_cut(self, data: bytes) -> bytes:
        for value in self._spellings()[0]:
            for turn in (slice(None), slice(None, None, -1)):
                if len(value) > _SHORTEST_PART and value[turn][:_SHORTEST_PART][turn] in data:
                    data = _hide_starts(data[turn], value[turn])[turn]
        return data

    def scrub_object(self, value: Any) -> Any:
        """A copy of plain data."""
        if isinstance(value, dict):
            return {self.scrub_object(key): self.scrub_object(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.scrub_object, value))
        return self.scrub_text(value) if isinstance(value, str) else value


def hide(content: str) -> str:
    """With asterisks for the secrets that it shows to be such, and for those of this process."""
    secrets = Secrets.of_this_process()
    secrets.learn_text(content)
    return secrets.scrub_text(content)


@functools.lru_cache(maxsize=1024)
def _secrets_of_variable(name: str, value: str) -> list[str]:
    whole = [value] if names.is_secret(name, value, in_environment=True) else []
    return whole + [secret for secret, _ in [*text.by_shape(value), *text.by_name(value, True)]]


def _is_generated(value: Any) -> bool:
    return type(value) is str and names.looks_generated(value)


def _is_flag(word: Any) -> bool:
    return type(word) is str and word.startswith("-") and "=" not in word


def _hidden_if_whole(found: re.Match[bytes]) -> bytes:
    word = found[0][len(found[1]) :]
    is_framed = found[1] in (bytes([len(word)]), b"\0")
    goes_on = re.match(rb"[\w/-]", found.string[found.end() : found.end() + 1])
    return found[0] if goes_on and not is_framed else found[1] + b"*" * len(word)


def _hide_starts(data: bytes, value: bytes) -> bytes:
    hidden = bytearray(data)
    while (at := hidden.find(value[:_SHORTEST_PART])) >= 0:
        length = len(os.path.commonprefix([bytes(hidden[at : at + len(value)]), value]))
        hidden[at : at + length] = b"*" * length
    return bytes(hidden)
