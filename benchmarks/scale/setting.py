"""The fleet that `bench scale` projects, and stands in for. Each replica ends one request a second."""

from memplane.benchmarks.scale.growth import CHUNK_TOKENS
from memplane.kvpool.events.journal import MAX_KEYS_PER_TIER, RUN_CHUNKS

NUM_REPLICAS = 1000
REPLICAS_PER_NODE = 8
NUM_NODES = NUM_REPLICAS // REPLICAS_PER_NODE
CHUNK_BYTES = CHUNK_TOKENS * 144 << 10  # Qwen3-8B's.
DRAM_CHUNKS = (1 << 40) // CHUNK_BYTES
DISK_CHUNKS = 10**15 // NUM_NODES // CHUNK_BYTES
TOLD_KEYS = tuple(min(count // RUN_CHUNKS, MAX_KEYS_PER_TIER) for count in (DRAM_CHUNKS, DISK_CHUNKS))
"""What each shard tells of its two tiers."""

PROMPT_TOKENS = 32768
NEW_TOKENS = 1024
SYSTEM_TOKENS = 2048  # Every prompt begins with these, so every node holds a part of each.
MESSAGES_PER_REQUEST = 100
STEP_S = 0.02
KEYS_PER_REQUEST = NEW_TOKENS // CHUNK_TOKENS // RUN_CHUNKS + 1
"""They enter each tier, and as many leave. The last is the end of the prefix, which moves."""
