"""Adds the model routes to /openapi.json."""

from collections.abc import Collection
from typing import Any

from fastapi import FastAPI

from memplane.cluster.serving.model_call import ReplyField
from memplane.cluster.serving.request_fields import Options


def document_model_routes(app: FastAPI, vllm_app: FastAPI, paths: Collection[str]) -> None:
    """Add vLLM's own description of its routes, on first use, since that takes seconds."""
    describe_own = app.openapi

    def describe() -> dict[str, Any]:
        if not app.openapi_schema:
            ours, theirs = describe_own(), vllm_app.openapi()
            ours["paths"] |= {path: theirs["paths"][path] for path in paths}
            schemas = ours["components"]["schemas"] = theirs["components"]["schemas"] | ours["components"]["schemas"]
            for kind, suffix in ((Options, "Request"), (ReplyField, "Response")):
                field = kind.model_json_schema(
                    ref_template="#/components/schemas/{model}",
                    mode="validation" if kind is Options else "serialization",
                )
                schemas |= field.pop("$defs", {})
                for protocol in ("ChatCompletion", "Completion", "Responses", "AnthropicMessages"):
                    schemas.get(protocol + suffix, {}).get("properties", {})["memplane"] = field
        assert app.openapi_schema
        return app.openapi_schema

    app.openapi = describe  # type: ignore[method-assign]
