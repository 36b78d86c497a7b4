"""`memplane requests list` and `show`."""

import json
from collections.abc import Mapping
from itertools import islice
from typing import Any

from memplane.cli.api import Api, route
from memplane.cli.output import CommandError, local_time, print_fields, print_table, printable, progress
from memplane.cli.reuse_words import describe_reuse

Record = Mapping[str, Any]
PHASES = {
    "queue": "Tokenising, and waiting for a replica",
    "load": "Loading cached tokens from the pool",
    "prefill": "Computing the rest of the prompt",
    "decode": "Generating the reply",
}


def list_requests(filters: dict[str, str | None], limit: int, *, slowest: bool, as_json: bool) -> None:
    listed = Api.from_environment().listed("requests", order="slowest" if slowest else None, **filters)
    found = list(islice(listed, limit + 1))
    if as_json:
        for record in found[:limit]:
            print(json.dumps(record))
    elif found:
        columns = ("Id", "Began", "Model", "Status", "Total ms", "Longest phase", "Reused", "Miss")
        print_table(columns, map(_row, found[:limit]), whole=("Id",))
    else:
        progress("No such request has ended lately. If it has a subject, give --subject.")
    if len(found) > limit:
        progress(printable(f"There are more. Raise --limit, or add --after {found[limit - 1]['id']}."))


def show_request(request_id: str | None, subject: str | None, *, as_json: bool) -> None:
    api = Api.from_environment()
    if request_id is not None:
        record = api.call(route("requests", request_id, subject=subject))
    else:
        newest = api.call(route("requests", subject=subject, limit=1))["data"]
        if not newest:
            raise CommandError("No request has ended lately. If it has a subject, give --subject.")
        record = newest[0]
    if as_json:
        print(json.dumps(record, indent=2))
    else:
        print_request(record)


def print_request(record: Record) -> None:
    code = f" (HTTP {record['http_status']})" if record["status"] == "failed" else ""
    print_fields(
        {
            "Request": record["id"],
            "Began": local_time(record["created"]),
            "Model": record["model"],
            "Subject": record["subject"],
            "Session": record["session"],
            "Status": record["status"] + code,
            "Error": record["error"],
            "Replica": record["replica"],
            "Prefill replica": record["prefill_replica"],
            "Attempts": record["attempts"] if record["attempts"] > 1 else None,
            "Tokens": f"{record['prompt_tokens']} in the prompt, {record['output_tokens']} in the reply",
        }
    )
    total_ms = record["total_ms"]
    if record["replica"] is None:
        return print(f"\nIt ended after {total_ms:.1f} ms, before any replica had begun a reply.")
    print()
    rows = [
        (phase, f"{record['ms'][phase]:.1f}", f"{record['ms'][phase] / (total_ms or 1):.0%}", meaning)
        for phase, meaning in PHASES.items()
    ]
    print_table(("Phase", "ms", "Share", "Spent on"), [*rows, ("total", f"{total_ms:.1f}", "", "")])
    print(f"\nIt {describe_reuse(record['reused'], record['prompt_tokens'])}.")
    print(printable(f"Why no more ({record['miss']['cause']}): {record['miss_reason']}"))
    if record["diverged_from"]:
        print(printable(f"The earlier request was {record['diverged_from']}."))
    for move in record["moves"]:
        cause = "failed" if move["cause"] == "failed" else "was stopping"
        print(printable(f"At token {move['at_token']} of the reply it left replica {move['replica']}, which {cause}."))


def _row(record: Record) -> tuple[object, ...]:
    reused = f"{sum(record['reused'].values())} of {record['prompt_tokens']}" if record["reused"] else ""
    return (
        record["id"],
        local_time(record["created"]).partition(" ")[2],
        record["model"],
        record["status"],
        f"{record['total_ms']:.0f}",
        max(PHASES, key=lambda phase: record["ms"][phase]) if record["replica"] else "",
        reused,
        record["miss"]["cause"] if record["miss"] else "",
    )
