"""The secret with which the cluster's processes prove themselves to each other."""

import secrets

from ray.experimental import internal_kv

from memplane.actors.names import NAMESPACE

_KEY = b"secret"


def cluster_secret() -> bytes:
    """The first to ask makes it. It lies in Ray's own store, so only those who may use Ray can read it."""
    internal_kv._internal_kv_put(_KEY, secrets.token_bytes(32), overwrite=False, namespace=NAMESPACE)
    return internal_kv._internal_kv_get(_KEY, namespace=NAMESPACE)
