"""One shard reads another's chunks, where UCX may use only verbs."""

import os
import sys

from peer_shards import Peers, PeerShard
from stepped_pool import chain
from waiting import until

from memplane.kvpool.transfer import client as borrower

borrower.ASK_DEADLINE_S = borrower.STALL_S = 50  # The machine is emulated.
peers, keys = Peers(), chain("a", 150)
holder = peers.nodes["holder"] = PeerShard(peers)
reader = PeerShard(peers)
holder.store(keys)
assert reader.live.describe()["transport"] == "untried"
assert reader.load(keys, ["holder"]) == len(keys)
until(lambda: reader.live.describe()["transport"] != "untried")
print(status := reader.live.describe())
assert status["transport"] == "rdma"
holder = peers.nodes["holder"] = PeerShard(peers)  # As after a restart.
holder.store(keys := chain("b", 20))
assert reader.load(keys, ["holder"]) == len(keys)
reader.live.close()
holder.live.close()
sys.stdout.flush()
os._exit(0)  # With verbs loaded, the libraries' exit handlers crash. A shard is ended by Ray, and never runs them.
