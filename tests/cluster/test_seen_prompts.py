import math

import pytest

from memplane.cluster.serving import seen_prompts
from memplane.cluster.serving.model_call import ModelCall
from memplane.cluster.serving.request_fields import Options
from memplane.cluster.serving.seen_prompts import SeenPrompts
from memplane.engine.channel.messages import Generation
from memplane.engine.reuse import Miss

BODY, OTHER = list(range(1000, 1600)), list(range(5000, 5600))
HEAD = list(range(45))


def explain(seen, tokens, at_token=0, salt="acme"):
    generation = Generation({"prompt_token_ids": tokens, "cache_salt": salt}, None)
    call = ModelCall("id", salt, Options(), may_be_refused=True, began_s=math.inf)
    return seen.explain(generation, Miss(cause="not_cached", at_token=at_token), 32, call).model_dump(mode="json")


@pytest.mark.parametrize(
    ("tokens", "at_token", "expected"),
    [
        ([*HEAD, 8, 9, *BODY], 32, {"cause": "diverged", "diverged_at_token": 45}),
        ([*HEAD, 8, *BODY, *OTHER, *OTHER], 32, {"cause": "diverged", "diverged_at_token": 45}),
        ([*HEAD[:3], 99, *HEAD[4:], 7, *BODY], 0, {"cause": "diverged", "diverged_at_token": 3}),
        ([*HEAD, 7, *BODY], 64, {"cause": "evicted"}),
        ([*HEAD, *OTHER], 32, {"cause": "not_cached"}),
        ([*HEAD, 7, *BODY, *OTHER], 640, {"cause": "not_cached"}),
    ],
)
def test_an_edit_is_told_from_an_eviction_a_new_prompt_and_a_next_turn(tokens, at_token, expected):
    explain(seen := SeenPrompts(), [*HEAD, 7, *BODY])
    assert explain(seen, tokens, at_token) == expected | {"at_token": at_token}


def test_it_says_nothing_of_another_tenants_prompts_and_forgets_old_ones(monkeypatch):
    monkeypatch.setattr(seen_prompts, "MAX_TOKENS", 3000)
    explain(seen := SeenPrompts(), BODY)
    assert [explain(seen, BODY, salt=salt)["cause"] for salt in "abcd"] == ["not_cached"] * 4
    assert explain(seen, BODY)["cause"] == "not_cached"
    assert explain(seen, BODY)["cause"] == "evicted"
