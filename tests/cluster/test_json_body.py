import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memplane.cluster.http import json_body
from memplane.wire.errors import ApiError

TEXT = st.text('\\",[{a\n', max_size=30)
VALUES = st.recursive(st.none() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=20)


def count(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(1 + count(item) for item in items)


@given(VALUES)
def test_a_body_is_refused_exactly_when_it_has_too_many_values_whatever_its_strings_hold(value):
    with pytest.MonkeyPatch.context() as patch:
        for name, limit in {"MAX_VALUES": 5, "MAX_TOKEN_IDS": 0, "_SCANNED_BYTES": 7, "_UNSCANNED_CHARS": 0}.items():
            patch.setattr(json_body, name, limit)
        if count(value) <= 5:
            assert json_body.parse(json.dumps(value).encode()) == value
        else:
            with pytest.raises(ApiError, match="more than 5 values"):
                json_body.parse(json.dumps(value).encode())


def test_token_ids_have_a_limit_of_their_own_and_past_it_nothing_is_parsed(monkeypatch):
    ids = [7] * (json_body.MAX_VALUES + 1)
    for prompt in (ids, [ids, [1]]):
        assert json_body.parse(json.dumps({"prompt": prompt}).encode()) == {"prompt": prompt}
    with pytest.raises(ApiError, match="Send less"):
        json_body.parse(json.dumps({"prompt": [*ids, None]}).encode())
    monkeypatch.delattr(json, "loads")
    for item in (b"1,", b"{},"):
        with pytest.raises(ApiError, match="Send less"):
            json_body.parse(b'{"prompt": [%s 1]}' % (item * 3_000_000))
    for item, count in ((b"1.5e-301,", 300_000), (b"7" * 4000 + b",", 300)):
        with pytest.raises(ApiError, match="more than"):
            json_body.parse(b"[%s 1]" % (item * count))
