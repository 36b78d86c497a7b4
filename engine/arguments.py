"""Turns a model's entry into vLLM's configuration, with the parser of `vllm serve`."""

import argparse
import difflib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from pydantic import JsonValue
from vllm.config import KVTransferConfig, VllmConfig
from vllm.device_allocator import alloc_conf
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common import cli_args
from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform
from vllm.renderers.chat_utils import load_chat_template
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from memplane.engine import device_memory, parsers, speculation
from memplane.engine.chat_format import ChatFormat
from memplane.engine.config import ModelConfig
from memplane.engine.download import ModelError, model_folder
from memplane.engine.on_demand import settings

logger = logging.getLogger(__name__)
_LONGEST_THAT_FITS = -1
_DEFAULTS: dict[str, JsonValue] = {
    "allowed_media_domains": ["none.invalid"],  # To vLLM, an empty list allows every host.
}
_FIXED: dict[str, JsonValue] = {
    "enable_prompt_tokens_details": True,
    "mm_processor_cache_gb": 0,  # With it, the ingress would leave out media that it had sent to another replica.
}


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ModelError(f"engine_args: {message}. See `vllm serve --help=all`.")


def engine_config(model: ModelConfig, args: argparse.Namespace, transfer: KVTransferConfig | None) -> VllmConfig:
    engine_args = AsyncEngineArgs.from_cli_args(args)
    engine_args.kv_transfer_config = transfer
    if transfer:
        _forgo_expandable_segments()
    if current_platform.is_cuda_alike():
        engine_args.max_model_len = engine_args.max_model_len or _LONGEST_THAT_FITS
        if transfer:
            device_memory.install(engine_args)
    speculation.confine(engine_args)
    if model.on_demand_attention:
        settings.install(engine_args, model.on_demand_attention)
    config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if model.on_demand_attention:
        settings.complete(config)
    return config


def parse_arguments(model: ModelConfig, *, with_weights: bool = True) -> argparse.Namespace:
    options = _DEFAULTS | {"enable_lora": bool(model.engine_args.get("lora_modules"))}
    options |= model.engine_args | _FIXED | {"served_model_name": list(model.alias)}
    options.pop("revision", None)  # It chooses the folder.
    parser = cli_args.make_arg_parser(_Parser())
    folder = model_folder(model.name, model.revision, with_weights=with_weights)
    args = parser.parse_args(_command_line(folder, options, set(parser._option_string_actions)))
    try:
        _choose_parsers(model, args)
        cli_args.validate_parsed_serve_args(args)
        cli_args.init_parser_plugin(args)
        cli_args.validate_api_server_args(args)
    except (KeyError, TypeError, ValueError, VLLMValidationError) as error:
        raise ModelError(f"engine_args: {error.args[0]}") from None
    return args


def _choose_parsers(model: ModelConfig, args: argparse.Namespace) -> None:
    """An option that the operator gives is kept, even if it is null or `none`."""
    given = model.engine_args
    if str(args.tool_call_parser).lower() == "none":
        args.tool_call_parser = None
    # vLLM combines its `hf` parsers with no others.
    if not args.skip_tokenizer_init and "hf" not in (args.tool_call_parser, args.reasoning_parser):
        defaults = args.default_chat_template_kwargs or {}
        template = load_chat_template(args.chat_template)
        chat = ChatFormat(Path(args.model), Path(args.tokenizer or args.model), template, defaults)
        if "tool_call_parser" not in given:
            args.tool_call_parser = parsers.choose_tool_parser(chat)
        reasoning = None if model.names_reasoning_parser else parsers.choose_reasoning(chat)
        if reasoning:
            args.reasoning_parser = reasoning.parser
        if reasoning and reasoning.is_on is not None:
            args.default_chat_template_kwargs = {"enable_thinking": reasoning.is_on} | defaults
    if "enable_auto_tool_choice" not in given:
        args.enable_auto_tool_choice = bool(args.tool_call_parser)
    names = args.tool_call_parser or "none", args.reasoning_parser or "none"
    logger.info("The model %s has tool_call_parser: %s, reasoning_parser: %s.", model.alias[0], *names)


def _forgo_expandable_segments() -> None:
    """Images made for training often turn them on, and vLLM then refuses every connector. The engine inherits this."""
    for name in os.environ.keys() & alloc_conf.ALLOC_CONF_ENV_VARS:
        os.environ[name] = alloc_conf.with_conf_flag(os.environ[name], alloc_conf.EXPANDABLE_SEGMENTS, False)


def _command_line(folder: Path, options: Mapping[str, JsonValue], flags: set[str]) -> list[str]:
    words = [f"--model={folder}"]
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        if flag not in flags:
            nearest = difflib.get_close_matches(flag, flags, 1, 0)[0].lstrip("-").replace("-", "_")
            raise ModelError(f"engine_args: `vllm serve` has no option `{key}`. The nearest is `{nearest}`.")
        if value is True:
            words.append(flag)
        elif value is False:
            words += {f"--no-{flag[2:]}"} & flags
        elif isinstance(value, list):
            words += [flag, *map(_word, value)]
        elif value is not None:
            words.append(f"{flag}={_word(value)}")
    return words


def _word(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value)
