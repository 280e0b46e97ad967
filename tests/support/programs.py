"""Servers and browsers that `make test-integration` installs, unless they are on the PATH."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import psutil

from tests.support.processes import ROOT, wait_until


def program(*names):
    path = os.pathsep.join([os.environ["PATH"], str(ROOT / ".venv/programs/bin")])
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    assert found, f"{names[0]} is not installed. Use make test-integration."
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(port, *command, **options):
    """Yields the address once `command` listens on `port` of loopback."""

    def is_listening():
        assert process.poll() is None, f"{command} has ended."
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options)
    try:
        wait_until(is_listening)
        yield f"http://127.0.0.1:{port}"
    finally:
        if process.poll() is None:
            for started in [process, *process.children(recursive=True)]:
                started.kill()
        process.wait()
