"""Runs Python scripts in processes that have their imports already, which saves a second or more for each."""

import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def forking_python(setup, environment=None):
    """Gives the words that take the place of `python` before a script. `setup` is code that has run by then.

    The script has its caller's folder and streams, and this environment. It is not its caller's child.
    """
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        path = f"{folder}/socket"
        command = [sys.executable, __file__, path, setup]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as server:
            assert server.stdout.readline() == b"ready\n"
            yield [sys.executable, "-I", "-S", str(Path(__file__).with_name("fork_client.py")), path]


def _serve(path, setup):
    """Until the standard input ends."""
    exec(setup, {})
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
            with listener.accept()[0] as client:
                if os.fork() == 0:
                    try:
                        _stand_in_for(client)
                    finally:
                        os._exit(0)


def _stand_in_for(client):
    def die_with_client():
        client.recv(1)
        os._exit(0)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, streams, _, _ = socket.recv_fds(client, 1 << 16, 3)
    folder, *sys.argv = request.decode().split("\0")
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    threading.Thread(target=die_with_client, daemon=True).start()
    status = _run_script()
    sys.stdout.flush()
    client.send(bytes([status]))


def _run_script():
    """Ends it as Python would, and returns its exit status."""
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if not isinstance(ending.code, str):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    _serve(*sys.argv[1:])
