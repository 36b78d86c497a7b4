import sys

import psutil
import pytest
from guide import Reader, Substitution, matches
from waiting import until

FAILS = pytest.fail.Exception
# Stands in for `memplane up`.
SERVER = f"""#!{sys.executable}
import signal, sys, time
if sys.argv[2] == "bad":
    sys.exit("No such file.")
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print(sys.argv[2], file=open("stopped", "a"), flush=True)))
print("Ready at http://127.0.0.1:8000.")
time.sleep(600)
"""


def console(*lines):
    return "\n".join(["```console", *lines, "```", ""])


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.delenv("MEMPLANE_REWRITE_GUIDES", raising=False)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/memplane").write_text(SERVER)
    (tmp_path / "bin/memplane").chmod(0o755)

    def follow(text, *substitutions, **options):
        (tmp_path / "guide.md").write_text(text)
        with Reader(tmp_path, {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}, **options) as reader:
            return reader.follow(tmp_path / "guide.md", *substitutions)

    return follow


@pytest.mark.parametrize(
    ("shown", "printed", "is_match"),
    [
        ("took 1.5 s for 2,048 tokens", "took 12 s for 96 tokens", True),
        ("wf_3fa85f64 done", "wf_deadbeef done", True),
        ("replica 7e8b0o29.", "replica qwrtzpsd.", True),
        ("Replica: qwrtzpsd", "Replica: 7e8b0o29", True),
        ("one replicas", "one sessions", False),
        ("id 12345678", "id 0a1b2c3d", True),
        ("a    b\n────", "a b\n───────", True),
        ("first\n...\nlast", "first\nlast", True),
        ("said: ... (end)", "said: any\nwords (end)", True),
        ("took 1.5 s", "took long s", False),
        ("id 3fa85f64", "id none", False),
        ("done", "done\nand a warning", False),
        ("", "a warning", False),
        ("a.c", "abc", False),
        ("first\n...\nlast", "first\nother", False),
    ],
)
def test_only_numbers_ids_gaps_and_dots_may_differ(shown, printed, is_match):
    assert matches(shown, printed) == is_match


def test_steps_share_one_shell_and_sh_blocks_are_not_run(follow):
    text = console("$ mkdir sub && cd sub", "$ NAME=a.txt")
    text += '```text title="a.txt"\nGPU\n```\n```sh\nexit 1\n```\n'
    text += console("$ cat \\", "  $NAME", "CPU", "$ pwd", "/home/you/demo/sub", "$ false  # exits with 1")
    assert follow(text, Substitution(old="GPU", new="CPU", why="There is no GPU.")).outputs("cat") == ["CPU\n"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (console("$ printf 'n 2\\nb\\n'", "n 1", "a"), " n 1\n-a\n\\+b"),
        (console("$ false | cat"), "exited with 1, not 0"),
        (console("$ true  # exits with 1"), "exited with 0, not 1"),
        (console("$ echo 'unclosed"), "exited with [12], not 0"),
        (console("$ exit"), "ended the shell"),
        (console("$ memplane up bad", "No such file."), "exited with 1, not 0"),
    ],
)
def test_a_step_that_goes_wrong_fails_and_is_the_last(follow, tmp_path, text, message):
    with pytest.raises(FAILS, match=message):
        follow(text + console("$ touch later"))
    assert not (tmp_path / "later").exists()


def test_a_command_has_a_deadline(follow):
    with pytest.raises(FAILS, match=r"took more than 0\.1 s"):
        follow(console("$ sleep 600"), command_s=0.1)


def test_what_would_go_unchecked_is_refused(follow):
    with pytest.raises(AssertionError, match="no longer has 'gone'"):
        follow(console("$ true"), Substitution(old="gone", new="", why="It is stale."))
    with pytest.raises(AssertionError, match="must begin with a command"):
        follow(console("false"))
    with pytest.raises(AssertionError, match="indented"):
        follow("1. Step\n   ```console\n   $ false\n   ```\n")


def test_a_server_runs_until_the_next_one_and_nothing_outlasts_the_reader(follow, tmp_path):
    ready = "Ready at http://127.0.0.1:8000."
    text = console(
        "$ memplane up one", ready, "$ test ! -e stopped", "$ memplane up two", ready, "$ cat stopped", "one"
    )
    daemon = int(follow(text + console("$ (sleep 600 & echo $!)", "1")).outputs("sleep")[0])
    assert (tmp_path / "stopped").read_text() == "one\ntwo\n"
    until(lambda: not is_alive(daemon))


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_rewrite_puts_in_the_real_outputs_and_keeps_dots_that_match(follow, tmp_path, monkeypatch):
    monkeypatch.setenv("MEMPLANE_REWRITE_GUIDES", "1")
    follow(console("$ echo a", "$ echo n 2", "n 1", "$ echo b c", "b ...", "$ echo d", "e ..."))
    expected = console("$ echo a", "a", "$ echo n 2", "n 2", "$ echo b c", "b ...", "$ echo d", "d")
    assert (tmp_path / "guide.md").read_text() == expected
