import asyncio
import os
import sys
from pathlib import Path

from langchain_mcp_adapters.client import MultiServerMCPClient
from langchain_openai import ChatOpenAI
from langgraph.prebuilt import create_react_agent

URL = f"{os.environ['MEMPLANE_URL']}/mcp?subject={sys.argv[1]}"
headers = {"Authorization": f"Bearer {os.environ['MEMPLANE_API_KEY']}"}


async def main():
    tools = await MultiServerMCPClient({"memory": {"transport": "http", "url": URL, "headers": headers}}).get_tools()
    agent = create_react_agent(ChatOpenAI(model="agent"), tools, prompt=Path("instructions.txt").read_text())
    state = await agent.ainvoke({"messages": [("user", sys.argv[2])]})
    print(state["messages"][-1].text)


asyncio.run(main())
