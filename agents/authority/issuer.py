"""The only holder of the private key.

signing-key.pem            the key that signs
retired-keys/TIME.pem      the public half of each earlier one, for as long as its tokens can live
"""

import fcntl
import os
import tempfile
import time
from pathlib import Path
from typing import IO, Protocol

import jwt
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from memplane.agents.authority import tokens
from memplane.agents.authority.tokens import PermitClaims
from memplane.agents.template import MAX_LIFE_S
from memplane.agents.workflow import Owner

KEY_LIFE_S = 30 * 24 * 3600


class StateError(Exception):
    """The state folder cannot be used. The message gives the cause and the fix."""


class StateInUse(StateError):
    pass


class TokenIssuer(Protocol):
    """An Issuer, wherever it runs."""

    async def task_token(self, owner: Owner, scope_digest: str, expires_at: int) -> str: ...
    async def permit(self, task_token: str, owner: Owner, binding: PermitClaims) -> str: ...
    async def public_keys(self) -> list[bytes]: ...
    async def rotate(self, revoke: bool) -> None: ...


def lock_state(folder: Path) -> IO[str]:
    """Held until the file is closed."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "workflows.lock").open("w")
    except OSError as error:
        raise StateError(f"Cannot write to {folder} ({error.strerror}). Set state_dir to a writable folder.") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise StateInUse(f"Another memplane uses {folder}. Stop it, or set another state_dir.") from None
    return lock


class Issuer:
    def __init__(self, state_dir: Path) -> None:
        """Take over the folder, or raise StateError."""
        self._path = state_dir / "signing-key.pem"
        self._retired = state_dir / "retired-keys"
        self._lock = lock_state(state_dir)
        try:
            if not self._path.exists():
                self._replace_key()
            self._load()
        except StateError:
            self.close()
            raise

    def close(self) -> None:
        self._lock.close()

    async def task_token(self, owner: Owner, scope_digest: str, expires_at: int) -> str:
        if time.time() - self._made_s > KEY_LIFE_S:
            await self.rotate(revoke=False)
        return self._sign(tokens.TASK_AUDIENCE, owner, expires_at, scope=scope_digest)

    async def permit(self, task_token: str, owner: Owner, binding: PermitClaims) -> str:
        task = tokens.verify(task_token, self._public_keys, tokens.TASK_AUDIENCE, tokens.naming(owner))
        expiry = min(task["exp"], int(time.time()) + tokens.PERMIT_LIFE_S)
        return self._sign(tokens.PERMIT_AUDIENCE, owner, expiry, scope=task["scope"], **binding._asdict())

    async def public_keys(self) -> list[bytes]:
        """Newest first."""
        return self._public_keys

    async def rotate(self, revoke: bool) -> None:
        """Sign with a new key. With `revoke`, no token that was signed before yields another permit."""
        self._retired.mkdir(exist_ok=True)
        for path in self._retired.glob("*.pem"):
            if revoke or time.time() - path.stat().st_mtime > MAX_LIFE_S:
                path.unlink()
        if not revoke:
            public = self._key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
            _write(self._retired / f"{time.time_ns()}.pem", public)
        self._replace_key()
        self._load()

    def _sign(self, audience: str, owner: Owner, expiry: int, **claims: str) -> str:
        return jwt.encode({"aud": audience, "exp": expiry, **tokens.naming(owner), **claims}, self._key, "EdDSA")

    def _replace_key(self) -> None:
        key = Ed25519PrivateKey.generate()
        _write(self._path, key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))

    def _load(self) -> None:
        path = self._path
        try:
            if not isinstance(key := pem.load_pem_private_key(path.read_bytes(), None), Ed25519PrivateKey):
                raise TypeError
            self._made_s = path.stat().st_mtime
            self._key = key
            self._public_keys = [key.public_key().public_bytes_raw()]
            for path in sorted(self._retired.glob("*.pem"), reverse=True):
                if not isinstance(public := pem.load_pem_public_key(path.read_bytes()), Ed25519PublicKey):
                    raise TypeError
                self._public_keys.append(public.public_bytes_raw())
        except (ValueError, TypeError, OSError):
            raise StateError(f"{path} is not a readable Ed25519 key. Restore it, or delete it.") from None


def _write(path: Path, content: bytes) -> None:
    """Whole or not at all, and for its owner's eyes only."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False, buffering=0) as draft:
        draft.write(content)
        os.fsync(draft.fileno())
    Path(draft.name).replace(path)
