import pytest
from starlette.datastructures import Headers

from memplane.cluster.http.auth import Keyring, TenantConfig
from memplane.wire.errors import ApiError

FOREIGN = [
    {"host": "other.example"},
    {"host": "127.0.0.1.other.example:8000"},
    {"host": "other.example:8000", "origin": "http://other.example:8000"},
    {"host": "127.0.0.1:8000", "origin": "https://other.example"},
    {"host": "127.0.0.1:8000", "origin": "http://127.0.0.1:3000"},
    {"host": "127.0.0.1:8000", "origin": "null"},
]


@pytest.mark.parametrize("headers", FOREIGN)
def test_another_sites_page_is_refused_unless_it_has_a_key(headers):
    with pytest.raises(ApiError, match="no keys"):
        Keyring({}).identify(Headers(headers))
    keyring = Keyring({"acme": TenantConfig(keys=[{"name": "app", "secret": "s"}])})
    assert keyring.identify(Headers(headers | {"x-api-key": "s"})).tenant == "acme"


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "LocalHost:9", "[::1]:8000", "[::1]", "localhost"])
def test_programs_and_the_console_of_this_machine_need_no_key(host):
    for origin in ({}, {"origin": f"http://{host}"}):
        assert Keyring({}).identify(Headers({"host": host} | origin)).tenant == "default"
