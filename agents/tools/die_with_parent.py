"""`python die_with_parent.py COMMAND...` becomes COMMAND, which cannot outlive the other end of its standard input.

A worker that is killed cannot stop its tool servers. So a watcher stays behind in each server's process group, sleeps
until the worker's end of the pipe closes, and then kills the group.
"""

import os
import select
import signal
import sys
import time

GRACE_S = 2


def watch() -> None:
    os.close(1)  # The worker learns of the server's death from this pipe's end.
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.poll()
    time.sleep(GRACE_S)
    os.killpg(0, signal.SIGKILL)


def main(command: list[str]) -> None:
    if os.getpgrp() != os.getpid():
        os.setsid()
    if os.fork() == 0:
        if os.fork() == 0:  # Twice, so that the server finds no child that it did not start.
            watch()
        os._exit(0)
    os.wait()
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])
