"""`memplane demo`. The story goes to standard output, and the cluster's start and stop to standard error."""

import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from memplane.cli.api import Api, route
from memplane.cli.output import counted, printable, progress
from memplane.cli.reuse_words import describe_reuse
from memplane.cli.up import cluster, explaining_errors
from memplane.cli.workflows import wait_for
from memplane.cluster.config.file import load_config
from memplane.cluster.config.schema import HttpConfig
from memplane.cluster.launch.preflight import free_port
from memplane.engine.config import ModelConfig, count_gpus, default_model
from memplane.engine.download import model_folder
from memplane.kvpool.config import PoolConfig

EXAMPLE = Path(__file__).parents[1] / "examples" / "helpdesk"
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POOL_DRAM = "1GiB"  # Enough for a few prompts. A pool that is sized from a GPU's host takes long to pin.
NUM_TICKET_COPIES = 5
FACT = "The help desk is in room 12."
CORRECTED_FACT = "The help desk is in room 47."
QUESTION = "Which room is the help desk in?"
ANSWER_TOKENS = 24
TICKET = "T-1001"
CALLS = {
    f"Add a note to {TICKET}": ("notes.write_note", {"ticket": TICKET, "text": "The printer jams."}),
    "Add a note to T-1002": ("notes.write_note", {"ticket": "T-1002", "text": "Refund approved."}),
    f"Delete {TICKET}": ("notes.delete_ticket", {"ticket": TICKET}),
}


def demo_model(name: str | None) -> ModelConfig:
    return default_model(name or (None if count_gpus() else CPU_MODEL), replicas=2)


def run_demo(model_name: str | None) -> None:
    with tempfile.TemporaryDirectory(prefix="memplane-demo-") as scratch:
        folder = shutil.copytree(EXAMPLE, Path(scratch, "helpdesk"))
        with explaining_errors():
            model = demo_model(model_name)
            pool = PoolConfig.model_validate({"dram": POOL_DRAM})
            settings = {"http": HttpConfig(port=free_port()), "models": [model], "pool": pool}
            config = load_config(folder / "memplane.yaml").model_copy(update=settings)
            progress(printable(f"Starting two replicas of {model.name}. The first run downloads it."))
            model_folder(config.memory.embedding_model)
        with cluster(config, checks_tools=False):  # The example is ours, and its tests check it.
            api = Api(config.http.url)
            _show_reuse(api, folder)
            job = _submit_job(api)  # Now, so that its tool server starts while the model answers.
            _show_correction(api)
            _show_refusals(api, job, folder)
            _say("\nTo try it yourself, run `memplane up`, and then `memplane chat` in another terminal.\n")


def _show_reuse(api: Api, folder: Path) -> None:
    _say("\n1. What one replica has computed, the other need not compute again.")
    _say("   The replicas are two vLLM engines that share a pool of KV cache. Each gets the same long prompt.\n")
    replicas = [replica["id"] for replica in api.call("/v1/cluster")["replicas"]]
    for replica in replicas:  # Or the first time below would include the server's own warming up.
        _ask(api, "Hello", 1, replica=replica)
    tickets = "\n".join(path.read_text() for path in sorted((folder / "tickets").iterdir()))
    prompt = f"{tickets}\n" * NUM_TICKET_COPIES + "Which ticket is the more urgent?"
    for name, replica in zip("AB", replicas, strict=True):
        started_s = time.perf_counter()
        reply = _ask(api, prompt, 1, replica=replica)
        time_s = time.perf_counter() - started_s
        reuse = describe_reuse(reply["memplane"]["reused"], reply["usage"]["prompt_tokens"])
        _say(f"   Replica {name} began its reply in {time_s:.2f} s. It {reuse}.")


def _show_correction(api: Api) -> None:
    _say("\n2. When you correct an agent's memory, nothing of the old version is used again.\n")
    note = api.call("/v1/capsules", {"text": FACT, "trust": "trusted"})["id"]
    _say(f"   Remembered: {FACT}")
    _show_answer(api, note)
    receipt = api.call(route("capsules", note, "correct"), {"text": CORRECTED_FACT})
    _say(f"   Corrected:  {CORRECTED_FACT}")
    _say(f"               That removed {counted(receipt['chunks_purged'], 'chunk')} of KV cache built on the old text.")
    _show_answer(api, note)


def _show_answer(api: Api, note: str) -> None:
    answer = _ask(api, QUESTION, ANSWER_TOKENS, capsules=[note])["choices"][0]["message"]["content"]
    _say(f"   Question:   {QUESTION}")
    _say(f"   The model:  {printable(answer)}")


def _submit_job(api: Api) -> dict[str, Any]:
    actions = [{"tool": tool, "arguments": arguments} for tool, arguments in CALLS.values()]
    return api.call("/v1/workflows", {"template": "file-note", "parameters": {"ticket": TICKET}, "actions": actions})


def _show_refusals(api: Api, job: dict[str, Any], folder: Path) -> None:
    _say("\n3. An agent can do only what its job permits, whatever it has been told.")
    _say(f"   This job may read ticket {TICKET} and add one note. A script plays the agent; the tools are real.\n")
    for wish, action in zip(CALLS, wait_for(api, job)["actions"], strict=True):
        verdict = {"executed": "Done.", "denied": "Refused."}.get(action["status"], f"It is {action['status']}.")
        _say(printable(f"   {wish + ':':<22} {verdict} {action['reason'] or ''}".rstrip()))
    files = sorted(str(path.relative_to(folder)) for path in folder.glob("*/T-*.txt"))
    _say(f"\n   The files afterwards: {', '.join(files)}")


def _ask(api: Api, text: str, max_tokens: int, **options: object) -> dict[str, Any]:
    messages = [{"role": "user", "content": text}]
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "memplane": options}
    return api.call("/v1/chat/completions", body)


def _say(line: str) -> None:
    print(line, flush=True)
