# ruff: noqa: I001 - It takes the SDK for our own `agents` folder.
import asyncio
import os
import sys
from pathlib import Path

from agents import Agent, Runner
from agents.mcp import MCPServerStreamableHttp

URL = f"{os.environ['MEMPLANE_URL']}/mcp?subject={sys.argv[1]}"
headers = {"Authorization": f"Bearer {os.environ['MEMPLANE_API_KEY']}"}
instructions = Path("instructions.txt").read_text()


async def main():
    async with MCPServerStreamableHttp({"url": URL, "headers": headers}) as memory:
        agent = Agent(name="assistant", instructions=instructions, mcp_servers=[memory])
        result = await Runner.run(agent, sys.argv[2])
    print(result.final_output)


asyncio.run(main())
