"""The oracle's actor. Each worker has one beside it, which Ray restarts if it dies."""

import signal
from typing import NoReturn

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memplane.agents.authority.scope import Denial, Grant
from memplane.agents.config import WorkflowsConfig
from memplane.agents.workflow import Call, Owner

MAX_CPU_S = 1.0  # For one call. Others wait behind it.


def _give_up(*_: object) -> NoReturn:
    raise Denial(f"Checking the call takes more than {MAX_CPU_S:g} s. Send smaller arguments.")


class OracleActor:
    def __init__(self, config: WorkflowsConfig) -> None:
        from memplane.agents.authority.oracle import Oracle
        from memplane.agents.ledger.reader import Reader
        from memplane.memory.database import connect

        self._oracle = Oracle(config, Reader(connect(config.database_target)))
        signal.signal(signal.SIGVTALRM, _give_up)

    def judge(self, owner: Owner, signed_scope: str, call: Call, untrusted: bool) -> Grant | str:
        """A denial comes as its reason, since Ray would take an exception for a crash."""
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_S)
            try:
                return self._oracle.judge(owner, signed_scope, call, untrusted)
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except Denial as denial:
            return str(denial)


class RemoteOracle:
    """The actor ends with this object's process, so none outlives the rules that it was given."""

    def __init__(self, config: WorkflowsConfig) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"max_restarts": -1, "max_task_retries": 2, "num_cpus": 0, "enable_task_events": False}
        self._actor = ray.remote(OracleActor).options(scheduling_strategy=here, **options).remote(config)

    async def ready(self) -> None:
        await self._actor.__ray_ready__.remote()

    async def __call__(self, owner: Owner, signed_scope: str, call: Call, untrusted: bool) -> Grant:
        verdict = await self._actor.judge.remote(owner, signed_scope, call, untrusted)
        if isinstance(verdict, Grant):
            return verdict
        raise Denial(verdict)
