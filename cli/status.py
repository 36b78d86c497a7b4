"""`memplane status`."""

from pydantic import ByteSize

from memplane.cli.api import Api
from memplane.cli.output import print_table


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


def _size(num_bytes: int) -> str:
    return ByteSize(num_bytes).human_readable(separator=" ")
