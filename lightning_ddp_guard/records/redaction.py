"""Takes secrets out of users' text, before it is written or sent.

``redact`` is for text that people read, and cannot be undone. A path that a restart has to open needs its password, so
records only *mask* the logins of the job's own folders, which every start is given again.
"""

import json
import os
import re

MASK = "***"

_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|account|secret|private)[_-]?key)"
_ASSIGNED = r"""["'\]]{0,2} ?[:=] ?[bfr]?"""
# Each match is replaced by its first group and the mask.
_PATTERNS = (
    # Logins in URLs. A name with no password is a token on the web, but a container or an account elsewhere.
    r"(://[^\s/:@]{0,200}:)(?!\d{1,5}/)[^\s/]{1,2000}(?=@)",
    r"(://[^\s/:@]{1,200}:)(?!\d{1,5}/)[\w/+=%-]{1,200}(?=@)",  # an AWS secret may hold slashes
    r"(https?://)[^\s/:@]{1,2000}(?=@)",
    # Signed queries and webhooks
    r"(?i)([?&](?:amp;)?(?:[\w.-]{0,40}(?:signature|token|key|keyid|secret|password|credential|auth)|sig|pass|pwd|jwt|code)=)"
    r"""[^\s&"'<>)]+""",
    r"(hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot)[\w/:-]+",
    # Headers, arguments and assignments. In `token=name` the name is a variable's, so most need quotes.
    r"""(?i)(authorization["']?[:=] ?["']?(?:basic|bearer|token) |\bbearer (?=[\w.~+/-]{16}))[\w.~+/=-]+""",
    rf"""(?i)((?:{_SECRET_NAME}|notify){_ASSIGNED}["'])(?![<\[])[^"'\n]+""",
    rf"""(?i)((?:\b|_)key{_ASSIGNED}["'])(?=[\w+=-]{{16}})(?-i:(?![a-z_]+["']))[^"'\n]+""",  # but no metric's name
    rf"""((?:--[\w-]{{0,40}}{_SECRET_NAME}|{_SECRET_NAME.upper()}|\bpassword)=)[^\s"',;)]+""",
    # Tokens that say whose they are: Hugging Face, GitHub, GitLab, Slack, OpenAI, wandb, AWS, Google, and JWTs.
    r"\b(hf_|gh[opsur]_)[A-Za-z0-9]{30,}",
    r"\b(github_pat_|glpat-|xox[a-z]-|sk-|wandb_v1_|AIza|ya29\.)[\w-]{20,}",
    r"\b(AKIA|ASIA)[A-Z0-9]{16}\b",
    r"(?<![\w-])(eyJ)[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)[^-]+",
)
_COMPILED = tuple(map(re.compile, _PATTERNS))
_SECRET_VARIABLE = re.compile(rf"(?i).*{_SECRET_NAME}|DDP_GUARD_NOTIFY")
_SHORTEST_VALUE = 12  # a shorter one may be an ordinary word
_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')

_logins: dict[str, str] = {}  # the beginning of a URL, masked and whole, as JSON has it


def redact(text: str) -> str:
    """The text with a mask in place of each secret. Call it before cutting a text short, which can hide its shape."""
    return _redact(text, _secret_values())


def redact_json(text: str) -> str:
    """``redact`` for every string in a JSON text. A large report has few strings, each many times."""
    values, changed = _secret_values(), {}
    for literal in set(_JSON_STRING.findall(text)):
        string = json.loads(literal)
        if (redacted := _redact(string, values)) != string:
            changed[literal] = json.dumps(redacted)
    return _JSON_STRING.sub(lambda match: changed.get(match[0], match[0]), text) if changed else text


def _redact(text: str, values: list[str]) -> str:
    for value in values:
        text = text.replace(value, MASK)
    for pattern in _COMPILED:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def _secret_values() -> list[str]:
    """Of variables such as ``WANDB_API_KEY``, whose values have no shape to go by. Some hold the path of a file."""
    values = (os.environ.get(name, "") for name in os.environ if _SECRET_VARIABLE.fullmatch(name))
    return [value for value in values if len(value) >= _SHORTEST_VALUE and not value.startswith("/")]


def remember_login(url: str) -> None:
    """Have the password of this folder masked in every record that is encoded, and put back when one is decoded."""
    if match := re.match(r"(.*?://[^/:@]*:)[^/]+(@[^/]*)", url):
        _logins[json.dumps(f"{match[1]}{MASK}{match[2]}")[1:-1]] = json.dumps(match[0])[1:-1]


def mask_logins(text: str) -> str:
    for masked, whole in list(_logins.items()):
        text = text.replace(whole, masked)
    return text


def unmask_logins(text: str | bytes) -> str | bytes:
    for masked, whole in list(_logins.items()):
        text = text.replace(masked, whole) if isinstance(text, str) else text.replace(masked.encode(), whole.encode())
    return text
