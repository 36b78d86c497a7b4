import pytest

from memplane.agents.outcome import ACTIONS_FAILED, summarise
from memplane.agents.workflow import Action


def action(word):
    status, _, decided_by = word.partition(":")
    return Action.model_construct(tool="shop.pay", status=status, decided_by=decided_by, reason=f"Why {word}.")


@pytest.mark.parametrize(
    ("status", "error", "actions", "outcome", "reason"),
    [
        ("succeeded", None, "", "succeeded", None),
        ("succeeded", None, "executed", "succeeded", None),
        ("succeeded", None, "denied:boss", "denied", "shop.pay: Why denied:boss."),
        ("succeeded", None, "denied:timeout", "timed_out", "shop.pay: Why denied:timeout."),
        ("succeeded", None, "denied:oracle denied:timeout", "denied", "shop.pay: Why denied:oracle. (and 1 more)"),
        ("succeeded", None, "executed denied", "partial", "shop.pay: Why denied."),
        ("succeeded", None, "failed executed", "partial", "shop.pay: Why failed."),
        ("succeeded", None, "failed", "failed", "shop.pay: Why failed."),
        ("failed", f"1 {ACTIONS_FAILED}", "executed failed", "failed", "shop.pay: Why failed."),
        ("failed", f"1 {ACTIONS_FAILED}", "in_doubt", "in_doubt", "shop.pay: Why in_doubt."),
        ("failed", f"1 {ACTIONS_FAILED}", "executed", "succeeded", None),  # A person has resolved it.
        ("failed", "Its time is up.", "executed", "failed", "Its time is up."),
        ("cancelled", None, "denied", "cancelled", None),
        ("cancelled", None, "in_doubt", "in_doubt", "shop.pay: Why in_doubt."),
        ("waiting", None, "in_doubt awaiting_approval", "awaiting_approval", "shop.pay: Why awaiting_approval."),
        ("waiting", None, "denied", "waiting", None),
    ],
)
def test_the_outcome_tells_what_the_status_hides(status, error, actions, outcome, reason):
    assert summarise(status, error, list(map(action, actions.split()))) == (outcome, reason)
