"""An entry under `models` in the configuration. It imports neither vLLM nor torch."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, JsonValue, TypeAdapter, ValidationInfo, field_validator, model_validator

from memplane.engine import gpus

CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPU_MODEL = "Qwen/Qwen3-4B-Instruct-2507"

_OWN_SERVER = "memplane runs the HTTP server, under `http`"
_REFUSED_ARGS = {
    "model": "`name` gives the model",
    "served_model_name": "`alias` gives the names",
    "api_key": "keys are listed under `tenants`",
    "kv_transfer_config": "memplane's own connector takes that place",
    "kv_offloading_size": "memplane's pool takes that place",
    "data_parallel_size": "`replicas` gives the number of engines",
    "nnodes": "a replica's workers share one node",
    "config": "options are written here, and not in a file of vLLM's",
    "tool_server": "its tools would run unchecked; declare them under `tools`",
    **dict.fromkeys(
        ("host", "port", "uds", "root_path", "ssl_keyfile", "ssl_certfile", "api_server_count", "headless"), _OWN_SERVER
    ),
    "middleware": _OWN_SERVER,
}
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")
Count = Annotated[int, Field(ge=1, le=4096)]


class ReplicaRange(BaseModel, extra="forbid", frozen=True):
    """A range of replicas. A plain number sets both `min` and `max`."""

    min: Count = 1
    """The fewest replicas to run."""
    max: Count = 1
    """The most replicas to run."""

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, given: Any) -> Any:
        return given if isinstance(given, dict | cls) else {"min": given, "max": given}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min is {self.min}, above max. Raise max to {self.min} or more.")
        return self


_ROLES = {"prefill", "decode"}
_RANGES = TypeAdapter(dict[str, ReplicaRange])


class Replicas(ReplicaRange, frozen=True):
    """Write a number for a fixed count, or `{min: 1, max: 8}` to follow the load. With a range, memplane aims for one
    replica for each 32 requests that run or wait (4 on a CPU). It adds a replica after 30 seconds, and removes one
    after 10 minutes.

    Write `{prefill: 1, decode: 2}` to give prefill its own replicas. Each role takes a number or a range, and `decode`
    takes the place of `min` and `max`. See docs/topics/routing.md.
    """

    prefill: ReplicaRange | None = Field(default=None, exclude_if=lambda value: value is None)
    """Further replicas that only compute long prompts for the others."""

    @model_validator(mode="before")
    @classmethod
    def _from_roles(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.keys() <= cls.model_fields.keys() or not given.keys() & _ROLES:
            return given
        if not given.keys() <= _ROLES:
            raise ValueError("With roles, write only prefill and decode, as in {prefill: 1, decode: {min: 1, max: 4}}.")
        decode = _RANGES.validate_python({"decode": given["decode"]})["decode"]  # So that an error names the role.
        return decode.model_dump() | {"prefill": given.get("prefill")}


class OnDemandConfig(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """Most decode steps attend to a window, and a trained recall head picks the steps that attend to the whole context.
    Each request opts in. See docs/topics/attention.md.
    """

    head: Path
    """The recall head that `memplane oda train` wrote, at the same path on every node. A head that was trained for
    other weights is refused.
    """
    window: int | None = Field(None, ge=1)
    """The window that you expect, in tokens. If you give one, a head that was trained for another is refused."""
    threshold: float | None = None
    """A step that scores above this attends to the whole context. Higher is faster, and lower is nearer to full
    attention. By default, the head's own threshold is used.
    """
    cost_fallback: bool = True
    """Run full attention wherever it is measured to be faster. Turn this off to see local steps on a short prompt."""

    @field_validator("head")
    @classmethod
    def _from_folder(cls, given: Path, info: ValidationInfo) -> Path:
        return Path((info.context or {}).get("folder", "."), given.expanduser()).absolute()


class ModelConfig(BaseModel, extra="forbid", frozen=True):
    """Each entry is one model. A replica is one vLLM engine that serves it. docs/guides/gpu.md gives the settings that
    memplane sizes from your GPUs.
    """

    name: str = Field(min_length=1)
    """A name on the Hugging Face hub, which is downloaded once, or a local folder."""
    alias: list[Annotated[str, Field(min_length=1)]] = Field(default=[], min_length=1)
    """The name that requests give as `model`, or a list of such names. By default, it is `name`."""
    replicas: Replicas = Replicas()
    """How many replicas to run; by default, one. If there are too few GPUs, replicas share them."""
    engine_args: dict[str, JsonValue] = {}
    """Options of `vllm serve` without their dashes, such as `{max_model_len: 8192}`. Options that memplane sets itself,
    such as `port` and `kv_transfer_config`, are refused. `lora_modules: [NAME=FOLDER]` loads adapters at the start, and
    a request names one as its `model`. Media URLs are refused unless their host is in `allowed_media_domains`.
    """
    on_demand_attention: OnDemandConfig | None = None
    """A recall head, with which requests can decode long contexts faster."""

    @property
    def revision(self) -> str | None:
        revision = self.engine_args.get("revision")
        return None if revision is None else str(revision)

    @property
    def names_reasoning_parser(self) -> bool:
        """Or turns it off. vLLM takes it in two places."""
        nested = str(self.engine_args.get("structured_outputs_config"))
        return "reasoning_parser" in self.engine_args or "reasoning_parser" in nested

    @property
    def min_replicas(self) -> int:
        """Of both roles."""
        return self.replicas.min + (self.replicas.prefill.min if self.replicas.prefill else 0)

    @property
    def max_replicas(self) -> int:
        return self.replicas.max + (self.replicas.prefill.max if self.replicas.prefill else 0)

    @property
    def num_workers(self) -> int:
        """Of one replica. Each takes a GPU."""
        sizes = (str(self.engine_args.get(key)) for key in _PARALLEL_SIZES)  # ${VARIABLE} gives text.
        return math.prod(max(int(size), 1) for size in sizes if size.isdecimal())

    @property
    def served_names(self) -> list[str]:
        """Its aliases, and the names of its adapters."""
        adapters: Any = self.engine_args.get("lora_modules") or []
        return [*self.alias, *(adapter["name"] for adapter in adapters)]

    @model_validator(mode="before")
    @classmethod
    def _name_and_alias(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict) or not isinstance(name := given.get("name"), str) or not name:
            return given
        alias = given.get("alias", name)
        folder = Path((info.context or {}).get("folder", "."), Path(name).expanduser()).absolute()
        is_folder = folder.is_dir() or name.startswith((".", "/", "~"))
        return {
            **given,
            "name": str(folder) if is_folder else name,
            "alias": [alias] if isinstance(alias, str) else alias,
        }

    @field_validator("engine_args")
    @classmethod
    def _check_args(cls, given: dict[str, JsonValue], info: ValidationInfo) -> dict[str, JsonValue]:
        args = {key.lstrip("-").replace("-", "_").lower(): value for key, value in given.items()}
        if len(args) < len(given):
            raise ValueError("An option is given twice, in two spellings. Remove one.")
        for key, value in args.items():
            if key in _REFUSED_ARGS:
                raise ValueError(f"`{key}` cannot be set, because {_REFUSED_ARGS[key]}. Remove it.")
            if key in ("chat_template", "tokenizer", "tool_parser_plugin") and isinstance(value, str):
                path = Path((info.context or {}).get("folder", "."), value).absolute()
                args[key] = str(path) if os.path.exists(path) else value  # noqa: PTH110 (it may be a long template)
            if key == "lora_modules" and value is not None:
                modules = value if isinstance(value, list) else [value]
                args[key] = [_adapter(module, Path((info.context or {}).get("folder", "."))) for module in modules]
        return args


def _adapter(given: JsonValue, folder: Path) -> JsonValue:
    if isinstance(given, str):
        given = dict(zip(("name", "path"), given.split("=", 1), strict=False))
    if not isinstance(given, dict) or not all(
        isinstance(given.get(key), str) and given[key] for key in ("name", "path")
    ):
        raise ValueError("Each of `lora_modules` needs a name and a folder. Write it as NAME=FOLDER.")
    return given | {"path": str((folder / Path(str(given["path"])).expanduser()).absolute())}


def count_gpus() -> int:
    """The NVIDIA or AMD GPUs that this process may use."""
    return gpus.count_visible()


def default_model(name: str | None = None, replicas: int = 1, *, on_gpu: bool = False) -> ModelConfig:
    """Small enough to start anywhere, and good enough to fill in a tool's arguments. `on_gpu`: if other nodes are."""
    args: dict[str, JsonValue] = {}
    if name in (None, CPU_MODEL, GPU_MODEL):  # The CPU's has no parser by family, and nor has any in `vllm serve`.
        args["tool_call_parser"] = "hermes"
    if not (on_gpu or count_gpus()):
        # Only the newest CPUs compute in bfloat16; the rest emulate it slowly.
        args |= {"dtype": "float32", "max_model_len": 4096, "kv_cache_memory_bytes": 512 << 20}
        name = name or CPU_MODEL
    return ModelConfig.model_validate({"name": name or GPU_MODEL, "replicas": replicas, "engine_args": args})
