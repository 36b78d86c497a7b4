"""The channel between an ingress and its replicas, when either end misbehaves."""

import json
import socket

from live_cluster import new_tokens
from prometheus_client.parser import text_string_to_metric_families
from waiting import until

from memplane.wire import frames

LONG = {"model": "small", "prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}


def vllm_total(cluster, name, **labels):
    families = text_string_to_metric_families(cluster.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"]
    assert all(sample.labels["replica"] in cluster.replica_servers for sample in samples)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_a_message_that_is_too_large_costs_only_its_own_request(cluster, monkeypatch):
    replica = {"memplane": {"replica": cluster.replicas("tiny")[0]["id"]}, "model": "tiny"}
    with cluster.http.stream("POST", "/v1/completions", json=LONG | replica | {"stream": True}) as bystander:
        next(lines := bystander.iter_lines())
        monkeypatch.setattr(frames, "MAX_FRAME_BYTES", 4000)
        for body in ({"prompt": new_tokens(1900)}, {"prompt": new_tokens(200), "prompt_logprobs": 20}):
            reply = cluster.http.post("/v1/completions", json=body | replica | {"max_tokens": 1})
            assert reply.status_code == 413 and "over the limit" in reply.text
        assert all('"error"' not in next(lines) for _ in range(20))


def test_a_client_that_stops_reading_holds_up_nobody_and_later_gets_every_token(cluster):
    body = json.dumps(LONG | {"model": "tiny", "max_tokens": 200, "stream": True, "logprobs": 20})
    head = "POST /v1/completions HTTP/1.0\r\nx-api-key: acme-app\r\ncontent-type: application/json\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", cluster.http.base_url.port))
        connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
        received = connection.recv(1)
        assert len(cluster.complete(cluster.replicas("tiny")[0], new_tokens(10))[0]) == 6
        until(lambda: not cluster.replicas("tiny")[0]["running"])
        received += b"".join(iter(lambda: connection.recv(1 << 16), b""))
    assert b'"completion_tokens":200' in received and b"data: [DONE]" in received


def test_a_caller_without_the_secret_is_told_nothing_by_a_replica(cluster):
    address = cluster.servers[cluster.replicas("tiny")[0]["id"]].address
    with socket.create_connection(address[:2], timeout=30) as connection:
        connection.sendall(
            bytes(frames.NONCE_BYTES + frames.PROOF_BYTES) + frames.pack(b"\x94\x00\x01\xa8describe\x90")
        )
        assert len(b"".join(iter(lambda: connection.recv(1 << 16), b""))) <= frames.NONCE_BYTES


def test_vllms_own_metrics_count_tokens_and_a_stop_string_that_only_the_ingress_saw(cluster):
    # In one process, vLLM keeps the metrics of only the last engine to start, and each replica gives those.
    def counts():
        labels = {"model_name": "windowed", "replica": cluster.replicas("windowed")[0]["id"]}
        return [
            vllm_total(cluster, "generation_tokens_total", **labels),
            vllm_total(cluster, "request_success_total", finished_reason="stop", **labels),
        ]

    tokens, stops = counts()
    cluster.complete(cluster.replicas("windowed")[0], new_tokens(10), 5)
    assert counts() == [tokens + 5, stops]
    body = LONG | {"model": "windowed", "stop": ["e"], "n": 2}
    reply = cluster.http.post("/v1/completions", json=body).json()
    assert [choice["finish_reason"] for choice in reply["choices"]] == ["stop", "stop"]
    until(lambda: counts()[1] == stops + 2)
    assert cluster.replicas("windowed")[0]["running"] == 0


def test_an_image_crosses_the_channel_whole():
    import torch
    from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange
    from vllm.sampling_params import SamplingParams

    from memplane.engine.channel.codec import decode_request, encode_request
    from memplane.engine.channel.messages import Generation

    pixels = torch.rand(1, 3, 64, 64)
    items = MultiModalKwargsItems.from_hf_inputs({"pixels": pixels}, {"pixels": MultiModalFieldConfig.batched("image")})
    prompt = {"type": "multimodal", "prompt": "The text", "prompt_token_ids": [1, 2, 3], "mm_kwargs": items}
    prompt |= {"mm_hashes": {"image": ["cat"]}, "mm_placeholders": {"image": [PlaceholderRange(1, 2)]}}
    sent = Generation(prompt, SamplingParams(seed=7), {"priority": 3})
    packed = encode_request(sent)
    assert b"The text" not in packed
    got = decode_request(packed)
    assert torch.equal(got.prompt["mm_kwargs"]["image"][0]["pixels"].data, pixels[0])
    assert (got.media, got.tokens, got.sampling_params.seed, got.arguments) == (
        sent.media,
        [1, 2, 3],
        7,
        sent.arguments,
    )
