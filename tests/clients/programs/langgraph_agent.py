import sys
from pathlib import Path

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


model = ChatOpenAI(model="agent").bind_tools([read_file])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([read_file]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
agent = graph.compile()

history = [("system", Path("instructions.txt").read_text())]
for question in sys.argv[1:]:
    history = agent.invoke({"messages": [*history, ("user", question)]})["messages"]
    print(history[-1].text)
