"""Finds secrets in text: by the shapes that their issuers give them, and by their names."""

import re
from collections.abc import Iterator

from viceroy._secrets import names

_SHAPES = {
    "a Hugging Face token": r"hf_[A-Za-z0-9]{30,}",
    "an AWS access key": r"A[KS]IA[0-9A-Z]{16}",
    "a GitHub token": r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{22,}",
    "a GitLab token": r"glpat-[\w-]{20,}",
    "an API key": r"sk-(?=[\w-]*\d)(?=[\w-]*[A-Z])[\w-]{20,}|AIza[\w-]{35}|nvapi-[\w-]{30,}",
    "a Weights & Biases key": r"wandb_v1_\w{30,}",
    "a Slack token": r"xox[abeprs]-[\w-]{20,}",
    "a package index's token": r"pypi-Ag[\w-]{40,}|npm_[A-Za-z0-9]{36}",
    "a JSON web token": r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+",
}
_SHAPED = re.compile("|".join(f"(?:{shape})" for shape in _SHAPES.values()), re.ASCII)
_WITHIN = {
    "://": ("the password of a URL", re.compile(r"://[^/@\s:]*:([^/@\s{}$]+)@")),
    "Bearer ": ("a bearer token", re.compile(r"Bearer (?=\S*\d)([\w.~+/=-]{12,})")),
    "Basic ": ("a password", re.compile(r"Authorization\W{1,6}Basic ([A-Za-z0-9+/=]{8,})")),
    "ignature=": ("a URL's signature", re.compile(r"[?&][\w-]*ignature=([\w%+/=-]{16,})")),
}
# To its last line, or to where it has been cut.
_PRIVATE_KEY = re.compile(r"BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----((?:(?!-----)[^'\"])*)")
_HINT = re.compile(r"token|secret|pass|key|credential|auth|pwd|cookie|_pat\b")
_NAME = re.compile(r"[\w-]{0,60}\Z")
_REST = re.compile(
    r"""([\w-]{0,40}) (["']?) \]? ([ \t]* (?::[ ]str[ ])? [:=,] [ \t]* | [ ]+) b?""", re.VERBOSE
)
_QUOTED = re.compile(r""""((?:[^"\\\n]|\\.)+)"|'([^'\n]+)'""")
_LIST = re.compile(r"\[[^\[\]]{0,4000}")
_WORD = re.compile(r"""[^\s"',;&#]+""")
_TO_LINES_END = re.compile(r"""[^\r\n"',}]+?(?=[ \t]*(?:[ \t]#.*)?\r?$)""", re.MULTILINE)
_LINES_BELOW = re.compile(r"(?:[|>][+-]?)?[ \t\r]*\n((?:[ \t-]+[^\s:]+[ \t\r]*(?:\n|\Z))+)")
_VALUE = re.compile(
    r"""(?:[:=] | ^[ \t-]* | password) [ \t]* ["']? ([^\s"',:=\#{}\[\]]+ =*) ["']? [ \t\r]*
    (?= $ | [,}\#])""",
    re.MULTILINE | re.VERBOSE,
)


def by_shape(text: str) -> Iterator[tuple[str, str]]:
    """Each secret, and what it is."""
    for found in _SHAPED.finditer(text):
        if not text[max(found.start() - 1, 0) : found.start()].isalnum():
            kinds = (kind for kind, shape in _SHAPES.items() if re.fullmatch(shape, found[0]))
            yield found[0], next(kinds, "a token")
    for hint, (kind, pattern) in _WITHIN.items():
        yield from ((value, kind) for value in (pattern.findall(text) if hint in text else ()))
    for body in _PRIVATE_KEY.findall(text):
        words = re.split(r"\\+[nr]|\s", body)
        lines = [word for word in words if re.fullmatch(r"[A-Za-z0-9+/=]{8,}", word)]
        yield from ((line, "a private key") for line in filter(names.looks_generated, lines))


def by_name(
    text: str, quoted_only: bool, in_environment: bool = False
) -> Iterator[tuple[str, str]]:
    """Each secret, and its name. In code, what has no quotes is an expression."""
    lowered = text.encode("ascii", "replace").lower().decode()  # With each letter in its place.
    is_one_word = re.search(r"\s", text) is None
    for hint in _HINT.finditer(lowered):
        if not (found := _REST.match(text, hint.start())):
            continue
        start = _NAME.search(text[max(hint.start() - 60, 0) : hint.start()])[0]  # type: ignore[index]
        name, quote, sign = start + found[1], found[2], found[3].strip()
        is_flag, before = (
            name.startswith("--"),
            text[max(at := hint.start() - len(start) - 1, 0) : at + 1],
        )
        if not names.names_a_secret(name) or not (sign or is_flag) or sign == "," and not quote:
            continue
        # As in a URL, a connection string, or one word of a command line.
        is_setting = sign == "=" and (before in (";", "?", "&") or is_one_word)
        for value in _values_at(text, found.end(), sign, is_flag or is_setting or not quoted_only):
            is_sure = sign != "," or names.looks_generated(value)  # As the default of `os.getenv`.
            if is_sure and names.is_secret(name, value, in_environment):
                yield value, name


def _values_at(text: str, at: int, sign: str, bare: bool) -> list[str]:
    if quoted := _QUOTED.match(text, at):
        return [(quoted[1] or quoted[2]).strip("'")]
    if listed := _LIST.match(text, at):
        items = [first or second for first, second in _QUOTED.findall(listed[0])]
        return list(filter(names.looks_generated, items))
    if not bare or sign == ",":
        return []
    if sign == ":" and (below := _LINES_BELOW.match(text, at)):  # YAML's block or list.
        return [line.strip(" \t\r-\"'") for line in below[1].split("\n")]
    found = sign == ":" and _TO_LINES_END.match(text, at) or _WORD.match(text, at)
    return [found[0]] if found else []


def values_in(text: str) -> Iterator[str]:
    """Of a file of settings, in any of the usual notations, or with nothing but the values."""
    return (
        value for value in _VALUE.findall(text) if len(value) >= 6 and not value.startswith("--")
    )
