"""Whether a name, with its value, is that of a secret."""

import posix
import re

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CERTAIN = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|AUTHORIZATION|(?<= )PWD$"
    r"|(API|ACCESS|PRIVATE|SIGNING|ENCRYPTION|LICENSE|ACCOUNT|CLUSTER|MASTER|SSH|VICEROY) ?KEYS?\b"
    r"|(API|ACCESS|REFRESH|BEARER|AUTH|SESSION|HF|HUB|GITHUB) ?TOKENS?\b"
)
_LIKELY = re.compile(r"TOKEN$|\b(AUTH|PAT|PASS|COOKIES?)$")
#: A name that ends so is about a secret.
_ABOUT = re.compile(
    r"\b(FILE|PATH|DIR|NAME|IDS?|TYPE|UR[LI]|ENV|VAR|SOCK|LEN|LENGTH|SIZE|COUNT|PREFIX|MODE|METHOD)$"
)
_OF_A_TOKENIZER = re.compile(
    r"\b(BOS|EOS|PAD|UNK|SEP|CLS|MASK|SPECIAL|ADDED|START|END|STOP|NEXT|FIRST|LAST|IMAGE) TOKEN"
)
_NO_VALUE = re.compile(r"(?i)true|false|none|null|\**|[<\[{$].*[>\]}]|\$\w+")
_SECRET_FILE = re.compile(
    r"(?i)/\.(ssh|gnupg|netrc|pypirc|npmrc|pgpass|git-credentials)\b|/id_(rsa|dsa|ecdsa|ed25519)[^/]*$"
    r"|/[^/]*(secret|passw|credential|api.?key|service.?account)[^/]*$"
    r"|[/_.-](token|keys?|pem|p12|pfx)(\.txt)?$"
)
_SETTINGS_FILE = re.compile(r"(?i)/\.(aws|azure|kube|docker|config)/|[/.]env(rc|\.\w+)?$")
SHORTEST = 4


def _words(name: str) -> str:
    return " ".join(_WORDS.findall(name)).upper()


def looks_generated(value: str) -> bool:
    """As opposed to a word, a number, a sentence or a path, which also occur where no secret is."""
    has_letters = re.search(r"[A-Za-z]", value) is not None
    mixed = re.search(r"[a-z][A-Z].*[a-z][A-Z]|[A-Z]{2}[a-z]", value) is not None
    long = len(value) >= 16 and value.isalpha()
    varied = has_letters and (mixed or long or re.search(r"\d", value) is not None)
    is_path = value.startswith("/") and "\0" not in value and posix.access(value, 0)
    return len(value) >= 6 and varied and not is_path and not re.search(r"\s", value)


def names_a_secret(name: str, in_environment: bool = True) -> bool:
    """In code, most keys are those of a dict or of attention."""
    words = _words(name)
    if _ABOUT.search(words) or _OF_A_TOKENIZER.search(words):
        return False
    return bool(
        _CERTAIN.search(words) or _LIKELY.search(words) or in_environment and words.endswith(" KEY")
    )


def is_secret(name: str, value: str, in_environment: bool = False) -> bool:
    if len(value) < SHORTEST or _NO_VALUE.fullmatch(value):
        return False
    # As `wandb_key`. The key of a dict is most often a name with parts, or is short.
    is_opaque = len(value) >= 12 and not re.search(r"[_./]", value)
    if not names_a_secret(name, in_environment or is_opaque):
        return False
    if re.fullmatch(r"[A-Z_]+|[a-z_]+", value) and names_a_secret(value):  # A variable's name.
        return False
    return bool(_CERTAIN.search(_words(name))) or len(value) >= 8 and looks_generated(value)


def is_file_of_secrets(path: str) -> bool:
    """By its name, all of its values are secrets."""
    return _SECRET_FILE.search(path) is not None and not path.endswith((".py", ".pub"))


def may_hold_secrets(path: str) -> bool:
    return is_file_of_secrets(path) or _SETTINGS_FILE.search(path) is not None
