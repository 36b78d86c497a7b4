"""Task tokens, which sign a workflow's scope, and permits, which spend one on a single exact call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from memplane.agents.workflow import Action, Owner

# The audience carries the format's version.
TASK_AUDIENCE = "memplane:task:1"
PERMIT_AUDIENCE = "memplane:permit:1"
PERMIT_LIFE_S = 60


class TokenError(Exception):
    pass


class UnknownSigner(TokenError):
    pass


class PermitClaims(NamedTuple):
    """The claims by which a permit names its one call."""

    jti: str
    tool: str
    call: str

    @classmethod
    def of(cls, action: Action) -> "PermitClaims":
        return cls(action.id, action.tool, action.call.digest)


def naming(owner: Owner) -> dict[str, str]:
    return {"tenant": owner.tenant, "workflow": owner.workflow_id}


def signed_scope(token: str) -> str:
    """Unverified: good for giving up early, and never for going ahead."""
    return jwt.decode(token, options={"verify_signature": False})["scope"]


def verify_permit(permit: str, public_keys: Sequence[bytes], owner: Owner, action: Action) -> str:
    """The digest of the scope that the permit signs, if it is for exactly this action."""
    return verify(permit, public_keys, PERMIT_AUDIENCE, naming(owner) | PermitClaims.of(action)._asdict())["scope"]


def verify(token: str, public_keys: Sequence[bytes], audience: str, expected: dict[str, str]) -> dict[str, Any]:
    for key in map(Ed25519PublicKey.from_public_bytes, public_keys):
        try:
            claims = jwt.decode(
                token, key, ["EdDSA"], {"require": ["exp", "scope"], "strict_aud": True}, audience=audience
            )
        except jwt.InvalidSignatureError:
            continue
        except jwt.ExpiredSignatureError:
            raise TokenError("The token has expired. Submit a new workflow.") from None
        except jwt.InvalidTokenError as error:
            raise TokenError(f"The token is not valid: {error}.") from None
        for name, value in expected.items():
            if claims.get(name) != value:
                raise TokenError(f"The token was issued for another {'action' if name == 'jti' else name}.")
        return claims
    raise UnknownSigner("The token's key is unknown, or has been revoked. Submit a new workflow.")
