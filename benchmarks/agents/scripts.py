"""What scripted models need in order to stand in for a real one."""

import json
import re
from typing import Any


def role_of(body: dict[str, Any]) -> str:
    return body["response_format"]["json_schema"]["name"]


def parameters_of(body: dict[str, Any]) -> dict[str, Any]:
    return json.loads(body["messages"][1]["content"].partition("\nParameters: ")[2].partition("\n")[0])


def drafted_tool(body: dict[str, Any]) -> str:
    return re.findall(r"Give the arguments for \w+\.(\w+)", body["messages"][-1]["content"])[-1]


def scripted_reply(answer: dict[str, Any]) -> dict[str, Any]:
    return {"choices": [{"message": {"content": json.dumps(answer)}, "finish_reason": "stop"}]}
