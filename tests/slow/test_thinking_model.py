"""A tiny random model whose template opens every reply with thoughts, on a real engine with no parser named."""

import json

import chat_formats as forms
import pytest
from local_cluster import LocalCluster
from tiny_models import save_tiny_model

pytestmark = pytest.mark.slow
QUESTION = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 12}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}


def test_a_client_gets_thoughts_apart_and_the_clusters_own_calls_get_an_answer_at_once(tmp_path, cpu_environment):
    model = forms.teach_to_think(
        save_tiny_model(tmp_path / "model"), forms.Format("llama", forms.JSON_CALL, forms.OPEN)
    )
    args = {"dtype": "float32", "max_model_len": 512, "kv_cache_memory_bytes": 32 << 20}
    config = {"models": [{"name": str(model), "alias": "tiny", "engine_args": args}], "pool": {"dram": "64MiB"}}
    with LocalCluster(tmp_path, config) as cluster:
        tools = [{"type": "function", "function": {"name": "look_up"}}]
        reply = cluster.http.post("/v1/chat/completions", json=QUESTION | {"tools": tools}).raise_for_status().json()
        assert reply["choices"][0]["message"]["reasoning"] and not reply["choices"][0]["message"]["content"]

        reply = cluster.run(cluster.ingress.chat("default", QUESTION | {"response_format": SCHEMA}))
        assert json.loads(reply["choices"][0]["message"]["content"]) in ("yes", "no")

        body = {"prompt": "Hello", "max_tokens": 8, "structured_outputs": {"choice": ["yes", "no"]}}
        assert cluster.http.post("/v1/completions", json=body).json()["choices"][0]["text"] in ("yes", "no")
