"""The names by which Ray knows our actors."""

NAMESPACE = "memplane"
SHARD_PREFIX = "shard-"
"""Its node's id follows."""
