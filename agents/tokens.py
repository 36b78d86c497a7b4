"""Task tokens, which sign a workflow's scope, and permits, which spend one on a single exact call."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from memplane.agents.workflow import Action

# The audience carries the format's version.
TASK_AUDIENCE = "memplane:task:1"
PERMIT_AUDIENCE = "memplane:permit:1"
TASK_LIFE_S = 24 * 3600
PERMIT_LIFE_S = 60


class TokenError(Exception):
    pass


@dataclass(frozen=True)
class Owner:
    """Whose authority an action runs under."""

    tenant: str
    workflow_id: str


class Issuer:
    """The only holder of the private key."""

    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.public_key = key.public_key()

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the key, or first create it, for its owner's eyes only."""
        if not path.exists():
            pem = Ed25519PrivateKey.generate().private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                draft.write(pem)
            Path(draft.name).replace(path)
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        except (ValueError, TypeError):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise TokenError(f"{path} is not a plain Ed25519 key. Restore it, or delete it to have a new one made.")
        return cls(key)

    def task_token(self, owner: Owner, scope_digest: str) -> str:
        return self._sign(TASK_AUDIENCE, owner, int(time.time()) + TASK_LIFE_S, scope=scope_digest)

    def permit(self, task_token: str, owner: Owner, action: Action) -> str:
        task = _verify(task_token, self.public_key, TASK_AUDIENCE, _naming(owner))
        expiry = min(task["exp"], int(time.time()) + PERMIT_LIFE_S)
        return self._sign(PERMIT_AUDIENCE, owner, expiry, scope=task["scope"], **_binding(action))

    def _sign(self, audience: str, owner: Owner, expiry: int, **claims: str) -> str:
        return jwt.encode({"aud": audience, "exp": expiry, **_naming(owner), **claims}, self._key, "EdDSA")


def verify_permit(permit: str, key: Ed25519PublicKey, owner: Owner, action: Action) -> str:
    """The digest of the scope that the permit signs, if it is for exactly this action."""
    return _verify(permit, key, PERMIT_AUDIENCE, _naming(owner) | _binding(action))["scope"]


def _naming(owner: Owner) -> dict[str, str]:
    return {"tenant": owner.tenant, "workflow": owner.workflow_id}


def _binding(action: Action) -> dict[str, str]:
    return {"jti": action.id, "tool": action.tool, "call": action.call.digest}


def _verify(token: str, key: Ed25519PublicKey, audience: str, expected: dict[str, str]) -> dict[str, Any]:
    try:
        claims = jwt.decode(token, key, ["EdDSA"], {"require": ["exp", "scope"], "strict_aud": True}, audience=audience)
    except jwt.ExpiredSignatureError:
        raise TokenError("The token has expired. Submit a new workflow.") from None
    except jwt.InvalidTokenError as error:
        raise TokenError(f"The token is not valid: {error}.") from None
    for name, value in expected.items():
        if claims.get(name) != value:
            raise TokenError(f"The token was issued for another {'action' if name == 'jti' else name}.")
    return claims
