import os
import sys
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset

URL = f"{os.environ['MEMPLANE_URL']}/mcp?subject={sys.argv[1]}"
headers = {"Authorization": f"Bearer {os.environ['MEMPLANE_API_KEY']}"}
instructions = Path("instructions.txt").read_text()

agent = Agent("openai:agent", instructions=instructions, toolsets=[MCPToolset(URL, headers=headers)])
print(agent.run_sync(sys.argv[2]).output)
