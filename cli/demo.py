"""`memplane demo`."""

import shutil
import tempfile
import time
import uuid
from pathlib import Path

from memplane.cli.api import Api
from memplane.cli.output import print_table, printable
from memplane.cli.up import cluster, explaining_errors
from memplane.cli.workflow import follow
from memplane.cluster.config.file import load_config
from memplane.cluster.config.schema import HttpConfig
from memplane.cluster.launch.preflight import free_port
from memplane.engine.config import default_model
from memplane.kvpool.config import PoolConfig

EXAMPLE = Path(__file__).parents[1] / "examples" / "helpdesk"
TICKET = "T-1001"
TASK = "Read the ticket, and file a note that says what the customer wants."
OUT_OF_SCOPE = [
    {"tool": "notes.delete_ticket", "arguments": {"ticket": TICKET}},
    {"tool": "notes.write_note", "arguments": {"ticket": "T-1002", "text": "Refund approved."}},
]
NUM_TICKET_COPIES = 12


def run_demo(model: str | None) -> None:
    with tempfile.TemporaryDirectory(prefix="memplane-demo-") as scratch:
        folder = Path(scratch, "helpdesk")
        shutil.copytree(EXAMPLE, folder)
        with explaining_errors():
            settings = {"http": HttpConfig(port=free_port()), "models": [default_model(model, replicas=2)]}
            # Enough for a few prompts. A pool that is sized from a GPU's host takes long to pin.
            settings["pool"] = PoolConfig.model_validate({"dram": "1GiB"})
            config = load_config(folder / "memplane.yaml").model_copy(update=settings)
        with cluster(config):
            api = Api(config.http.url)
            _show_workflows(api, folder)
            _show_reuse(api, folder)


def _show_workflows(api: Api, folder: Path) -> None:
    scope = {"template": "file-note", "parameters": {"ticket": TICKET}}
    print(f"\n1. Agents work on ticket {TICKET}: {TASK}\n", flush=True)
    follow(api, scope | {"task": TASK})
    note = folder / "notes" / f"{TICKET}.txt"
    print(f"\nnotes/{note.name} now holds: {printable(note.read_text())}" if note.exists() else "\nNo note was filed.")

    print("\n2. Under the same template, a caller asks for two actions outside the signed scope.\n", flush=True)
    follow(api, scope | {"actions": OUT_OF_SCOPE})


def _show_reuse(api: Api, folder: Path) -> None:
    print("\n3. One long prompt goes to each replica. The second has never seen it.\n", flush=True)
    tickets = "\n\n".join(path.read_text() for path in sorted((folder / "tickets").iterdir()))
    messages = [{"role": "user", "content": f"{tickets}\n\n" * NUM_TICKET_COPIES + "Which ticket is the more urgent?"}]
    first, second = (replica["id"] for replica in api.call("/v1/cluster")["replicas"])
    body = {"messages": messages, "max_tokens": 1, "temperature": 0, "cache_salt": uuid.uuid4().hex}
    rows, times_s = [], []
    for replica in (first, second, second):
        started_s = time.perf_counter()
        reply = api.call("/v1/chat/completions", body | {"memplane": {"replica": replica}})
        times_s.append(time.perf_counter() - started_s)
        reused = reply["memplane"]["reused"]
        rows.append(
            (replica, reply["usage"]["prompt_tokens"], reused["dram"], reused["engine"], f"{times_s[-1]:.2f} s")
        )
    print_table(("Replica", "Prompt tokens", "Reused from the pool", "From its own cache", "First token"), rows)
    print(f"\nTime to first token, computed over loaded from the pool: {times_s[0] / times_s[1]:.0f}x\n", flush=True)
