"""Follows a guide of docs/guides as its reader would, and checks what it prints.

- A block such as ```yaml title="memplane.yaml" is written to that file.
- A ```console block holds commands after `$ `, each followed by its output. A backslash continues a command.
- A command must exit with 0, unless it ends in a comment such as `# exits with 1`.
- In an output, a number matches any number, an id any id, and `...` anything. The width of a gap does not count.
- `memplane up` is left running once it is ready. The next `memplane up` of the same reader stops it first.

With MEMPLANE_REWRITE_GUIDES=1, the real outputs are written into the guide. One that has `...` stays if it matches.
"""

import difflib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from waiting import until

GUIDES = Path(__file__).parents[2] / "docs/guides"
# Every guide serves on port 8000, so those of one run must take turns in one test process.
ONE_AT_A_TIME = pytest.mark.xdist_group("guides")
SHOWN_FOLDER = "/home/you/demo"

_BLOCK = re.compile(r"^```(?P<language>\w*)(?P<options>[^\n]*)\n(?P<body>.*?)^```$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"\$ (?P<text>(?:[^\n]*\\\n)*[^\n]*)\n(?P<output>(?:(?!\$ )[^\n]*\n)*)")
_SERVER = re.compile(r"(\w+=\S* +)*memplane up\b(?!.*--help)")
_HEX_ID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,}"
# A replica's id is eight letters and digits. In a guide, only a digit or its label tells it from a word.
_SHOWN_ID = rf"{_HEX_ID}|(?:(?=[a-z]*\d)|(?<=Replica )|(?<=Replica: ))[0-9a-z]{{8}}"
_PRINTED_ID = rf"(?:{_HEX_ID}|[0-9a-z]{{8}})"
_NUMBER = r"\d+(?:[.,]\d+)*"
_VARYING = re.compile(
    rf"(?P<anything>\s*\.\.\.\s*)|(?P<id>(?<![0-9A-Za-z])(?:{_SHOWN_ID})(?![0-9A-Za-z]))"
    rf"|(?P<number>{_NUMBER})|(?P<rule>─+)|(?P<gap>\s+)|."
)
_PATTERNS = {"anything": ".*?", "id": _PRINTED_ID, "number": f"(?>{_NUMBER})", "rule": "─++", "gap": r"\s++"}


@dataclass(frozen=True)
class File:
    path: str
    text: str


@dataclass(frozen=True)
class Command:
    text: str
    output: str
    output_span: tuple[int, int]

    @property
    def status(self):
        stated = re.search(r"# exits with (\d+)$", self.text)
        return int(stated[1]) if stated else 0


@dataclass(frozen=True, kw_only=True)
class Substitution:
    """What a test runs in place of what the guide says, in commands and files."""

    old: str
    new: str
    why: str


@dataclass(frozen=True)
class Result:
    command: str
    status: int
    output: str


class Transcript(list):
    """A `Result` for each command. Since any number matches, a test checks the numbers that matter here."""

    def outputs(self, words):
        """Those of the commands that hold `words`, in order."""
        found = [result.output for result in self if words in result.command]
        assert found, f"No command holds {words!r}."
        return found


def code_blocks(name, language):
    return [block["body"] for block in _BLOCK.finditer((GUIDES / name).read_text()) if block["language"] == language]


def parse(text):
    assert not re.search(r"^[ >]+```", text, re.MULTILINE), "An indented block would not be run."
    steps = []
    for block in _BLOCK.finditer(text):
        title = re.search(r'title="([^"]+)"', block["options"])
        if title:
            steps.append(File(title[1], block["body"]))
        elif block["language"] == "console":
            assert block["body"].startswith("$ "), f"A console block must begin with a command:\n{block[0]}"
            commands = _COMMAND.finditer(text, *block.span("body"))
            steps += [Command(found["text"], found["output"], found.span("output")) for found in commands]
    return steps


def matches(shown, printed):
    parts = (_PATTERNS.get(part.lastgroup) or re.escape(part[0]) for part in _VARYING.finditer(shown.strip()))
    return re.fullmatch("".join(parts), printed.strip(), re.DOTALL) is not None


