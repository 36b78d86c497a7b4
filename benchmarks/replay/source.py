"""Finds and reads the traffic to replay, and fits it to a server."""

from pathlib import Path

from memplane.benchmarks import traces
from memplane.benchmarks.conversations import Conversation, as_text, holds_conversations, read_conversations
from memplane.benchmarks.data import MLPERF_FILE, MLPERF_SOURCE, BenchmarkError, published_file
from memplane.benchmarks.replay import from_hashes, from_text
from memplane.benchmarks.replay.endpoint import Endpoint, estimator
from memplane.benchmarks.replay.workload import Workload, excerpt, staggered

PUBLISHED = {
    "mlperf": (MLPERF_FILE, MLPERF_SOURCE, "MLCommons' MLPerf Edge Agentic conversations"),
    "claude": (traces.SESSIONS_FILE, traces.SESSIONS_SOURCE, "kv-cache-tester's Claude Code sessions"),
    "mooncake": (traces.MOONCAKE_FILE, traces.MOONCAKE_SOURCE, "Mooncake's conversation trace"),
}
_SAMPLE_PIECES = 40
_PIECE_CHARS = 80


class Source:
    def __init__(self, name: str, num_sessions: int, num_turns: int | None) -> None:
        """`name` is a path, or a key of PUBLISHED."""
        if published := PUBLISHED.get(name.lower()):
            path = published_file(*published[:2])
            self.title = published[2]
        else:
            path = Path(name).expanduser()
            self.title = Path(name).name
        self._num_sessions = num_sessions
        self._num_turns = num_turns
        self._conversations = read_conversations(path)[:num_sessions] if holds_conversations(path) else []
        try:
            self._trace = [] if self._conversations else traces.read_trace(path)
        except BenchmarkError as error:
            hint = ' Or give conversations, each line as {"messages": [...]}.' * path.is_file()
            raise BenchmarkError(f"{error}{hint}") from None

    def fit(self, endpoint: Endpoint, count: from_text.Count | None) -> Workload:
        """Without `count`, the server is asked how long a sample is."""
        if self._trace:
            sessions, scale = from_hashes.sessions_of(self._trace, self._num_sessions, endpoint.context)
            return Workload(excerpt(sessions, self._num_turns), scale)
        count = count or estimator(endpoint, _sample(self._conversations)[: endpoint.context])
        sessions, scale = from_text.sessions_of(self._conversations, endpoint.context, count)
        return Workload(staggered(excerpt(sessions, self._num_turns)), scale)

    def describe(self, workload: Workload) -> str:
        text = f"{len(workload.sessions)} sessions of {self.title}"
        text += ", with prompts of random words built to the recorded sharing" * bool(self._trace)
        if workload.scale < 1:
            text += f"; LENGTHS ARE SCALED to {workload.scale:.3g} of those recorded"
        if self._conversations and workload.sessions[0].steps[0].output_tokens:
            text += ". To fit the context, calls are plain text, no tools are offered, and replies have set lengths"
        if any(each.lead_in for each in workload.sessions):
            text += (
                f". At most {self._num_turns} consecutive turns of each, from places spread evenly through the "
                "sessions; the turn before them is sent beforehand, and not timed"
            )
        return text + "."


def _sample(conversations: list[Conversation]) -> str:
    text = "\n".join(as_text(message)["content"] for each in conversations for message in each.messages)
    stride = max(len(text) // _SAMPLE_PIECES, _PIECE_CHARS)
    return "".join(text[start : start + _PIECE_CHARS] for start in range(0, len(text), stride))
