"""The limit on a process's open files, which by default is about a thousand."""

import resource


def allow_many_sockets() -> None:
    """For a process that has one for each replica or client. Ray does this only under `ray.init`."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
