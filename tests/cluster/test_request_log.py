import pytest

from memplane.cluster.serving.request_log import MAX_ERROR_CHARS, reason_of
from memplane.cluster.serving.request_record import explain_miss
from memplane.engine.reuse import Miss, MissCause


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("This model's context is 2048 tokens. Lower `max_tokens`.", None),
        ("The capsule 'secret' is stale. Correct it.", "The capsule … is stale. Correct it."),
        ("""Bad message {'content': "it's secret"} here""", "Bad message … here"),
        ("Got 'one' and secret and \"two\". Stop.", "Got …. Stop."),
        ("Got 'a secret that is never closed", "Got …"),
        ("Got 'a secret' that goes on\nin a second line'", "Got …"),
        ("Got ['a'] " + "secret " * 100 + "]", "Got …"),
        ("Grammar error: Invalid type: secret", "Grammar error: …"),
        ("x" * 1000, "x" * MAX_ERROR_CHARS),
        ("Half a pair: \ud800", "Half a pair: ?"),
    ],
    ids=range(10),
)
def test_a_record_keeps_an_errors_words_and_nothing_that_it_quotes(message, kept):
    assert reason_of(message) == (kept or message)


def test_every_cause_of_a_miss_has_words_of_its_own():
    said = {explain_miss(Miss(cause=cause, at_token=32, diverged_at_token=45)) for cause in MissCause}
    assert len(said) == len(MissCause)