class Reader:
    """One bash shell in `folder`. On exit it stops all that it started. `prefix` is a command to run bash under."""

    def __init__(self, folder, environment=None, *, prefix=(), command_s=180, start_s=600):
        self.folder = Path(folder)
        self._prefix = prefix
        self._command_s = command_s
        self._start_s = start_s
        self._server = None
        self._num_commands = 0
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("MEMPLANE_")}
        self._environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._environment |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
        self._environment |= environment or {}

    def __enter__(self):
        self._scratch = tempfile.TemporaryDirectory(prefix="guide-")
        self._bash = subprocess.Popen(
            [*self._prefix, "bash", "--norc", "-o", "pipefail"],
            cwd=self.folder,
            env=self._environment,
            stdin=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        return self

    def __exit__(self, *error):
        started = self._processes()
        self._stop_server()
        for process in started | self._processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._bash.communicate()
        self._scratch.cleanup()

    def follow(self, name, *substitutions):
        """Takes every step of the guide, and fails at the first that goes wrong. Returns the `Transcript`."""
        path = GUIDES / name
        steps = parse(path.read_text())
        for each in substitutions:
            assert any(each.old in step.text for step in steps), f"{name} no longer has {each.old!r}."
            print(f"# {each.new!r} stands for {each.old!r}: {each.why}")
        is_rewriting = bool(os.environ.get("MEMPLANE_REWRITE_GUIDES"))
        transcript = Transcript()
        faults = []
        for index, step in enumerate(steps):
            text = step.text
            for each in substitutions:
                text = text.replace(each.old, each.new)
            if isinstance(step, File):
                self._write(step.path, text)
                continue
            result = self.run(text)
            transcript.append(result)
            if result.status != step.status:
                faults.append(f"$ {text}\nexited with {result.status}, not {step.status}:\n{result.output}")
            elif is_rewriting:
                _rewrite(path, index, step, result.output)
            elif not matches(step.output, result.output):
                faults.append(f"$ {text}\n{_difference(step.output, result.output)}")
            if faults and not is_rewriting:
                break
        if faults:
            pytest.fail("\n".join([f"In {name}:", *faults]), pytrace=False)
        return transcript

    def run(self, command):
        began_s = time.monotonic()
        self._num_commands += 1
        files = Path(self._scratch.name, str(self._num_commands))
        files.mkdir()
        (files / "output").touch()
        if _SERVER.match(command):
            status = self._start_server(command, files)
        else:
            self._send(command, files, "{script}; echo $? >{files}/status")
            self._wait(lambda: _line(files / "status"), command, files, self._command_s)
            status = int(_line(files / "status"))
        output = self._output(files)
        print(f"$ {command}\n{output}# status {status}, {time.monotonic() - began_s:.1f} s", flush=True)
        return Result(command, status, output)

    def _start_server(self, command, files):
        self._stop_server()
        # In the background, bash runs a script in a subshell. The server is that subshell's child.
        self._send(command, files, "( echo $BASHPID >{files}/pid; {script}; echo $? >{files}/status ) &")
        self._wait(
            lambda: _line(files / "status") or re.search(r"^Ready at .*\n", self._output(files), re.MULTILINE),
            command,
            files,
            self._start_s,
        )
        if _line(files / "status"):
            return int(_line(files / "status"))
        (self._server,) = psutil.Process(int(_line(files / "pid"))).children()
        return 0

    def _stop_server(self):
        if self._server is not None:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                self._server.terminate()
                self._server.wait(180)
            self._server = None

    def _send(self, command, files, form):
        """The command is sourced, so that its variables last, and a stray quote cannot swallow the next one."""
        (files / "script").write_text(f"{command}\n")
        quoted = shlex.quote(str(files))
        script = f". {quoted}/script </dev/null >{quoted}/output 2>&1"
        print(form.format(script=script, files=quoted), file=self._bash.stdin, flush=True)

    def _wait(self, is_done, command, files, limit_s):
        deadline_s = time.monotonic() + limit_s
        until(lambda: is_done() or self._bash.poll() is not None or time.monotonic() > deadline_s, limit_s + 60, 0.02)
        if not is_done():
            fault = f"took more than {limit_s} s" if self._bash.poll() is None else "ended the shell"
            pytest.fail(f"$ {command}\n{fault}:\n{self._output(files)}", pytrace=False)

    def _write(self, path, text):
        """In the shell's present folder, since the guide may have changed it."""
        target = Path(psutil.Process(self._bash.pid).cwd(), path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text)

    def _output(self, files):
        text = (files / "output").read_text(errors="replace").replace(str(self.folder), SHOWN_FOLDER)
        return "".join(f"{line.rstrip()}\n" for line in text.rstrip().splitlines())

    def _processes(self):
        """A daemon leaves the shell's family but stays in its session. Some of Ray's processes do the reverse."""
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getsid(process.pid) == self._bash.pid:
                    found.update([process, *process.children(recursive=True)])
        return found


def _line(path):
    """The file's one line, once that is whole."""
    text = path.read_text() if path.exists() else ""
    return text if text.endswith("\n") else ""


def _difference(shown, printed):
    """A printed line that matches one of the guide's is given as that one, so that only real differences show."""
    shown_lines = shown.splitlines()
    telling = [line for line in shown_lines if line.strip(" .")]
    lines = [next((each for each in telling if matches(each, line)), line) for line in printed.splitlines()]
    return "\n".join(difflib.unified_diff(shown_lines, lines, "the guide", "this run", lineterm=""))


def _rewrite(path, index, command, printed):
    """The guide is read again, since earlier rewrites and its author have moved things."""
    if "..." in command.output and matches(command.output, printed):
        return
    text = path.read_text()
    step = parse(text)[index]
    assert step.text == command.text, f"The steps of {path.name} changed during the run."
    start, end = step.output_span
    path.write_text(text[:start] + printed + text[end:])
