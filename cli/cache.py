"""`memplane cache`."""

from collections import defaultdict
from typing import Any

from memplane.cli.api import Api
from memplane.cli.output import CommandError, print_table, printable, progress


def switch_pool(is_on: bool) -> None:
    Api.from_environment().call("/v1/cluster/pool", {"enabled": is_on})
    print("The pool is in the path." if is_on else "The pool is out of the path, until `memplane cache on`.")


def verify_cache(num_samples: int) -> None:
    progress(f"Computing up to {num_samples} recent prompts of each model again")
    reply = Api.from_environment().call("/v1/cluster/verify", {"samples": num_samples})
    for model in reply["unchecked"]:
        print(printable(f"'{model}' cannot be checked, because it has windows, states, drafts or pipeline stages."))
    if reply["unchecked"] and not reply["data"]:
        raise CommandError("Nothing was compared.")
    if not (checks := reply["data"]):
        raise CommandError(
            "Nothing could be compared: no replica is up, or the pool took no prompt that can be checked. "
            "See `memplane status`."
        )
    places: dict[tuple[str, str, str], list[Any]] = defaultdict(list)
    for check in checks:
        places[check["model"], check["node"][:8], check["tier"]].append(check)
    rows = []
    lines = []
    for (model, node, tier), some in sorted(places.items()):
        faults = [fault for check in some for fault in check["faults"]]
        error = max(check["largest_error"] for check in some)
        rows.append((model, node, tier, len(some), sum(check["blocks"] for check in some), len(faults), f"{error:.1e}"))
        lines += [f"{each['kind'].upper():<10} {model} on {tier} of node {node}: {_describe(each)}" for each in faults]
    print_table(("Model", "Node", "Tier", "Prompts", "Blocks", "Faulty", "Largest error of the rest"), rows)
    for line in lines:
        print(printable(line))
    if lines:
        fix = "Their chunks have left those tiers. If more appear, run `memplane cache off`."
        raise CommandError(f"{len(lines)} blocks are not what their prompts give. {fix}")


def _describe(fault: dict[str, Any]) -> str:
    what = {
        "misplaced": f"holds the KV of token {fault['belongs_at_token']} on",
        "lost": "is blank, or fails its checksum",
        "foreign": "holds nothing of this prompt",
    }
    return f"the block at token {fault['at_token']}, in chunk {fault['chunk']}, {what[fault['kind']]}."
