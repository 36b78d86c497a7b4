import sys
from pathlib import Path

from pydantic_ai import Agent


def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


instructions = Path("instructions.txt").read_text()
agent = Agent("openai:agent", instructions=instructions, tools=[read_file])
history = []
for question in sys.argv[1:]:
    result = agent.run_sync(question, message_history=history)
    history = result.all_messages()
    print(result.output)
