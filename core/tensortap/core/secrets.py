"""Keeps credentials out of what a trial records about its job."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

REDACTED = "[redacted]"
# Whole words only: `max_tokens` and `tokenizer` are ordinary hyperparameters.
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|(api|access|private)_?key|(^|_)(token|key|auth|authorization|pwd)$"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s@]+(?=@)"  # user:password in a URL
    r"|(?<=[?&])[\w-]*(?:signature|token|credential|sig|key)=[^&\s]+"  # a signed URL
    r"|(?-i:\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\b(?:hf_|ghp_)[A-Za-z0-9]{30,}|\bsk-[\w-]{30,})",
    re.IGNORECASE,
)
_ASSIGNED = re.compile(r"(?<![\w.-])([\w.-]+)=")
#: Of a Python dictionary, of YAML or of an HTTP header.
_MEMBER = re.compile(r"""(?<![\w./-])([\w.-]+)["']?:(?!//)""")
_SHORTEST_SECRET = 8


def _is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower()
    return words != "pwd" and bool(_SECRET_NAME.search(words))


def redact(value: Any) -> Any:
    """A copy of a JSON value, less whatever has the name or the look of a secret."""
    if isinstance(value, Mapping):
        return {name: REDACTED if _is_secret(name) else redact(member) for name, member in value.items()}
    if isinstance(value, list):
        return [redact(member) for member in value]
    return _SECRET_TEXT.sub(REDACTED, value) if isinstance(value, str) else value


def scrub(text: str, variables: Mapping[str, str]) -> str:
    """The text, less the values of those variables that have the name of a secret."""
    for name, value in variables.items():
        if len(value) >= _SHORTEST_SECRET and _is_secret(name):
            text = text.replace(value, REDACTED)
    return _SECRET_TEXT.sub(REDACTED, text)


def redact_arguments(arguments: Iterable[object], variables: Mapping[str, str]) -> list[str]:
    """A command line, less the values of options and of `name=value` words that have the name of a secret."""
    kept: list[str] = []
    option, values = "", 0
    for word in map(str, arguments):
        if word.startswith("--") or (word.startswith("-") and (values or not _is_secret(option))):
            option, values = "" if "=" in word else word, 0
        elif _is_secret(option):
            word, values = REDACTED, values + 1
        else:
            values += 1
        kept.append(scrub(_redact_word(word), variables))
    return kept


def _redact_word(word: str) -> str:
    """It may hold JSON, or further assignments, as `--env=A=1,API_KEY=2` does."""
    for assignment in _ASSIGNED.finditer(word):
        if _is_secret(assignment[1]):
            return word[: assignment.end()] + REDACTED
    start = min((at for at in map(word.find, "{[") if at >= 0), default=len(word))
    with suppress(ValueError, RecursionError):
        value = json.loads(word[start:])
        return word if (clean := redact(value)) == value else word[:start] + json.dumps(clean)
    named = next((member for member in _MEMBER.finditer(word) if _is_secret(member[1])), None)
    return word[: named.end()] + REDACTED if named else word
