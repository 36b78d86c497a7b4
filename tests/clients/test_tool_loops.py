"""Each real client answers two questions with its tools. The model's replies are scripted."""

import secrets

import pytest
from scripted_engines import tool_call

pytestmark = pytest.mark.clients


def read_file(path):
    return tool_call("read_file", path=str(path))


READS = {
    "claude_code.sh": lambda path: tool_call("Read", file_path=str(path)),
    "codex.sh": lambda path: tool_call("exec", input=f"text(await tools.exec_command({{cmd: 'cat {path}'}}))"),
    "openai_agents.py": read_file,
    "langgraph_agent.py": read_file,
    "pydantic_agent.py": read_file,
    "vercel_agent.mjs": read_file,
}


@pytest.mark.parametrize("program", READS)
def test_a_tool_loop_runs_and_each_turn_reuses_the_last_on_another_replica(program, run, work, engines, check_reuse):
    codes = {name: secrets.token_hex(8) for name in ("gate", "safe", "shed")}
    for name, code in codes.items():
        (work / f"{name}.txt").write_text(f"The code is {code}.\n")
    gate, safe, shed = (READS[program](work / f"{name}.txt") for name in codes)
    replies = [f"I will look.\n{gate}", safe, "I have read both.", shed, "Now I have read all three."]
    engines.will_say(replies)

    output = run(program, "What opens the gate and the safe?", "And the shed?")

    assert "I have read both." in output
    assert "Now I have read all three." in output
    known = [[name for name, code in codes.items() if code in turn.prompt] for turn in engines.turns]
    assert known == [[], ["gate"], ["gate", "safe"], ["gate", "safe"], ["gate", "safe", "shed"]]
    last_prompt = engines.turns[-1].prompt
    assert [last_prompt.count(said) for said in ("I will look.", gate, safe, "I have read both.", shed)] == [1] * 5
    check_reuse()
