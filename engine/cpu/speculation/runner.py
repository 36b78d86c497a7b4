"""vLLM's CPU model runner, with drafts. An engine that does not speculate never loads it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch
from vllm.v1.worker.cpu.sampler import SamplerOutput
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from memplane.engine.cpu.speculation import ngram
from memplane.engine.cpu.speculation.draft_model import DraftModel
from memplane.engine.cpu.speculation.recurrent_state import RecurrentStates
from memplane.engine.cpu.speculation.step import Advance
from memplane.engine.cpu.speculation.verification import accept_drafts, insert_drafts, without_placeholders


class SpeculativeRunner(StandaloneCPUModelRunner):
    _drafter: DraftModel | None = None
    _proposed: DraftTokenIds | None = None
    _step: SchedulerOutput
    _recurrent: RecurrentStates

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self.structured_outputs_worker.mask_stride = 1 + self.vllm_config.num_speculative_tokens
        if self.vllm_config.speculative_config.method != "ngram":
            self._drafter = DraftModel(self)

    def get_draft_model(self) -> torch.nn.Module | None:
        return self._drafter.model if self._drafter else None

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        self._recurrent = RecurrentStates(self)

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        self._step = without_placeholders(scheduler_output)
        return super().execute_model(self._step, *args, **kwargs)

    def prepare_inputs(self, scheduler_output: SchedulerOutput, batch_req_state: BatchReqState) -> InputBatch:
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        if drafts := scheduler_output.scheduled_spec_decode_tokens:
            insert_drafts(batch, drafts, self.req_states.last_sampled_tokens)
        return batch

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        """Every write to the cache ends here, since the connector starts its stores right afterwards."""
        output, _, _ = super().sample(hidden_states, input_batch, grammar_output)
        drafts = self._step.scheduled_spec_decode_tokens
        if drafts:
            accept_drafts(output, input_batch)
        advances = [self._advance(input_batch, output, i) for i in range(input_batch.num_reqs)]
        for request, advance in zip(input_batch.req_ids, advances, strict=True):
            if drafts.get(request):
                self._recurrent.settle(advance)
        if self._drafter:
            proposed = self._drafter.propose(advances, hidden_states)
        else:
            proposed = [self._look_up(advance) for advance in advances]
        self._proposed = DraftTokenIds(input_batch.req_ids, proposed)
        return output, output.num_sampled, output.num_rejected

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput | None:
        output = super().sample_tokens(grammar_output)
        if output is not None:  # Otherwise vLLM's metrics count placeholders as drafts.
            counts = [len(self._step.scheduled_spec_decode_tokens.get(request, ())) for request in output.req_ids]
            output.num_drafted_tokens_per_req = counts
            output.num_verified_tokens_per_req = counts
        return output

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        proposed = self._proposed
        self._proposed = None
        return proposed

    def shutdown(self) -> None:
        self._drafter = None
        if hasattr(self, "_recurrent"):
            del self._recurrent
        super().shutdown()

    def _advance(self, batch: InputBatch, output: SamplerOutput, i: int) -> Advance:
        row = int(batch.idx_mapping_np[i])
        scheduled_end = int(batch.seq_lens.numpy()[i])
        end = scheduled_end - int(output.num_rejected.numpy()[i])
        sampled = output.sampled_token_ids.numpy()[i, : output.num_sampled.numpy()[i]].tolist()
        # The text now has `end + 1` tokens, and the next step adds one that is not a draft.
        room = min(int(self.req_states.max_seq_len[row]), self.max_model_len) - end - 2
        allowed = self._step.num_spec_tokens_to_schedule if sampled and not self._step.skip_drafts else 0
        return Advance(
            row=row,
            offset=int(batch.query_start_loc_np[i]),
            start=int(batch.num_computed_tokens_np[i]),
            end=end,
            scheduled_end=scheduled_end,
            sampled=sampled,
            num_drafts_wanted=max(0, min(allowed, room)),
        )

    def _look_up(self, advance: Advance) -> list[int]:
        if not advance.num_drafts_wanted:
            return []
        settings = self.vllm_config.speculative_config
        earlier = self.req_states.all_token_ids.numpy()[advance.row, : advance.end + 1 - len(advance.sampled)]
        return ngram.propose(
            np.concatenate((earlier, advance.sampled)),
            advance.num_drafts_wanted,
            min_match=settings.prompt_lookup_min,
            max_match=settings.prompt_lookup_max,
        )
