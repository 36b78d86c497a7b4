"""A secret in the configuration: an API key, an OAuth client's secret, or a webhook's."""

import re
from typing import Annotated

from pydantic import BeforeValidator, SecretStr

_PLACEHOLDER = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$\(\w+\)|\{\{.*\}\}")


def _trimmed(secret: object) -> object:
    if not isinstance(secret, str):
        return secret
    secret = secret.strip()  # A variable that was filled from a file often ends in a line break.
    if _PLACEHOLDER.fullmatch(secret):
        raise ValueError('It is a variable that was not filled in. Write it as "${NAME}"')
    if not secret:
        raise ValueError("It is empty, or its variable is. Give it a secret")
    return secret


Secret = Annotated[SecretStr, BeforeValidator(_trimmed)]
