import socket

import pytest

from memplane.cluster.connection import Connection, MemplaneError


@pytest.mark.parametrize(
    ("headers", "cause"), [({}, "silent for 0.1 s.*may have taken effect"), ({"idempotency-key": "a\nb"}, "line break")]
)
def test_a_server_that_was_reached_is_not_called_unreachable(headers, cause):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(MemplaneError, match=cause):
        Connection(f"http://127.0.0.1:{silent.getsockname()[1]}", "", 0.1).call("POST", "/", {}, headers)
