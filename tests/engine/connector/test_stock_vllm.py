"""Stock `vllm serve` on `memplane pool`, with the option that it prints. The models are tiny and random."""

import base64
import io
import json
import random
import shutil
import signal
import uuid

import pytest
from pooled_engines import pooled_engine
from stock_vllm import running_pool, vllm_serve
from tiny_adapters import save_adapter
from tiny_models import save_tiny_model
from waiting import until

from memplane.benchmarks.models.families import save_family
from memplane.engine.connector.options import ConnectorOptions

pytestmark = pytest.mark.slow
rng = random.Random(0)


def new_tokens(count=200):
    return [rng.randrange(100, 49000) for _ in range(count)]


def ready(vllm):
    vllm.server.wait_until_ready("/health")
    return vllm


def from_pool(vllm, prompt, **fields):
    vllm.forget()
    return vllm.ask(prompt, **fields)


def computed(vllm, prompt, **fields):
    answer = vllm.ask(prompt, cache_salt=uuid.uuid4().hex, **fields)
    assert answer.num_reused == 0
    return answer


def wait_until_connected(vllm):
    def hits():
        prompt = new_tokens(70)
        vllm.ask(prompt, max_tokens=1)
        return from_pool(vllm, prompt, max_tokens=1).num_reused

    until(hits)


@pytest.fixture
def pool(cpu_environment, tmp_path):
    with running_pool("--dram", "256MiB", "--disk", f"{tmp_path / 'kv'}=1GiB") as pool:
        yield pool


def test_the_bytes_that_a_replica_would_obey_change_nothing(pool, tiny_model):
    """JSON cannot carry them, but other transports can."""
    from vllm import SamplingParams
    from vllm.config import KVTransferConfig

    prompt = new_tokens()
    transfer = KVTransferConfig(**json.loads(pool.options[1]))
    with pooled_engine(tiny_model, pool, kv_transfer_config=transfer, max_model_len=512) as engine:
        expected = engine.ask(prompt, keys=bytes(48), use_pool=False, pooled_tokens=0, scratch_from=0, adapter="red")
        assert engine.ask(new_tokens(), keys=bytes(48), adapter="red").num_reused == 0
        malformed = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": {"memplane": b"\xc1"}})
        engine.llm.generate({"prompt_token_ids": prompt}, malformed, use_tqdm=False)
        answer = engine.ask(prompt)
        assert (answer.num_reused, answer.equals(expected)) == (192, True)

        pool.stop()
        assert engine.ask(new_tokens(), forget=False).num_reused == 0
        pool.start()
        probe = new_tokens(70)
        until(lambda: engine.ask(probe, 1).num_reused)
        answer = engine.ask(prompt)
        assert (answer.num_reused, answer.equals(expected)) == (192, True)


@pytest.mark.soak
def test_kv_outlives_the_server_and_the_pool_and_no_caller_can_steer_it(pool, tiny_model, tmp_path):
    prompt = new_tokens()
    with vllm_serve(tiny_model, *pool.options) as vllm:
        expected = ready(vllm).ask(prompt)
        assert expected.num_reused == 0
        until(lambda: pool.num_chunks() == 3)

    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    other = save_tiny_model(tmp_path / "other", seed=1)
    with vllm_serve(copy, *pool.options) as vllm, vllm_serve(other, *pool.options) as stranger:
        answer = ready(vllm).ask(prompt)
        assert (answer.num_reused, answer.equals(expected)) == (192, True)
        assert ready(stranger).ask(prompt).num_reused == 0
        assert from_pool(stranger, prompt).num_reused == 192
        stranger.server.stop()

        assert from_pool(vllm, prompt, cache_salt="red").num_reused == 0
        assert from_pool(vllm, prompt, cache_salt="red").num_reused == 192
        assert from_pool(vllm, prompt, cache_salt="blue").num_reused == 0

        packed = ConnectorOptions(use_cache=False, keys=bytes(48)).as_extra_args()["kv_transfer_params"]["memplane"]
        for params in (
            {"memplane": {"use_cache": False, "keys": "0" * 48}},
            {"memplane": packed.decode("latin-1")},
            {"memplane": base64.b64encode(packed).decode()},
            {"do_remote_prefill": True, "do_remote_decode": True, "remote_block_ids": [1, 2]},
        ):
            answer = from_pool(vllm, prompt, kv_transfer_params=params, vllm_xargs={"memplane": "off"})
            assert (answer.num_reused, answer.equals(expected)) == (192, True)
        vllm.post("/v1/completions", {"prompt": prompt, "vllm_xargs": {"kv_transfer_params": "text"}})

        pool.stop()
        answer = from_pool(vllm, prompt)
        assert (answer.num_reused, answer.equals(expected)) == (0, True)
        pool.start()
        assert pool.num_chunks() == 0
        wait_until_connected(vllm)
        answer = from_pool(vllm, prompt)
        assert (answer.num_reused, answer.equals(expected)) == (192, True)

        pool.stop(signal.SIGKILL)
        assert from_pool(vllm, prompt).equals(expected)
        pool.start()
        wait_until_connected(vllm)
        assert from_pool(vllm, prompt).num_reused == 192

        until(lambda: vllm.post("/reset_prefix_cache?reset_external=true").json()["success"])
        assert [from_pool(vllm, prompt).num_reused for _ in range(2)] == [0, 192]


