"""The API keys, which a server and the commands that call it find in the same places."""

import os
import re
from argparse import Namespace

from bulkhead.messages.config import StartError

API_VARIABLE, ADMIN_VARIABLE = "BULKHEAD_API_KEY", "BULKHEAD_ADMIN_API_KEY"


def api_key(flags: Namespace) -> str | None:
    return _find(flags.api_key, "--api-key", API_VARIABLE)


def admin_key(flags: Namespace) -> str | None:
    return _find(flags.admin_api_key, "--admin-api-key", ADMIN_VARIABLE)


def withhold_from_children() -> None:
    for variable in (API_VARIABLE, ADMIN_VARIABLE):
        os.environ.pop(variable, None)


def _find(given: str | None, flag: str, variable: str) -> str | None:
    source, key = (flag, given) if given is not None else (variable, os.environ.get(variable))
    if key is None:
        return None
    # An empty key is most likely a secret that failed to load, and must not leave a server open.
    if not re.fullmatch(r"\s*[!-~]+\s*", key):
        raise StartError(f"{source} must be printable ASCII without spaces, and not empty")
    return key.strip()
