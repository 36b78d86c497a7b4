"""The `memplane` command in a pseudo-terminal, as a person runs it."""

import os
import pty
import select
import subprocess

from live_cluster import MEMPLANE

SILENCE_S = 120


class Terminal:
    def __init__(self, *words, environment=None):
        self._screen, theirs = pty.openpty()
        self._unread = b""
        variables = os.environ | {"TERM": "dumb"} | (environment or {})
        command = ["env", "--default-signal=INT", MEMPLANE, *words]  # A background job's children ignore Ctrl-C.
        self.process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=variables)
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)

    def read_until(self, text):
        """What it has printed since the last call, as far as that text."""
        while text.encode() not in self._unread:
            assert select.select([self._screen], [], [], SILENCE_S)[0], f"No {text!r} in {self._unread!r}"
            try:
                self._unread += os.read(self._screen, 4096)
            except OSError:
                raise AssertionError(f"It ended with no {text!r} in {self._unread!r}") from None
        read, _, self._unread = self._unread.partition(text.encode())
        return read.decode() + text

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def answer(self, prompt, keys):
        self.read_until(prompt)
        self.type(keys)
