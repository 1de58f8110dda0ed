"""Telling the tokens and passwords in a command from its ordinary arguments."""

from __future__ import annotations

import re

from reprodb.schema.homes import holds_home

HOME_PATH = "a home path"

_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?:hf|api_org|gh[pousr]|gsk|r8|npm)_[A-Za-z0-9]{30,}"
    r"|(?:github_pat_|glpat-|wandb_v1_|pypi-AgE|AIza|ya29\.|xox[abeprs]-)[\w-]{20,}"
    r"|sk-(?:(?:proj|ant|or|svcacct|admin)-[\w-]{20,}|[A-Za-z0-9]{32,})"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|dapi[0-9a-f]{32}"
    r"|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\."
    r"|-----BEGIN [A-Z ]*PRIVATE KEY"
    r"|(?:Bearer|Authorization: *\w+) +[\w.~+/=-]{16,}"
    r"|hooks\.slack\.com/services/\w+/\w+/\w+"
    r"|discord(?:app)?\.com/api/webhooks/\d+/[\w-]+"
    r")"
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:(?!\d+/)([^\s@]+)@")
_URL_KEY = re.compile(r"://([0-9A-Za-z]{32,})@")
_URL_SIGNATURE = re.compile(r"[?&](?:[\w-]*signature|sig)=([^&\s]+)", re.IGNORECASE)
# As in --x=v, x=v, a URL's query, and a dictionary in JSON or YAML.
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)(?=(?:=|["']:|: ) *["']?([^\s"'&,;]*))""")
_OPTION = re.compile(r"-[\w.-]+|\w+[._][\w.]+")

_PASSWORDS = {"password", "passwd", "passphrase", "secret", "apikey", "authtoken", "accesstoken"}
# These name much else in a model, as in --eos-token and --label-key. The word before decides.
_AMBIGUOUS = {"token", "key", "pass", "pwd", "auth", "credential", "credentials"}
_OWNERS = set(
    "access account admin anthropic api auth aws azure bearer bot client comet db encryption gh "
    "github gitlab hf hub huggingface kaggle license mlflow neptune oauth openai private refresh "
    "sas secret security session slack telegram wandb".split()
)
_SWITCHES = {"ask", "no", "prompt", "use", "with"}
_NO_SECRET = re.compile(
    r"|true|false|yes|no|none|null|auto|[01]|\?\?\?|--.*|<.*>|\[.*\]|.*\$\{.*"
    r"|.*\.(?:json|ya?ml|txt|pem|key|env|cfg|ini|toml)",
    re.IGNORECASE,
)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=]{20,}")
_SHORTEST_TOKEN = 8


def private_part(word: str, before: str = "") -> str:
    """What `word` seems to hold, such as "a token". `before` is the word that precedes it."""
    if _TOKEN.search(word) or _URL_KEY.search(word):
        return "a token"
    if in_urls(word):
        return "a URL's password or signature"
    pairs = _ASSIGNMENT.findall(word)
    if _OPTION.fullmatch(before):
        pairs.append((before, word))
    if any(is_secret(name, value) for name, value in pairs):
        return "a secret"
    return HOME_PATH if holds_home(word) else ""


def in_urls(text: str) -> list[str]:
    found = _URL_PASSWORD.findall(text) + _URL_SIGNATURE.findall(text)
    return [part for part in found if "${" not in part]


def is_secret(name: str, value: str) -> bool:
    """Whether an option or variable of this name would hold this value as a secret."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if not words or words[-1] not in _PASSWORDS | _AMBIGUOUS or _NO_SECRET.fullmatch(value):
        return False
    *rest, last = words
    if _RANDOM.fullmatch(value):
        return "cache" not in rest
    if words[0] in _SWITCHES:
        return False
    if words == ["token"]:
        return len(value) >= _SHORTEST_TOKEN
    return last in _PASSWORDS or bool(_OWNERS.intersection(rest[-1:]))
