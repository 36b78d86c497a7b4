"""`fork_client.py SOCKET SCRIPT ARGUMENT...` stands in for that script, which a fork server runs on its streams."""

import os
import socket
import sys

path, *command = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as server:
    server.connect(path)
    socket.send_fds(server, ["\0".join([os.getcwd(), *command]).encode()], [0, 1, 2])  # noqa: PTH109 - It loads sooner.
    status = server.recv(1)
os._exit(status[0] if status else 1)
