"""Each real client searches, corrects, forgets and adds through /mcp. The model's replies are scripted."""

import json
import re
import secrets

import pytest
from scripted_engines import tool_call

pytestmark = pytest.mark.clients
TOOLS = ("search_memory", "correct_memory", "forget_memory", "add_memory")


def claude_code_call(name, **arguments):
    return tool_call(f"mcp__memory__{name}", **arguments)


def codex_call(name, **arguments):
    return tool_call("exec", input=f"text(await tools.mcp__memory__{name}({json.dumps(arguments)}))")


CALLS = {
    "claude_code_memory.sh": claude_code_call,
    "codex_memory.sh": codex_call,
    "openai_agents_memory.py": tool_call,
    "langgraph_memory.py": tool_call,
    "pydantic_memory.py": tool_call,
    "vercel_memory.mjs": tool_call,
}
# These hold back an MCP server's tools until the model asks for them.
TOOL_SEARCHES = {
    "claude_code_memory.sh": [tool_call("ToolSearch", query="select:" + ",".join(f"mcp__memory__{x}" for x in TOOLS))],
    "codex_memory.sh": [tool_call("exec", input="text(ALL_TOOLS.filter(tool => tool.name.includes('memory')))")],
}


def last_result(prompt):
    return prompt.rpartition("<tool_response>")[2]


def found_id(prompt):
    return re.search(r"cap_\w+|$", last_result(prompt))[0]


@pytest.mark.parametrize("program", CALLS)
def test_a_client_keeps_correctable_memory(program, run, engines, cluster, check_reuse):
    subject = secrets.token_hex(4)
    for text in ("The door code is 1234.", "Her bicycle is green."):
        cluster.http.post("/v1/capsules", json={"text": text, "subject": subject}).raise_for_status()
    call = CALLS[program]
    tool_search = TOOL_SEARCHES.get(program, [])
    engines.will_say(
        [
            *tool_search,
            call("search_memory", query="What is the door code?", limit=1),
            lambda prompt: call("correct_memory", id=found_id(prompt), version=1, text="The door code is 9000."),
            call("search_memory", query="What colour is her bicycle?", limit=1),
            lambda prompt: call("forget_memory", id=found_id(prompt)),
            call("add_memory", text="She walks to work."),
            "Memory is up to date.",
        ]
    )

    output = run(program, subject, "My door code is now 9000. I sold my bicycle, and I walk to work.")

    assert "Memory is up to date." in output
    prompts = [turn.prompt for turn in engines.turns[len(tool_search) :]]
    assert all(name in prompts[0] for name in TOOLS)
    assert "The version that you read." in prompts[0]  # An argument's description.
    assert "The door code is 1234." in last_result(prompts[1])
    assert "Her bicycle is green." in last_result(prompts[3])
    capsules = cluster.http.get("/v1/capsules", params={"subject": subject}).json()["data"]
    stored = {capsule["text"]: capsule["version"] for capsule in capsules}
    assert stored == {"The door code is 9000.": 2, "She walks to work.": 1}
    check_reuse()
