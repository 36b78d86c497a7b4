"""The examples of docs/agents.md, which the tests of real clients keep true."""

import re
from pathlib import Path

_GUIDE = Path(__file__).parents[2] / "docs/agents.md"


def code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", _GUIDE.read_text(), re.MULTILINE | re.DOTALL)
