"""The limit on open files."""

import resource


def allow_many_sockets() -> None:
    """The usual soft limit of 1024 is too few for a benchmark's requests, or a cluster's ranks."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