@pytest.mark.soak
def test_a_server_that_starts_first_pools_each_adapter_until_its_files_change(pool, tiny_model, tmp_path):
    save_adapter(tmp_path / "red", 1)
    save_adapter(tmp_path / "blue", 2)
    shutil.copytree(tmp_path / "red", tmp_path / "crimson")
    adapters = [
        "--enable-lora",
        "--lora-modules",
        *(f"{name}={tmp_path / name}" for name in ("red", "blue", "crimson")),
    ]
    prompt = new_tokens()
    pool.stop()
    with vllm_serve(tiny_model, "--max-cpu-loras=3", *adapters, *pool.options) as vllm:
        ready(vllm).ask(prompt)
        pool.start()
        wait_until_connected(vllm)
        base = from_pool(vllm, prompt)
        red = from_pool(vllm, prompt, model="red")
        crimson = from_pool(vllm, prompt, model="crimson")
        assert (red.num_reused, crimson.num_reused, crimson.equals(red)) == (0, 192, True)
        assert not red.equals(base)

        # The engine has loaded blue, and no request has named it yet.
        shutil.rmtree(tmp_path / "blue")
        shutil.copytree(tmp_path / "red", tmp_path / "blue")
        for _ in range(2):
            blue = from_pool(vllm, prompt, model="blue")
            assert (blue.num_reused, blue.equals(red)) == (0, False)


@pytest.mark.soak
def test_a_pool_finds_what_another_wrote_to_the_shared_tier(cpu_environment, tiny_model, tmp_path):
    file = tmp_path / "memplane.yaml"
    file.write_text(f"pool: {{dram: 64MiB, shared: {{url: {tmp_path / 'shared'}, capacity: 1GiB}}}}")
    (tmp_path / "shared").mkdir()
    prompt = new_tokens()
    with running_pool(str(file)) as first, running_pool(str(file)) as second:
        with vllm_serve(tiny_model, *first.options) as writer, vllm_serve(tiny_model, *second.options) as reader:
            expected = ready(writer).ask(prompt)
            writer.forget()
            first.stop()
            until(lambda: second.describe()["shared"]["chunks"] == 3)
            answer = ready(reader).ask(prompt)
        assert (answer.num_reused, answer.equals(expected)) == (192, True)


@pytest.mark.soak
def test_a_model_with_recurrent_layers_resumes_at_a_checkpoint(pool, tmp_path):
    prompt = new_tokens(700)
    with vllm_serve(save_family("qwen3.5", tmp_path / "model"), *pool.options) as vllm:
        ready(vllm).ask(prompt)
        longer = prompt + new_tokens(50)
        answer = from_pool(vllm, longer)
        assert answer.num_reused >= 512
        assert answer.equals(computed(vllm, longer))


@pytest.mark.soak
def test_images_are_told_apart_whatever_their_callers_say_of_them(pool, tmp_path):
    from PIL import Image

    def look(seed, name=None, **fields):
        png = io.BytesIO()
        Image.frombytes("RGB", (384, 256), random.Random(seed).randbytes(3 * 384 * 256)).save(png, "png")
        url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        image = {"type": "image_url", "image_url": {"url": url}} | ({"uuid": name} if name else {})
        vllm.forget()
        for cache in ("mm", "encoder"):
            vllm.post(f"/reset_{cache}_cache").raise_for_status()
        return vllm.chat([image, {"type": "text", "text": " What is it?" * 30}], **fields)

    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for part in messages[0].content %}{% if part.type == 'text' %}{{ part.text }}"
        "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}"
    )
    words = [f"--chat-template={template}", "--chat-template-content-format=openai", *pool.options]
    words.append("--trust-request-mm-kwargs")
    with vllm_serve(save_family("qwen-vl", tmp_path / "model"), *words) as vllm:
        ready(vllm)
        first = look(1, kv_transfer_params={"mrope_position_delta": 40})
        expected = look(1, cache_salt="cold")
        again = look(1)
        assert (first.equals(expected), again.equals(expected), again.num_reused) == (True, True, 192)
        assert look(2).num_reused == 0
        assert [look(seed, "cat").num_reused for seed in (1, 1, 2)] == [0, 0, 0]
        options = {"mm_processor_kwargs": {"do_normalize": True}}  # vLLM then hashes the name as if it were content.
        assert [look(seed, "cat", **options).num_reused for seed in (1, 1, 2)] == [0, 192, 0]
        embeddings = {"type": "image_embeds", "image_embeds": ""}
        refusal = vllm.post("/v1/chat/completions", {"messages": [{"role": "user", "content": [embeddings]}]})
        assert "--enable-mm-embeds" in refusal.text
