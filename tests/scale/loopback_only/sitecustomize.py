"""On PYTHONPATH, this stops Python from reaching beyond loopback or for a Prometheus, and notes each attempt."""

import os
import sys


def _refuse(event, args):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(args[1], tuple)):
        host = args[0] if event == "socket.getaddrinfo" else args[1][0]
        is_prometheus = (args[1] if event == "socket.getaddrinfo" else args[1][1]) == 9090
        if is_prometheus or host not in (None, "", "localhost", "127.0.0.1", "::1", b"127.0.0.1", os.uname().nodename):
            with open(os.environ["ATTEMPTS"], "a") as file:  # noqa: PTH123
                print(host, sys.orig_argv[:3], file=file)
            raise OSError("only loopback may be reached")


sys.addaudithook(_refuse)
