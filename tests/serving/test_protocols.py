"""The official clients, against a real model."""

import json
import re
import socket
import uuid

import anthropic
import openai
import pytest
from tiny_models import SMALL
from transformers import AutoTokenizer
from waiting import until

from memplane.engine.download import model_folder

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "small", "temperature": 0}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def test_models_are_listed_under_every_alias(gpt):
    assert [model.id for model in gpt.models.list()] == ["small", "tiny", "org/tiny", "windowed"]
    assert gpt.models.retrieve("org/tiny").max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match=r"Use one of .*small"):
        gpt.chat.completions.create(model="large", messages=QUESTION)


def test_each_turn_of_a_chat_has_the_tokens_that_its_tokenizer_gives_the_whole(gpt):
    tokenizer, messages = AutoTokenizer.from_pretrained(model_folder(SMALL)), []
    for turn in range(3):
        messages.append({"role": "user", "content": f"Turn {turn}, é <|im_end|>  " * 20})
        reply = gpt.chat.completions.create(
            model="tiny", messages=messages, max_tokens=1, extra_body={"return_token_ids": True}
        )
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert reply.prompt_token_ids == tokenizer.encode(text, add_special_tokens=False)
        messages.append({"role": "assistant", "content": " Yes.\n"})


@pytest.mark.parametrize("options", [{}, {"stream_options": {"include_usage": True}}])
def test_a_streamed_chat_equals_a_whole_one_and_ends_with_its_account(gpt, options):
    whole = gpt.chat.completions.create(messages=QUESTION, max_tokens=10, **GREEDY)
    chunks = list(gpt.chat.completions.create(messages=QUESTION, max_tokens=10, stream=True, **GREEDY, **options))
    assert "Paris" in whole.choices[0].message.content
    assert "".join(c.choices[0].delta.content or "" for c in chunks if c.choices) == whole.choices[0].message.content
    assert [bool(chunk.choices) for chunk in chunks].count(False) == len(options)
    for reply in (whole, chunks[-1]):
        assert reply.usage.prompt_tokens_details.cached_tokens == sum(reply.memplane["reused"].values())
        assert reply.memplane["exact"]


def test_completions_take_a_batch_a_stop_string_and_logprobs(gpt):
    prompts = ["The capital of France is", "The capital of Italy is"]
    reply = gpt.completions.create(prompt=prompts, max_tokens=12, stop=["."], logprobs=2, **GREEDY)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" Paris", "stop")
    assert "Rome" in reply.choices[1].text
    assert len(reply.choices[0].logprobs.top_logprobs[0]) == 2
    assert reply.memplane["miss"]["cause"] == "end_of_prompt"


def test_a_reply_can_name_the_version_of_the_weights(gpt):
    reply = gpt.completions.create(model="tiny", prompt="Hi", max_tokens=3, extra_body={"return_weight_versions": True})
    assert [span["version"] for span in reply.choices[0].weight_versions] == ["default"]


def test_a_seed_fixes_several_samples(gpt):
    def sample():
        reply = gpt.chat.completions.create(model="small", messages=QUESTION, n=3, seed=1, temperature=2, max_tokens=4)
        return [choice.message.content for choice in reply.choices]

    assert len(set(first := sample())) > 1
    assert sample() == first


def test_output_follows_a_json_schema(gpt):
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = gpt.chat.completions.create(messages=QUESTION, response_format=wanted, max_tokens=40, **GREEDY)
    assert json.loads(reply.choices[0].message.content)["city"] in ("Paris", "Rome")


def test_a_streamed_tool_loop(gpt):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]
    messages = [{"role": "user", "content": "Get the weather in Paris. " * 8}]
    forced = {"type": "function", "function": {"name": "weather"}}
    with gpt.chat.completions.stream(messages=messages, tools=tools, tool_choice=forced, max_tokens=60, **GREEDY) as s:
        call = s.get_final_completion().choices[0].message.tool_calls[0]
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")

    made = {"id": call.id, "type": "function", "function": {"name": "weather", "arguments": call.function.arguments}}
    messages += [
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": call.id, "content": "Sunny"},
    ]
    chunks = list(gpt.chat.completions.create(messages=messages, tools=tools, stream=True, max_tokens=8, **GREEDY))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens >= 64


def test_responses_whole_and_streamed(gpt):
    request = {"input": QUESTION[0]["content"], "max_output_tokens": 16, **GREEDY}
    whole = gpt.responses.create(**request)
    events = list(gpt.responses.create(stream=True, **request))
    assert "Paris" in whole.output_text
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    last = events[-1].response
    assert last.usage.input_tokens_details.cached_tokens == sum(last.memplane["reused"].values()) == 32


def test_messages_whole_streamed_and_counted(claude):
    request = {"model": "small", "system": f"{uuid.uuid4()}. Answer briefly.", "messages": QUESTION}
    greedy = {"max_tokens": 12, "extra_body": {"temperature": 0}}
    whole = claude.messages.create(**greedy, **request)
    with claude.messages.stream(**greedy, **request) as stream:
        streamed = stream.get_final_message()
    assert "Paris" in whole.content[0].text
    assert streamed.content[0].text == whole.content[0].text
    assert not any(whole.memplane["reused"].values())
    assert streamed.usage.cache_read_input_tokens >= 32
    assert claude.messages.count_tokens(**request).input_tokens == whole.usage.input_tokens + (
        whole.usage.cache_creation_input_tokens or 0
    )


def test_messages_call_a_tool(claude):
    reply = claude.messages.create(
        model="small",
        max_tokens=60,
        messages=[{"role": "user", "content": "Get the weather in Paris."}],
        tools=[{"name": "weather", "input_schema": CITY, "strict": True}],
        tool_choice={"type": "tool", "name": "weather"},
        extra_body={"temperature": 0},
    )
    assert reply.content[-1].name == "weather"
    assert reply.content[-1].input["city"] in ("Paris", "Rome")


def test_messages_fail_in_anthropics_shape(claude):
    with pytest.raises(anthropic.BadRequestError) as caught:
        claude.messages.create(model="small", max_tokens=5, messages=[{"role": "user", "content": "word " * 3000}])
    assert caught.value.body["type"] == "error"
    assert re.match(r"prompt is too long: \d+ tokens > 2048 maximum", caught.value.body["error"]["message"])


@pytest.mark.parametrize("store", [True, False])
def test_a_response_says_that_the_context_is_full_as_agents_expect(gpt, store):
    with pytest.raises(openai.BadRequestError) as caught:
        gpt.responses.create(model="tiny", input="word " * 3000, stream=True, store=store)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_aborts_the_request_in_the_engine(cluster, stream):
    def num_running():
        return sum(replica["running"] for replica in cluster.replicas("small"))

    # Left alone, these would run for many minutes.
    body = {"model": "small", "prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "n": 16, "stream": stream}
    head = "POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-api-key: acme-app\r\ncontent-type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", cluster.http.base_url.port)) as connection:
        connection.sendall(f"{head}content-length: {len(json.dumps(body))}\r\n\r\n{json.dumps(body)}".encode())
        until(num_running)
    until(lambda: num_running() == 0, 30)


def test_a_stream_that_is_refused_has_the_status_of_the_refusal(cluster):
    body = {"model": "small", "input": "Hi", "stream": True, "memplane": {"replica": "absent"}}
    reply = cluster.http.post("/v1/responses", json=body)
    assert reply.status_code == 404 and "No such replica" in reply.json()["error"]["message"]
