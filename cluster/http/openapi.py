"""What /openapi.json says beyond the routes' own docstrings: the groups of routes, and the routes that are vLLM's."""

from typing import Any

from fastapi import FastAPI

from memplane.cluster.serving.model_call import ReplyField
from memplane.cluster.serving.request_fields import Options
from memplane.engine.protocols.paths import CHAT_PATH, COMPLETIONS_PATH, COUNT_PATH, MESSAGES_PATH, RESPONSES_PATH

TAGS = {
    "models": "The OpenAI and Anthropic protocols. They take the fields that `vllm serve` takes, and `memplane`.",
    "responses": "The stored responses and conversations of OpenAI's Responses API.",
    "requests": "Records of recent model requests: where their time went, and what they reused.",
    "sessions": "Conversations that the server keeps. A turn is a model request that names its session.",
    "memory": "Capsules, which are the versioned notes, documents and summaries that prompts can recall.",
    "workflows": "Tasks whose tool calls, known as actions, must fit a template and the policy.",
    "approvals": "The actions that need a person, the decisions on them, and the audit log.",
    "cluster": "Health, state and administration.",
}
_VLLM_ROUTES = {
    CHAT_PATH: (
        "Create a chat completion, in OpenAI's protocol.\n\n"
        "Needs the role `use`. Streaming, tools and structured output work as in `vllm serve`. The reply's `memplane` "
        "field says what was reused. A stream's status is sent with its first token, so a refusal has its own status "
        "there too. A disconnect aborts the request."
    ),
    COMPLETIONS_PATH: "Complete a prompt of text or token ids, in OpenAI's protocol.\n\nNeeds the role `use`.",
    RESPONSES_PATH: (
        "Create a response, in OpenAI's Responses protocol.\n\n"
        'Needs the role `use`. The response is stored unless you send `"store": false`. Continue from it with '
        "`previous_response_id`, an `item_reference` or a `conversation`."
    ),
    MESSAGES_PATH: (
        "Create a message, in Anthropic's protocol.\n\n"
        "Needs the role `use`. Errors take Anthropic's shape. `max_tokens` may pass the model's context, and the "
        "reply then ends where the context does."
    ),
    COUNT_PATH: (
        "Count the prompt tokens of a request in Anthropic's protocol.\n\n"
        "Needs the role `use`. The count includes what the `memplane` field adds. A session stays as it is."
    ),
    "/tokenize": (
        "Turn a prompt or chat messages into token ids, as `vllm serve` does.\n\n"
        "Needs the role `use`. It refuses the `memplane` field."
    ),
    "/detokenize": "Turn token ids into text, as `vllm serve` does.\n\nNeeds the role `use`.",
}


def describe_with_vllm(app: FastAPI, vllm_app: FastAPI) -> None:
    """On first use, since vLLM takes seconds to describe its routes."""
    describe_own = app.openapi

    def describe() -> dict[str, Any]:
        if not app.openapi_schema:
            add_vllm_routes(describe_own(), vllm_app.openapi())
        assert app.openapi_schema
        return app.openapi_schema

    app.openapi = describe  # type: ignore[method-assign]


def add_vllm_routes(schema: dict[str, Any], vllm_schema: dict[str, Any] | None) -> None:
    """Changes `schema`. With vLLM's own, the routes get their bodies too."""
    paths = {}
    for path, description in _VLLM_ROUTES.items():
        theirs = vllm_schema["paths"][path]["post"] if vllm_schema else {}
        paths[path] = {"post": theirs | {"tags": ["models"], "description": description}}
    schema["paths"] = paths | schema["paths"]
    if not vllm_schema:
        return
    schemas = vllm_schema["components"]["schemas"] | schema["components"]["schemas"]
    schema["components"]["schemas"] = schemas
    for kind, suffix in ((Options, "Request"), (ReplyField, "Response")):
        field = kind.model_json_schema(
            ref_template="#/components/schemas/{model}", mode="validation" if kind is Options else "serialization"
        )
        schemas |= field.pop("$defs", {})
        for protocol in ("ChatCompletion", "Completion", "Responses", "AnthropicMessages"):
            schemas.get(protocol + suffix, {}).get("properties", {})["memplane"] = field
