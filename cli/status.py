"""`memplane status`."""

from typing import Any

from pydantic import ByteSize

from memplane.cli.api import Api
from memplane.cli.output import print_table, printable


def show_status() -> None:
    cluster = Api.from_environment().call("/v1/cluster")
    print_table(
        ("Replica", "Model", "Node", "Running", "Pooled"),
        [
            (
                r["id"],
                r["model"],
                r["node"][:8],
                r["running"],
                f"no: {r['why_not_pooled']}" if r["why_not_pooled"] else "yes",
            )
            for r in cluster["replicas"]
        ],
    )
    print("" if cluster["pool"]["enabled"] else "\nThe pool is out of the path. `memplane cache on` puts it back.\n")
    print_table(
        ("Shard on node", "Transport", "Tier", "Chunks", "Used", "Capacity", "Faults"),
        [
            (
                shard["node"][:8],
                shard["transport"],
                tier["name"],
                tier["chunks"],
                _size(tier["bytes"]),
                _size(tier["capacity"]),
                sum(tier.get(name, 0) for name in ("failed_reads", "failed_writes", "stalls"))
                + (shard.get("remote", {}).get("failed_reads", 0) if tier["name"] == "dram" else 0),
            )
            for shard in cluster["shards"]
            for tier in shard["tiers"]
        ],
    )
    if views := {shard["node"][:8]: shard["shared"] for shard in cluster["shards"] if "shared" in shard}:
        _show_shared(views)


def _show_shared(views: dict[str, Any]) -> None:
    """Each node has its own view of the one tier."""
    fullest = max(views.values(), key=lambda view: view["bytes"])
    used = f"{fullest['chunks']} chunks, {_size(fullest['bytes'])} of {_size(fullest['capacity'])}"
    print(printable(f"\nThe shared tier at {fullest['url']}: {used}\n"))
    print_table(
        ("Node", "Read", "Written", "Faults", "State"),
        [
            (
                node,
                _size(view["bytes_read"]),
                _size(view["bytes_written"]),
                view["failed_reads"] + view["failed_writes"],
                view["fault"] or ("up" if view["up"] else "waiting for the upkeep"),
            )
            for node, view in views.items()
        ],
    )


def _size(num_bytes: int) -> str:
    return ByteSize(num_bytes).human_readable(separator=" ")
