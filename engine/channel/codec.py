"""vLLM's requests, outputs and errors, as they cross between an ingress and a replica."""

from typing import Any, TypedDict

import msgspec
import torch
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalKwargsItem, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.serial_utils import CUSTOM_TYPE_RAW_VIEW, MsgpackDecoder, MsgpackEncoder

from memplane.engine.channel.messages import Generation
from memplane.wire.errors import ApiError
from memplane.wire.frames import MAX_FRAME_BYTES


class _Prompt(TypedDict, total=False):
    """As much of vLLM's EngineInput as an engine reads. The text stays in the ingress."""

    type: str
    cache_salt: str
    prompt_token_ids: list[int] | None
    prompt_embeds: torch.Tensor
    is_token_ids: list[bool] | None
    mm_kwargs: dict[str, list[MultiModalKwargsItem]]
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[PlaceholderRange]]
    skip_mm_cache: bool
    mm_metadata_only: dict[str, set[int]]


class _Arguments(TypedDict, total=False):
    lora_request: LoRARequest | None
    trace_headers: dict[str, str] | None
    priority: int
    data_parallel_rank: int | None
    session_id: str | None
    reasoning_ended: bool | None
    reasoning_parser_kwargs: dict[str, Any] | None


def _tensor_bytes(code: int, data: memoryview) -> memoryview:
    """In place of vLLM's own hook, which an environment variable can make unpickle."""
    if code != CUSTOM_TYPE_RAW_VIEW:
        raise TypeError(f"MessagePack's extension {code} is not taken")
    return data


_encoder = MsgpackEncoder(size_threshold=2 * MAX_FRAME_BYTES)  # So that tensors stay in the one frame.
_hooks: dict[str, Any] = {"dec_hook": MsgpackDecoder().dec_hook, "ext_hook": _tensor_bytes}
_requests = msgspec.msgpack.Decoder(tuple[_Prompt, SamplingParams, _Arguments], **_hooks)
_outputs = msgspec.msgpack.Decoder(list[EngineCoreOutput], **_hooks)


def encode_request(generation: Generation) -> bytes:
    prompt = {name: value for name, value in generation.prompt.items() if name in _Prompt.__optional_keys__}
    return _encoder.encode((prompt, generation.sampling_params, generation.arguments))[0]


def decode_request(packed: bytes) -> Generation:
    prompt, params, arguments = _requests.decode(packed)
    return Generation(dict(prompt), params, dict(arguments))


def encode_outputs(outputs: list[EngineCoreOutput]) -> bytes:
    return _encoder.encode(outputs)[0]


def decode_outputs(packed: bytes) -> list[EngineCoreOutput]:
    return _outputs.decode(packed)


def token_output(prompt_id: str, token: int, *, is_last: bool) -> EngineCoreOutput:
    """For a stand-in replica, which has no engine to make one."""
    return EngineCoreOutput(prompt_id, [token], finish_reason=FinishReason.LENGTH if is_last else None)


def is_plain(output: EngineCoreOutput) -> bool:
    """It has tokens from the middle of a reply, and nothing else."""
    return (
        output.finish_reason is None
        and output.prefill_stats is None
        and output.events is None
        and output.new_logprobs is None
        and output.new_prompt_logprobs_tensors is None
        and output.new_sampling_mask is None
        and output.routed_experts is None
    )


def api_error(error: Exception) -> ApiError:
    """With the status that `vllm serve` would give."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OverflowError):
        return ApiError(400, "A number in the request is too large. Lower it.")
    info = create_error_response(error).error
    message = info.message or "The engine failed on this request. Its replica's log has the cause."
    return ApiError(info.code, message, info.param)
