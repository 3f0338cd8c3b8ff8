"""Tells which environment variables must not be written to a file."""

import os
import re

NAME = re.compile(r"(token|key|secret|pass|password|passwd|passphrase|_pwd|auth|credentials?)(_|\d|$)", re.I)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]+@")
#: A shorter value is a switch, or would be found in harmless text.
_SHORTEST = 6


def is_secret(name: str, value: str) -> bool:
    return bool(NAME.search(name) or _URL_WITH_LOGIN.search(value))


def secrets() -> list[str]:
    return [value for name, value in os.environ.items() if len(value) >= _SHORTEST and is_secret(name, value)]
