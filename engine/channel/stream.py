"""One prompt's outputs, as they become text in an ingress. A stream outlasts the replicas that work on it."""

import time
import uuid
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

from vllm.exceptions import VLLMError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.engine.parallel_sampling import ParentRequest

from memplane.engine.channel.codec import api_error, is_plain
from memplane.engine.channel.messages import Generation

__all__ = ["OutputProcessor", "Stream", "for_one_token"]  # Only this folder may import vLLM.


def for_one_token(generation: Generation) -> Generation:
    """The same prompt, with the least that an engine can generate."""
    params = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
    return replace(generation, sampling_params=params, shortcut=None)


class Stream:
    """While its reader lags, its outputs are merged into one. Follow with `close`."""

    def __init__(
        self, processor: OutputProcessor, generation: Generation, on_shortcut: Callable[[int], object]
    ) -> None:
        """`on_shortcut` is called with each count of tokens that takes the shortcut."""
        self.prompt_id = uuid.uuid4().hex
        """On its first replica."""
        self.has_begun = False
        self._processor = processor
        self._generation = generation
        self._on_shortcut = on_shortcut
        self._outputs = RequestOutputCollector(generation.sampling_params.output_kind, self.prompt_id)
        self._sequences: dict[str, tuple[SamplingParams, Any]] = {}  # With the state of each.
        self._interruption: Exception | None = None
        self._is_awaited = False

    @property
    def is_running(self) -> bool:
        return self.prompt_id in self._processor.external_req_ids

    @property
    def num_tokens(self) -> int:
        """Generated so far, in all its sequences."""
        return sum(state.detokenizer.num_output_tokens() for _, state in self._sequences.values())

    def begin(self) -> None:
        """Make a place for each of its sequences, under the ids that vLLM gives them in its first replica."""
        self.has_begun = True
        prompt = self._generation.prompt
        request = EngineCoreRequest(
            request_id=self.prompt_id,
            external_req_id=self.prompt_id,
            prompt_token_ids=prompt.get("prompt_token_ids"),
            prompt_embeds=prompt.get("prompt_embeds"),
            sampling_params=self._generation.sampling_params,
            lora_request=self._generation.arguments.get("lora_request"),
            arrival_time=prompt.get("arrival_time", time.time()),
            mm_features=None,
            pooling_params=None,
            cache_salt=None,
            data_parallel_rank=None,
        )
        if request.sampling_params.n == 1:
            self._add(request, None, 0)
            return
        parent = ParentRequest(request)
        for index in range(parent.n):
            child = copy(request)
            child.request_id, child.sampling_params = parent.get_child_info(index)
            self._add(child, parent, index)

    def count_as_cached(self, num_tokens: int) -> None:
        """In its usage, in place of what its replica finds cached. Call before its first token."""
        for _, state in self._sequences.values():
            state.remote_prefill_cached_tokens = num_tokens

    def remainders(self, generation: Generation) -> dict[str, Generation]:
        """For each unfinished sequence, by its id: what another replica needs to go on from its last token."""
        remainders = {}
        for name in self._processor.external_req_ids.get(self.prompt_id, ()):
            params, state = self._sequences[name]
            reply = list(state.detokenizer.output_token_ids)
            remainders[name] = remainder = generation.with_options(reply=reply)
            remainder.sampling_params = copy(params)
            if reply:  # They came with the first token.
                remainder.sampling_params.prompt_logprobs = None
                remainder.sampling_params.prompt_logprob_token_ids = None
                remainder.sampling_params.prompt_logprob_start = None
        return remainders

    async def next(self) -> Any:
        """A RequestOutput of vLLM's. Raises ApiError, or what it was interrupted with, after all that came before."""
        self._is_awaited = True
        try:
            while (output := self._outputs.get_nowait()) is None:
                self._outputs.ready.clear()
                if interruption := self._interruption:
                    self._interruption = None
                    raise interruption
                await self._outputs.ready.wait()
            return output
        except VLLMError as error:
            raise api_error(error) from None
        finally:
            self._is_awaited = False

    def interrupt(self, error: Exception) -> None:
        self._interruption = error
        self._outputs.ready.set()

    def took_shortcut(self, output: EngineCoreOutput) -> bool:
        """Only while all that came before has been sent."""
        shortcut = self._generation.shortcut
        if not (
            shortcut and self._is_awaited and self._outputs.output is None and shortcut.is_ready and is_plain(output)
        ):
            return False
        detokenizer = self._sequences[self.prompt_id][1].detokenizer
        detokenizer.update(output.new_token_ids, False)
        shortcut.write(detokenizer.get_next_output_text(finished=False, delta=True), output.new_token_ids)
        self._on_shortcut(len(output.new_token_ids))
        return True

    def close(self) -> None:
        if self.is_running:
            self._processor.abort_requests([self.prompt_id], internal=True)

    def _add(self, request: EngineCoreRequest, parent: ParentRequest | None, index: int) -> None:
        self._processor.add_request(request, self._generation.prompt.get("prompt"), parent, index, self._outputs)
        self._sequences[request.request_id] = request.params, self._processor.request_states[request.request_id]
