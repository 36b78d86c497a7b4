"""One shard reads another's chunks, where UCX may use only verbs."""

import os
import sys
import tempfile
from pathlib import Path

from peer_shards import PeerShard
from stepped_pool import chain
from waiting import until

from memplane.kvpool.standalone import ListedShards
from memplane.kvpool.transfer import client as transfer_client
from memplane.wire import frames

transfer_client.ASK_DEADLINE_S = transfer_client.STALL_S = frames.HANDSHAKE_S = 50  # The machine is emulated.
peers = ListedShards()
folder = Path(tempfile.mkdtemp())
keys = chain("a", 150)
holder = PeerShard(peers, "holder", folder)
reader = PeerShard(peers, "reader", folder)
holder.store(keys)
assert reader.live.describe()["transport"] == "untried"
assert reader.load(keys, ["holder"]) == len(keys)
until(lambda: reader.live.describe()["transport"] != "untried")
print(status := reader.live.describe())
assert status["transport"] == "rdma"
holder.close()
holder = PeerShard(peers, "holder", folder)  # As after a restart.
holder.store(keys := chain("b", 20))
assert reader.load(keys, ["holder"]) == len(keys)
reader.close()
holder.close()
sys.stdout.flush()
os._exit(0)  # With verbs loaded, the libraries' exit handlers crash. A shard is ended by Ray, and never runs them.
