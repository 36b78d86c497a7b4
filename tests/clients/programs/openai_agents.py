import asyncio
import sys
from pathlib import Path

from agents import Agent, Runner, function_tool


@function_tool
def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


async def main():
    instructions = Path("instructions.txt").read_text()
    agent = Agent(name="assistant", instructions=instructions, tools=[read_file])
    history = []
    for question in sys.argv[1:]:
        result = Runner.run_streamed(agent, [*history, {"role": "user", "content": question}])
        async for _ in result.stream_events():
            pass
        history = result.to_input_list()
        print(result.final_output)


asyncio.run(main())
