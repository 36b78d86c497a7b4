import os
from decimal import Decimal
from urllib.parse import urlsplit

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memplane.agents.authority import guards


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paths")
    (folder / "docs/sub").mkdir(parents=True)
    (folder / "docs/out").symlink_to("..")
    (folder / "docs/in").symlink_to("sub")
    return folder


@pytest.mark.parametrize(
    "path",
    [
        "docs/..",
        "docs/sub/../a",
        "docs2/a",
        "docs/out/a",
        "docs/out ",
        "docs/out'",
        "",
        "docs/\uff0e\uff0e/a",
        "d\u043ecs/a",
        "docs/%2e%2e/a",
        "docs\\..\\a",
        "docs/a\0",
        "docs/a\n",
        "docs/$HOME",
    ],
)
def test_a_path_that_leaves_its_root_or_might_is_refused(folder, path):
    assert guards.path_problem(folder, "docs", f"{folder}/{path}")


@pytest.mark.parametrize("path", ["docs/a", "./docs/a", "", "~/docs", "-docs", "file:docs/a", 7, None])
def test_a_path_that_is_not_absolute_is_refused(folder, path):
    assert guards.path_problem(folder, "docs", path) == f"is not an absolute path under {folder}/docs"


@pytest.mark.parametrize("path", ["docs", "docs/", "./docs/a", "docs/in/new file.txt", "docs/a..b", "docs/é 100%.md"])
def test_a_path_under_its_root_passes(folder, path):
    for root in ("docs", str(folder / "docs")):
        assert guards.path_problem(folder, root, f"{folder}/{path}") is None


@given(parts=st.lists(st.sampled_from(["docs", "..", ".", "", "out", "in", "sub", "docs2"]), max_size=6))
def test_no_path_that_passes_lands_outside(folder, parts):
    if guards.path_problem(folder, "docs", path := "/".join([str(folder), *parts])) is None:
        assert f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(folder)}/docs/")


@pytest.mark.parametrize(
    "url",
    [
        "https://a.example@evil.example",
        "https://evil.example@a.example",
        "https://a.example.evil.example",
        "a.example",
        "https://evil.example\\@a.example",
        "https://\u0430.example",
        "https://a.example:81",
        "https://b.a.example",
        "ftp://a.example",
        " https://a.example",
        "https://a.example/\n",
        "https://evil.example#a.example",
        "https://a.example#@evil.example",
        ["x"],
    ],
)
def test_a_url_on_any_other_host_is_refused(url):
    assert guards.host_problem(["a.example"], url)


@given(st.lists(st.sampled_from(["a.example", "A.Example", "evil", *"@:/\\#?.", ":80", "%40", "\t"]), max_size=5))
def test_two_url_parsers_agree_on_the_host_of_whatever_passes(parts):
    if guards.host_problem(["a.example"], url := "https://" + "".join(parts)) is None:
        assert urlsplit(url).hostname == httpx.URL(url).host == "a.example"


@pytest.mark.parametrize(
    "value",
    [
        "http://x",
        "see www.evil.example",
        "evil.com",
        "bob@evil.org",
        "[a](b)",
        "10.0.0.1",
        "evil\u200b.com",
        "mailto:a",
        "evil\uff0ecom",
        "evil\u3002com",
        "a.txt.ru",
        "<a href=x>",
        ["fine", {"to": "evil.com"}],
        {"evil.com": 1},
    ],
)
def test_a_link_is_found(value):
    assert guards.link_problem(value)


@pytest.mark.parametrize(
    "value", ["It costs 3.50, e.g. today. Thanks.", "See notes.txt and Plan.PDF.", "Data: none", 5]
)
def test_plain_words_are_no_link(value):
    assert guards.link_problem(value) is None


@pytest.mark.parametrize(
    ("value", "passes"),
    [
        ("bob@example.com", True),
        ("Good luck", True),
        ("ann", True),
        (["ann", 20], True),
        ("1,500", True),
        (500, False),
        (1, False),
        ("ob@example.com", False),
        ("bob@example", False),
        ("", False),
        (["ann", "eve"], False),
    ],
)
def test_after_untrusted_text_only_the_callers_whole_words_pass(value, passes):
    task = "Send 'Good luck' and 1,500 or 20 to bob@example.com."
    assert (guards.origin_problem(task, {"names": ["ann"]}, value) is None) == passes


@pytest.mark.parametrize(
    "value", ["1.005", "1.000", 0.1 + 0.2, "1,5", " 1", "01", "+1", "\u0661", 1e300, 10**400, 2**53 + 1, [1], -1]
)
def test_what_is_not_an_exact_amount_is_refused(value):
    assert guards.decimal_problem(2, Decimal(0), None, value)


@given(cents=st.integers(0, 10**12))
def test_an_amount_is_the_same_as_text_and_as_a_number(cents):
    for value in (f"{cents // 100}.{cents % 100:02}", cents / 100):
        assert guards.decimal_problem(2, Decimal(0), None, value) is None
        assert guards.as_decimal(value) * 100 == cents
