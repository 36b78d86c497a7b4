"""Faults for the replicas of a LocalCluster's first model, and streams that meet them."""

import json
import struct
from contextlib import contextmanager


def busy_service(cluster):
    services = (service for server in cluster.replica_servers.values() for service in list(server.services))
    return next((service for service in services if service._prompt_ids), None)


@contextmanager
def die_in_mid_frame(cluster, service):
    cluster.call(service._connection._transport.write, struct.pack("<I", 1000) + b"half")
    cluster.call(service._connection.close)
    yield


@contextmanager
def fall_silent(cluster, service):
    cluster.call(service._connection._transport.pause_reading)
    service._connection._write = lambda payload: None
    yield
    cluster.call(service._connection.close)


@contextmanager
def freeze_engine(cluster, service):
    core = service._engine._processes[0]
    core.suspend()
    try:
        yield
    finally:
        core.resume()


@contextmanager
def replace_member(cluster, name, **changes):
    """With no changes, it leaves."""
    members = cluster.peers.replicas[0]
    before = members.running
    others = {each: member for each, member in before.items() if each != name}
    cluster.call(members.update, others | ({name: before[name]._replace(**changes)} if changes else {}))
    try:
        yield
    finally:
        cluster.call(members.update, before)


def drain(cluster, service):
    return replace_member(cluster, service._server.name)


def stream(cluster, body, fault=None, path="/v1/completions", after=5):
    """Its chunks. The fault strikes after so many."""
    with cluster.http.stream("POST", path, json=body | {"stream": True}) as reply:
        chunks = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
        if not fault:
            return list(chunks)
        first = [next(chunks) for _ in range(after)]
        with fault(cluster, busy_service(cluster)):
            return first + list(chunks)


def joined(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    text = "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)
    return text, [token for choice in choices for token in choice.get("token_ids") or ()], choices[-1]["finish_reason"]
