"""Renders chats to tokens as a model's own routes would, for prompts that the ingress edits or prefills itself."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import jinja2
from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMError
from vllm.inputs import tokens_input
from vllm.sampling_params import SamplingParams

from memplane.engine.channel.messages import Generation
from memplane.engine.protocols.app import Protocols
from memplane.engine.protocols.translator import Translator


class Prompter:
    def __init__(self, protocols: Protocols) -> None:
        self._protocols = protocols
        self._state = protocols.app.state
        self.translator = Translator(protocols)
        self.tokenizer = protocols.tokenizer
        self.parses_reasoning = bool(self._state.args.structured_outputs_config.reasoning_parser)

    @property
    def max_tokens(self) -> int:
        return self._protocols.max_tokens

    async def render(self, fields: Mapping[str, Any], messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """However long they are. `fields` are the request's others. Raises ValueError."""
        if not messages:
            return []
        try:
            request = ChatCompletionRequest.model_validate({**fields, "messages": deepcopy(list(messages))})
            limits = request.build_tok_params(self._state.online_renderer.model_config)
            result = await self._state.online_renderer.render_chat(
                request, tok_params=replace(limits, max_total_tokens=None)
            )
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(f"{'.'.join(map(str, problem['loc'][:2]))}: {problem['msg']}") from None
        except (VLLMError, jinja2.TemplateError, TypeError) as error:
            raise ValueError(str(error)) from None
        if not isinstance(result, tuple):
            raise ValueError(result.error.message)
        return result[1][0]["prompt_token_ids"]

    def adapter(self, model: str) -> Any:
        return self._state.openai_serving_models.lora_requests.get(model)

    def prefill(self, model: str, tokens: Sequence[int], salt: str | None) -> Generation:
        prompt = tokens_input(list(tokens), cache_salt=salt)
        params = SamplingParams(max_tokens=1, detokenize=False)
        return Generation(prompt, params, {"lora_request": self.adapter(model)})

    @cached_property
    def delimiters(self) -> frozenset[int]:
        """The tokens with which a chat template parts its messages. No other token spans one."""
        added: dict[str, int] = getattr(self.tokenizer, "get_added_vocab", dict)()
        return frozenset(
            [*self.tokenizer.all_special_ids, *(token for text, token in added.items() if re.match(r"[<\[]", text))]
        )

    def vocabulary(self) -> list[str]:
        """Each token's text. It blocks."""
        return [self.tokenizer.decode([token], skip_special_tokens=False) for token in range(len(self.tokenizer))]
