"""All that was derived from a capsule, as callers see it. It needs pydantic alone."""

from pydantic import BaseModel, Field

from memplane.memory.capsule import Kind, Status, Trust


class Node(BaseModel):
    id: str
    sources: list[str] = Field(description="The capsules of this graph that it was made from.")
    affected: bool = Field(description="Whether the receipt of a correction would list it now.")


class CapsuleNode(Node):
    version: int
    kind: Kind
    subject: str | None
    status: Status
    trust: Trust
    preview: str = Field(description="The start of its text.")
    depth: int = Field(description="How many derivations lie between it and the first capsule, by the shortest way.")


class SessionNode(Node):
    subject: str | None


class ActionNode(Node):
    workflow_id: str
    tool: str
    status: str


class Graph(BaseModel):
    capsules: list[CapsuleNode] = Field(description="The capsule itself, and then the nearest first.")
    sessions: list[SessionNode] = Field(description="Those that have read one of the capsules.")
    actions: list[ActionNode] = Field(description="Those that were planned on one of the capsules.")
    has_more: bool = Field(description="Whether the limit has left something out.")
