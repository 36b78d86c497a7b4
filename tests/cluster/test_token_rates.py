import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memplane.cluster.serving.model_call import ModelCall
from memplane.cluster.serving.request_fields import Options
from memplane.cluster.serving.token_rates import MOST_HELD_TOKENS, TokenCharge, TokenRates
from memplane.wire.errors import ApiError

RATE = 6000


class Clock:
    now_s = 1e9

    def __call__(self):
        return self.now_s


def left(rates, clock):
    return round(RATE - max(rates.paid_by_s["acme"] - clock.now_s, 0) * RATE / 60)


def charge(rates, body, may_be_refused=True):
    call = ModelCall("id", "acme", Options(), may_be_refused)
    return call, TokenCharge(rates, call, body)


def test_a_request_larger_than_the_rate_passes_once_and_retry_after_is_exact():
    rates = TokenRates({"acme": RATE}, 1, clock := Clock())
    charge(rates, {"max_tokens": 50})[1].take_prompt(RATE + 1000)
    with pytest.raises(ApiError, match="6,000 tokens a minute") as refusal:
        rates.check("acme")
    assert (refusal.value.status, refusal.value.retry_after_s) == (429, 11)
    rates.check("globex")
    charge(rates, {"max_tokens": 1}, may_be_refused=False)[1].take_prompt(9)
    clock.now_s += 10
    with pytest.raises(ApiError):
        rates.check("acme")
    clock.now_s += 1
    rates.check("acme")


@pytest.mark.parametrize(
    "body, held",
    [
        ({}, MOST_HELD_TOKENS),
        ({"max_tokens": 32000}, MOST_HELD_TOKENS),
        ({"max_tokens": 900, "max_completion_tokens": 20, "n": "3"}, 60),
        ({"max_output_tokens": 7, "n": [1]}, 7),
        ({"max_tokens": "inf", "n": -4}, MOST_HELD_TOKENS),
    ],
)
def test_a_request_pays_ahead_and_then_only_for_what_it_used(body, held):
    rates = TokenRates({"acme": RATE}, 1, clock := Clock())
    call, own = charge(rates, body)
    own.take_prompt(100)
    assert left(rates, clock) == RATE - 100 - held
    call.attempts, call.output_tokens = 1, 5
    own.settle()
    assert left(rates, clock) == RATE - 105


@pytest.mark.parametrize("attempts, refusal", [(0, None), (0, ApiError(429, "Full.")), (3, ApiError(503, "Gone."))])
def test_a_request_that_no_replica_served_is_free(attempts, refusal):
    rates = TokenRates({"acme": RATE}, 1, clock := Clock())
    call, own = charge(rates, {})
    own.take_prompt(100)
    call.attempts, call.refusal = attempts, refusal
    own.settle()
    assert left(rates, clock) == RATE


def test_a_batch_of_prompts_is_served_whole():
    rates = TokenRates({"acme": RATE}, 1, clock := Clock())
    _, own = charge(rates, {"max_tokens": 1})
    for _ in range(3):
        own.take_prompt(RATE - 1)
    assert left(rates, clock) == -2 * RATE


def test_spending_that_is_heard_of_late_has_been_paid_for_meanwhile():
    busy, frozen = (TokenRates({"acme": RATE}, 2, clock) for clock in [Clock()] * 2)
    for _ in range(300):
        busy.spend("acme", RATE // 60)
        busy._clock.now_s += 1
    frozen.hear(busy.take_untold() | {"gone": None}, {"gone": 0.0})
    assert left(frozen, busy._clock) == RATE


REQUESTS = st.tuples(st.integers(0, 3), st.integers(1, 900), st.integers(1, 300), st.sampled_from([0, 0, 0, 0.2, 5]))


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.lists(REQUESTS, min_size=40, max_size=80))
def test_four_ingresses_admit_the_rate_once_and_refuse_only_when_it_is_used(requests):
    """They tell each other only when that is urgent."""
    clock = Clock()
    everyone = [TokenRates({"acme": RATE}, 4, clock) for _ in range(4)]

    def tell(sender):
        spending = sender.take_untold()
        for rates in set(everyone) - {sender}:
            rates.hear(spending, {})

    for rates in everyone:
        rates.on_spending = lambda is_urgent, rates=rates: is_urgent and tell(rates)
    began_s, admitted = clock.now_s, 0
    for index, prompt, reply, pause_s in requests:
        clock.now_s += pause_s
        try:
            charge(everyone[index], {"max_tokens": reply})[1].take_prompt(prompt)
        except ApiError:
            assert admitted >= RATE
        else:
            assert admitted < RATE * (1.05 + (clock.now_s - began_s) / 60)
            admitted += prompt + reply
