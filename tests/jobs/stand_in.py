"""Stands in for the `python` executable under launchers and shells, and starts in a moment.

It hands its arguments, folder, environment and streams to `forked.executable`'s server, passes
signals on to the fork that does the work, and ends as that does.
"""

import json
import os
import signal
import socket
import sys


def call(address, *arguments):
    with socket.socket(socket.AF_UNIX) as link, link.makefile("rw") as lines:
        link.connect(address)
        socket.send_fds(link, [b"."], [0, 1, 2])
        print(json.dumps([arguments, os.getcwd(), dict(os.environ)]), file=lines, flush=True)
        fork = int(lines.readline())
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: os.kill(fork, number))
        status = int(lines.readline() or 1)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(call(*sys.argv[1:]))
