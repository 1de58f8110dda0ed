"""Telling the tokens and passwords in a command from its ordinary arguments."""

from __future__ import annotations

import re

from reprodb.schema.homes import argument_holds_home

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
    r"|bot\d{6,}:[\w-]+|\d{8,}:AA[\w-]{30,}"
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
# A place inside a file, as in HDF5 and XML.
_INNER_ROOT = re.compile(r"[\w.+-]*(?:group|node|xpath)=/root[\w/-]*")

_PASSWORDS = {"password", "passwd", "passphrase", "secret", "apikey", "authtoken", "accesstoken"}
_SHORT_FOR_PASSWORD = {"pass", "pwd", "pw"}
_LOGINS = {"auth", "credential", "cred"}
# These name much else in a model, as in --eos-token and --label-key. The word before decides.
_AMBIGUOUS = {"token", "key"} | _SHORT_FOR_PASSWORD | _LOGINS
_SERVICES = set(
    "anthropic aws azure comet gh github gitlab hf hub huggingface kaggle mlflow neptune openai "
    "slack telegram wandb".split()
)
_TABLES = {"account", "client", "db", "session"}  # their key may be a column
_OWNERS = {
    *"access admin api auth bearer bot encryption license oauth private refresh sas".split(),
    *"secret security".split(),
    *_SERVICES,
    *_TABLES,
}
_NAMED = set("checkpoint ckpt config data dataset exp experiment metric model run task".split())
_PASSES = set(
    "all backward band double eval first forward full high last low multi n num one per second "
    "single third three train two".split()
)
# A plural, or two words in one, as in --api-keys and --hftoken.
_LAST_WORD = re.compile(
    rf"({'|'.join(sorted(_OWNERS))}|\w*(?=passw))?({'|'.join(sorted(_PASSWORDS | _AMBIGUOUS))})s?"
)
_SWITCHES = {"ask", "no", "prompt", "use", "with"}
_NO_SECRET = re.compile(
    r"|true|false|yes|no|none|null|auto|[01]|\?\?\?|--.*|<.*>|\[.*\]|.*\$\{.*"
    r"|.*\.(?:json|ya?ml|txt|pem|key|env|cfg|ini|toml)"
    r"|.*\.(?:png|jpe?g|bmp|wav|mp[34]|csv|np[yz]|pth?|ckpt|safetensors|h5)",
    re.IGNORECASE,
)
_RANDOM = re.compile(
    r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=]{20,}|(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
)
_MODEL_NAME = re.compile(r"(?=.*[g-z])(?=.*[a-z]{5})[a-z0-9]+")  # not hex, and holds a word
_COLUMN = re.compile(r"[a-z]{1,15}(?:[_./][a-z]{1,15})*")
_NUMBER_OR_FOLDER = re.compile(r"\d{1,3}|\d*\.\d+|[./][\w./-]*")
_USER_AND_PASSWORD = re.compile(r"[^:\s]+:(?!//).+")
_TOO_PLAIN_FOR_A_TOKEN = re.compile(r".{,7}|[a-z]{,15}")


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
    if _INNER_ROOT.fullmatch(word) or _INNER_ROOT.fullmatch(f"{before}={word}"):
        return ""
    return HOME_PATH if argument_holds_home(word) else ""


def in_urls(text: str) -> list[str]:
    found = _URL_PASSWORD.findall(text) + _URL_SIGNATURE.findall(text)
    return [part for part in found if "${" not in part]


def is_secret(name: str, value: str) -> bool:
    """Whether an option or variable of this name would hold this value as a secret."""
    words = _words_of(name)
    if not words or _NO_SECRET.fullmatch(value):
        return False
    *_, owner, last = "", *words
    if last in _SERVICES:
        return bool(_RANDOM.fullmatch(value)) and not _MODEL_NAME.fullmatch(value)
    if last not in _PASSWORDS | _AMBIGUOUS:
        return False
    if last == "key" and owner in _NAMED and _MODEL_NAME.fullmatch(value):
        return False
    if _RANDOM.fullmatch(value):
        return "cache" not in words
    if words[0] in _SWITCHES:
        return False
    if last == "key" and owner in _TABLES:
        return not _COLUMN.fullmatch(value)
    if last in _PASSWORDS or owner in _OWNERS:
        return True
    if last in _SHORT_FOR_PASSWORD:
        return owner not in _PASSES and not _NUMBER_OR_FOLDER.fullmatch(value)
    if last in _LOGINS:
        return bool(_USER_AND_PASSWORD.fullmatch(value))
    if name.lower().endswith("tokens"):
        return False
    return words == ["token"] and not _TOO_PLAIN_FOR_A_TOKEN.fullmatch(value)


def _words_of(name: str) -> list[str]:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if words and (parts := _LAST_WORD.fullmatch(words[-1])):
        return [*words[:-1], *filter(None, parts.groups())]
    return words
