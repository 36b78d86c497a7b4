"""What a request reused, in words."""

from collections.abc import Mapping

SOURCES = {
    "engine": "the replica's own cache",
    "dram": "the pool's memory",
    "disk": "the pool's disk",
    "remote": "another node",
    "shared": "the shared tier",
}


def describe_reuse(reused: Mapping[str, int], prompt_tokens: int) -> str:
    """Such as "reused 64 of 80 prompt tokens, from the pool's memory"."""
    found = {SOURCES[source]: count for source, count in reused.items() if count}
    words = f"reused {sum(found.values())} of {prompt_tokens} prompt tokens"
    if len(found) > 1:
        return f"{words}: " + ", ".join(f"{count} from {source}" for source, count in found.items())
    return words + "".join(f", from {source}" for source in found)
