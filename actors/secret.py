"""The secret with which the cluster's processes prove themselves to each other."""

import secrets

from ray.experimental import internal_kv

_KEY = b"secret"
_NAMESPACE = "memplane"


def cluster_secret() -> bytes:
    """The first to ask makes it. It lies in Ray's own store, so only those who may use Ray can read it."""
    internal_kv._internal_kv_put(_KEY, secrets.token_bytes(32), overwrite=False, namespace=_NAMESPACE)
    return internal_kv._internal_kv_get(_KEY, namespace=_NAMESPACE)
