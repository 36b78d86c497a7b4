"""Feeds vLLM's own metrics. A step that only decodes, as most do, takes a short way that gives the same counts."""

import time
from collections import Counter

from vllm.v1.engine import EngineCoreOutputs, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

from memplane.engine.channel.codec import is_plain
from memplane.wire.metrics import observe

GAUGES_PERIOD_S = 0.25


class StepMetrics:
    def __init__(self, llm: AsyncLLM) -> None:
        self._outputs = llm.output_processor
        self._loggers = llm.logger_manager
        loggers = self._loggers.stat_loggers if self._loggers else []
        self._prometheus = next((each for each in loggers if isinstance(each, PrometheusStatLogger)), None)
        self._recorded_s = 0.0

    def count(self, step: EngineCoreOutputs) -> None:
        """This also ends vLLM's own record of each request that has finished."""
        states = self._outputs.request_states
        gaps_s: Counter[float] = Counter()
        num_tokens = 0
        eventful = []
        for output in step.outputs:
            state = states.get(output.request_id)
            if state is None or state.is_prefilling or not is_plain(output):
                eventful.append(output)
            elif stats := state.stats:
                num_tokens += len(output.new_token_ids)
                stats.num_generation_tokens += len(output.new_token_ids)
                gaps_s[step.timestamp - stats.last_token_ts] += 1
                stats.last_token_ts = step.timestamp
        iteration = IterationStats() if eventful and self._outputs.collect_stats else None
        if eventful:
            self._outputs.process_outputs(eventful, step.timestamp, iteration)
        if not self._prometheus:
            return

        for gap_s, count in gaps_s.items():
            observe(self._prometheus.histogram_inter_token_latency[0], gap_s, count)
        if iteration:
            iteration.num_generation_tokens += num_tokens
        elif num_tokens:
            self._prometheus.counter_generation_tokens[0].inc(num_tokens)
            observe(self._prometheus.histogram_iteration_tokens[0], num_tokens)
        now_s = time.monotonic()
        is_due = not num_tokens or now_s - self._recorded_s > GAUGES_PERIOD_S
        if iteration or is_due or _has_counts(step.scheduler_stats):
            self._recorded_s = now_s
            self._outputs.update_scheduler_stats(step.scheduler_stats)
            self._loggers.record(step.scheduler_stats, iteration)

    def count_stopped(self, sequence: str) -> None:
        """It has reached a stop string, which only the ingress can see. Ends vLLM's record of it too."""
        state = self._outputs.request_states.get(sequence)
        if state is None:
            return
        self._outputs._finish_request(state)
        if self._loggers:
            iteration = IterationStats()
            self._outputs._update_stats_from_finished(state, FinishReason.STOP, iteration)
            self._loggers.record(None, iteration)


def _has_counts(stats: SchedulerStats | None) -> bool:
    """Unlike gauges, these would be lost if the step were passed over."""
    return stats is not None and bool(
        stats.prefix_cache_stats.queries
        or (stats.connector_prefix_cache_stats and stats.connector_prefix_cache_stats.queries)
        or stats.num_preempted_reqs
        or stats.kv_cache_eviction_events
        or stats.spec_decoding_stats
        or stats.perf_stats
    )
