import dataclasses

import openai
import pytest
from waiting import until


def test_the_ingress_follows_a_context_that_an_engine_has_fitted_to_its_memory(cluster, gpt, monkeypatch):
    """The replica only says so: on a CPU, nothing is fitted unasked."""
    (server,) = (each for each in cluster.replica_servers.values() if each.model.alias == ["windowed"])
    assert server.info.max_tokens == 2048
    monkeypatch.setattr("memplane.cluster.routing.fleet.IDLE_HEARTBEAT_S", 0.1)

    def until_context_is(length):
        members = cluster.peers.replicas[2]
        running = members.running
        cluster.call(members.update, {})  # What a replica says of itself is read as it joins.
        cluster.call(members.update, running)
        until(cluster.ingress._models[2].router.answering)
        until(lambda: gpt.models.retrieve("windowed").max_model_len == length, 30)

    with monkeypatch.context() as patch:
        patch.setattr(server, "info", dataclasses.replace(server.info, max_tokens=100))
        until_context_is(100)
        with pytest.raises(openai.BadRequestError, match="100 tokens"):
            gpt.completions.create(model="windowed", prompt=[5] * 200, max_tokens=1)
    until_context_is(2048)
