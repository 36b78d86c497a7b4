"""The other processes of a cluster, as an ingress or the upkeep finds them. Nothing here says who runs them."""

from typing import NamedTuple

from memplane.kvpool.client import Shards
from memplane.wire.members import Members


class Peers(NamedTuple):
    replicas: list[Members]
    """For each model, in the configuration's order."""
    shards: Shards
    ingresses: Members
    upkeep: Members
