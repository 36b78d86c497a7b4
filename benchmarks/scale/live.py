"""One real ingress, with real HTTP and a real tokenizer, in front of stand-in replicas: first one node, then all."""

import importlib
import multiprocessing
import os
import secrets
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import Any, NamedTuple

from memplane.benchmarks.conversations import Message
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.overhead.client import Load, Target, run_load
from memplane.benchmarks.overhead.random_model import ON_CPU, save_random_model
from memplane.benchmarks.scale.chats import NUM_TURNS, Chats
from memplane.benchmarks.scale.lone_ingress import Usage
from memplane.benchmarks.scale.setting import MESSAGES_PER_REQUEST, PROMPT_TOKENS, REPLICAS_PER_NODE
from memplane.cluster.config.schema import Config
from memplane.cluster.launch.environment import EVERY_CLUSTER
from memplane.cluster.launch.preflight import free_port
from memplane.cluster.routing.fleet import IDLE_HEARTBEAT_S

NUM_INGRESSES = 32  # As the one is told.
NUM_CLIENTS = 80  # Enough for a 32nd of the fleet's requests.
NUM_ROUNDS = 5
QUIET_S = 2 * IDLE_HEARTBEAT_S
DEADLINE_S = 300.0
_POLL_S = 0.25


class Costs(NamedTuple):
    """Of the ingress. All times but the last are CPU time."""

    following_cores: float
    """With no request."""
    request_s: float
    """Beyond that, for a conversation's next turn."""
    decision_s: float
    """The part of that in the router and in hashing."""
    unseen_request_s: float
    """For a prompt of which it has seen only the system message."""
    requests_per_s: float
    resident_bytes: int
    first_token_s: float
    """The median, with the stand-ins' own delay."""


def measure(
    folder: Path, node_counts: Sequence[int], told_keys: Sequence[int], progress: Callable[[str], object]
) -> list[Costs]:
    """For a fleet of each size in turn, which must rise. Each shard tells of `told_keys` keys, by tier."""
    config = _config(folder)
    secret = secrets.token_bytes(32)
    with (
        _child(folder, "stand_ins", secret, config.models[0], node_counts[-1], told_keys) as stand_ins,
        _child(folder, "lone_ingress", secret, config) as ingress,
    ):
        trial = _Trial(ingress, Target([config.http.port], config.models[0].alias[0], "none"))
        replicas, shards = stand_ins.receive()
        costs = []
        for num_nodes in node_counts:
            running = dict(list(replicas.items())[: num_nodes * REPLICAS_PER_NODE])
            progress(f"Running a real ingress against {len(running):,} stand-in replicas")
            trial.follow((running, shards), len(running), num_nodes * sum(told_keys))
            costs.append(trial.costs(str(num_nodes)))
        return costs


class _Child:
    def __init__(self, pipe: Pipe, log: Path) -> None:
        self._pipe = pipe
        self._log = log

    def ask(self, message: object = None) -> Any:
        with suppress(ConnectionError):
            self._pipe.send(message)
        return self.receive()

    def receive(self) -> Any:
        with suppress(EOFError, ConnectionError):
            if self._pipe.poll(DEADLINE_S):
                return self._pipe.recv()
        raise self.failure("did not answer")

    def failure(self, what: str) -> BenchmarkError:
        return BenchmarkError(f"{self._log.stem} {what}. Its log ends: {self._log.read_text()[-2000:]}")


class _Trial:
    def __init__(self, ingress: _Child, target: Target) -> None:
        self._ingress = ingress
        self._target = target
        self._chats = Chats()

    def follow(self, fleet: object, num_replicas: int, num_keys: int) -> None:
        """Returns once the ingress has heard from them all."""
        usage: Usage = self._ingress.ask(fleet)
        deadline_s = time.monotonic() + DEADLINE_S
        while usage.num_replicas < num_replicas or usage.num_view_keys < num_keys:
            if time.monotonic() > deadline_s:
                raise self._ingress.failure(f"follows only {usage.num_replicas} of {num_replicas} replicas")
            time.sleep(_POLL_S)
            usage = self._ingress.ask()

    def costs(self, name: str) -> Costs:
        first_turns = NUM_TURNS - NUM_ROUNDS // 2  # So that the mean prompt is of PROMPT_TOKENS.

        def opening(number: int) -> list[Message]:
            return self._chats.messages(f"{name} {number}", first_turns - 1)

        def next_turn(number: int) -> list[Message]:
            return self._chats.messages(f"{name} {number % NUM_CLIENTS}", first_turns + number // NUM_CLIENTS)

        self._send(opening, NUM_CLIENTS)
        start: Usage = self._ingress.ask()
        first_token_s = self._send(next_turn, NUM_ROUNDS * NUM_CLIENTS)
        served: Usage = self._ingress.ask()
        self._send(lambda number: self._chats.messages(f"{name} unseen {number}"), NUM_CLIENTS)
        unseen: Usage = self._ingress.ask()
        time.sleep(QUIET_S)
        quiet: Usage = self._ingress.ask()

        following = (quiet.cpu_s - unseen.cpu_s) / (quiet.time_s - unseen.time_s)

        def serving_s(before: Usage, after: Usage) -> float:
            return after.cpu_s - before.cpu_s - following * (after.time_s - before.time_s)

        num_served = NUM_ROUNDS * NUM_CLIENTS
        return Costs(
            following_cores=following,
            request_s=serving_s(start, served) / num_served,
            decision_s=(served.deciding_s - start.deciding_s) / num_served,
            unseen_request_s=serving_s(served, unseen) / NUM_CLIENTS,
            requests_per_s=num_served / (served.time_s - start.time_s),
            resident_bytes=quiet.resident_bytes,
            first_token_s=first_token_s,
        )

    def _send(self, prompt: Callable[[int], list[Message]], count: int) -> float:
        """Returns the median time to first token."""
        load = Load(prompt=prompt, max_tokens=MESSAGES_PER_REQUEST, concurrency=NUM_CLIENTS, num_requests=count)
        replies = run_load(self._target, load)
        if any(reply.num_tokens != MESSAGES_PER_REQUEST for reply in replies):
            raise self._ingress.failure("cut a reply short")
        return statistics.median(reply.first_token_s for reply in replies)


def _config(folder: Path) -> Config:
    model = folder / "model"
    model.mkdir()
    save_random_model(model)  # Only its tokenizer and its chat template are used.
    length = 2 * PROMPT_TOKENS
    arguments = {"max_model_len": length, "hf_overrides": {"max_position_embeddings": length}}
    return Config.model_validate(
        {
            "state_dir": folder / "state",
            "http": {"port": free_port(), "replicas": NUM_INGRESSES},
            "models": [{"name": str(model), "alias": "stand-in", "engine_args": arguments}],
        }
    )


@contextmanager
def _child(folder: Path, module: str, *arguments: object) -> Iterator[_Child]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    log = folder / f"{module}.log"
    log.touch()
    process = context.Process(target=_run, args=(log, module, theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield _Child(ours, log)
    finally:
        process.kill()
        process.join()


def _run(log: Path, module: str, *arguments: object) -> None:
    """The module is imported only now, since vLLM reads the environment."""
    os.environ.update(EVERY_CLUSTER | ON_CPU)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    importlib.import_module(f"memplane.benchmarks.scale.{module}").serve(*arguments)
