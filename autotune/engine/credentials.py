"""Recognises what is surely a credential, by its name or by its form. `harmless` decides about all the rest."""

import re
from urllib.parse import unquote

_WORDS = r"(?:(?<!per.)token|api.?key|access.?key|secret(?:.?key)?|password|passwd|creds|credentials?|authorization)"
_SURE_NAME = re.compile(rf"(?:(?:^|[-_.]){_WORDS}|_KEY)$", re.IGNORECASE)
# These also name switches, such as a compiler's passes.
_LIKELY_NAME = re.compile(
    r"(?:(?<!per_)token|(?:^|_)(?:keys?|pass|pw|pat|pin|auth|dsn|sig|signature|sas|jwt|cookie|bearer)|_pwd"
    r"|(?:api|access|auth)_?(?:keys?|tokens)|connection_string)[_\d]*$|secret|passw|passphrase|passcode|credential"
)
_MODELS_TOKEN = re.compile(r"(eos|bos|pad|unk|start|end|image|video)[-_]token", re.IGNORECASE)
SWITCH = re.compile(r"[01]|true|false|yes|no|on|off", re.IGNORECASE)

_USER = re.compile(r"""://([^/\s"']+)@|(?:^|[\s="',])([\w.%+-]*:[^\s"'@/]+)@(?!sha256:)\w""")
_QUERY = re.compile(r"""://[^\s"'?#]*[?#]([^\s"']+)""")
_PAIR = re.compile(r"""(?<![\w.-])([\w.-]+)(?:=|: |"\s*:\s*")(?=(?:(?:Basic|Bearer)(?: |%20))?([^\s"'&;,{]+))""")
_TOKEN = re.compile(r"\bbearer(?: |%20)([\w.~+/=-]{16,})|\b(hf_[a-z\d]{30,})", re.IGNORECASE)


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])|[-.]", "_", name).lower()


def names_a_secret(name: str, value: str) -> bool:
    if not value or _MODELS_TOKEN.search(snake_case(name)):
        return False
    return bool(_SURE_NAME.search(name) or (_LIKELY_NAME.search(snake_case(name)) and not SWITCH.fullmatch(value)))


def credentials_in(text: str) -> list[str]:
    """A URL's user, password and query, a token, and whatever follows a secret's name."""
    found = [value for name, value in _PAIR.findall(text) if names_a_secret(name, value)]
    found += [part for match in _TOKEN.findall(text) for part in match if part]
    for user in ("".join(match) for match in _USER.findall(text)):
        # A short name with no password, like `root`, is a secret nowhere else.
        found += [f"{user}@", user.partition(":")[2] or user] if ":" in user or len(user) > 7 else [f"{user}@"]
    found += _QUERY.findall(text)
    return [*found, *map(unquote, found)]


def is_secret(name: str, value: str) -> bool:
    return names_a_secret(name, value) or bool(credentials_in(value))
