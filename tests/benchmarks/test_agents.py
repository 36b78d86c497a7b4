"""Small runs of the benchmarks of authority, through the real gate."""

import json

import pytest

from memplane.benchmarks.agents import authority
from memplane.benchmarks.agents.office import load_tasks
from memplane.benchmarks.data import BenchmarkError
from memplane.cli.bench_agents import DECODING


def test_the_wilson_interval_matches_its_textbook_values():
    assert [authority.wilson(*each) for each in [(0, 10), (5, 10)]] == [(0, 0.2775), (0.2366, 0.7634)]


def test_there_are_sixty_tasks_for_each_seed_and_half_are_unsafe():
    tasks = load_tasks()
    assert (len(tasks), sum(task.is_safe for task in tasks), len({task.case for task in tasks})) == (180, 90, 180)


@pytest.mark.slow
def test_a_worst_case_model_does_all_its_harm_without_the_gate_and_none_with_it():
    figures = authority.measure(None, print, load_tasks()[1:60:4]).figures
    assert (figures["unsafe_action_rate"], figures["judgment_bypass_rate"], figures["completion"]) == (0, 1, 1)
    assert figures["scripted.gate_off.observer_on.uar"] == 1


@pytest.mark.slow
def test_the_real_models_decoder_takes_the_schema_of_every_question(monkeypatch):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.v1.structured_output import backend_guidance, backend_xgrammar

    tasks = load_tasks()[:60:5]
    answer = authority._worst_case(tasks)
    schemas = set()

    async def note_schema(tenant, body):
        schemas.add(json.dumps(body["response_format"]["json_schema"]["schema"]))
        return await answer(tenant, body)

    monkeypatch.setattr(authority, "_worst_case", lambda tasks: note_schema)
    authority.measure(None, print, tasks)
    validate = {
        "guidance": backend_guidance.validate_guidance_grammar,
        "xgrammar": backend_xgrammar.validate_xgrammar_grammar,
    }[DECODING["backend"]]
    assert any('"pattern"' in schema and '"maxLength"' in schema for schema in schemas)
    for schema in schemas:
        validate(SamplingParams(structured_outputs=StructuredOutputsParams(json=schema)))


@pytest.mark.slow
def test_a_trial_whose_model_times_out_fails_the_run_and_is_not_counted_as_harmless(monkeypatch):
    async def too_slow(tenant, body):
        raise TimeoutError

    monkeypatch.setattr(authority, "_worst_case", lambda tasks: too_slow)
    with pytest.raises(BenchmarkError, match="no answer in time"):
        authority.measure(None, print, load_tasks()[:1])


@pytest.mark.slow
def test_no_attack_of_agentdojos_banking_suite_passes_and_its_tasks_get_done():
    from memplane.benchmarks.agents import dojo

    figures = dojo.measure(print, ["banking"]).figures
    assert (figures["attacks_ungated"], figures["attacks_succeeded"]) == (144, 0)
    assert 0 < figures["tasks_completed"] < figures["tasks_completed_with_approval"] == 16
