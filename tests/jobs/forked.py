"""Python processes that start in a moment, as forks of one that has imported torch and heterps."""

import atexit
import contextlib
import ctypes
import functools
import json
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import heterps

PYTHONPATH = os.pathsep.join(
    [
        str(Path(__file__).parents[1]),
        str(Path(heterps.__file__).parents[1]),
        *os.environ.get("PYTHONPATH", "").split(os.pathsep),
    ]
)


@functools.cache
def context():
    """For `multiprocessing`. Asking NVML for the GPUs keeps CUDA unstarted, as a fork needs it."""
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["jobs.preloaded"])
    with mock.patch.dict(
        os.environ, PYTHONPATH=PYTHONPATH, OMP_NUM_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1"
    ):
        multiprocessing.forkserver.ensure_running()
    return server


class Python:
    """Like `subprocess.Popen([sys.executable, *arguments])`, for a script, `-m` or `-c`.

    Its output is text in two pipes, or else goes to the end of the file `log`. A fork has one torch
    thread. It cannot show what a process imports, or take variables that libraries read on loading.
    """

    def __init__(self, arguments, environment=None, log=None):
        self.args = list(map(str, arguments))
        pipes = [] if log else [context().Pipe(duplex=False) for _ in range(2)]
        outputs = log or [writer for _, writer in pipes]
        settings = dict(os.environ | (environment or {}))
        self._process = context().Process(target=_run, args=(self.args, settings, outputs))
        self._process.start()
        self.pid = self._process.pid
        self.stdout, self.stderr = [_as_file(*pipe) for pipe in pipes] or (None, None)

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def communicate(self, timeout):
        said = {self.stdout: b"", self.stderr: b""}
        reading, deadline = list(said), time.monotonic() + timeout
        while reading:
            ready, _, _ = select.select(reading, [], [], max(0, deadline - time.monotonic()))
            if not ready:
                raise subprocess.TimeoutExpired(self.args, timeout, *said.values())
            for pipe in ready:
                said[pipe] += (more := os.read(pipe.fileno(), 2**16))
                if not more:
                    reading.remove(pipe)
        self.wait(max(1, deadline - time.monotonic()))
        return tuple(output.decode() for output in said.values())

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in filter(None, (self.stdout, self.stderr)):
            pipe.close()
        self.wait()


def _as_file(reader, writer):
    with reader, writer:
        return open(os.dup(reader.fileno()))


def _run(arguments, environment, outputs):
    if isinstance(outputs, list):
        streams = [os.dup(pipe.fileno()) for pipe in outputs]
        for pipe in outputs:
            pipe.close()
    else:
        streams = [os.open(outputs, os.O_WRONLY | os.O_APPEND | os.O_CREAT) for _ in range(2)]
    try:
        _act_as_python(arguments, environment, [os.open(os.devnull, os.O_RDONLY), *streams])
    finally:
        atexit._run_exitfuncs()


def _act_as_python(arguments, environment, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = open(0)  # noqa: SIM115
    os.environ.clear()
    os.environ.update(environment)
    match arguments[arguments[0] == "-u" :]:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case [script, *rest]:
            sys.argv = [script, *rest]
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")


@functools.cache
def executable():
    """The path of a program that acts as `python` does, by way of a fork. See `stand_in`."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := str(folder / "socket"))
        listener.listen(64)
        context().Process(target=_serve, args=(listener,), daemon=True).start()
    line = [sys.executable, "-IS", str(Path(__file__).with_name("stand_in.py")), address]
    (program := folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join(line)} "$@"\n')
    program.chmod(0o755)
    return str(program)


def _serve(listener):
    """Tells each caller its fork's pid, and then its status. A fork dies with its caller."""
    tests, links = multiprocessing.parent_process().sentinel, {}
    while tests not in (ready := select.select([tests, listener, *links], [], [], 0.02)[0]):
        for link in ready:
            if link is not listener:
                os.kill(links[link], signal.SIGKILL)
                continue
            link = listener.accept()[0]
            streams = socket.recv_fds(link, 1, 3)[1]
            with link.makefile() as lines:
                request = json.loads(lines.readline())
            if (fork := os.fork()) == 0:
                for other in (listener, link, *links):
                    other.close()
                _stand_in(*request, streams)
            for stream in streams:
                os.close(stream)
            links[link] = fork
            _tell(link, fork)
        for link, fork in list(links.items()):
            ended, status = os.waitpid(fork, os.WNOHANG)
            if ended:
                with link:
                    _tell(link, os.waitstatus_to_exitcode(status))
                del links[link]


def _tell(link, number):
    with contextlib.suppress(OSError):
        link.sendall(b"%d\n" % number)


def _stand_in(arguments, folder, environment, streams):
    status = 1
    try:
        multiprocessing.current_process().daemon = False
        os.chdir(folder)
        _act_as_python(arguments, environment, streams)
        status = 0
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
        else:
            status = ending.code or 0
    except BaseException:
        traceback.print_exc()
    ctypes.pythonapi.Py_Exit(status)  # The interpreter's whole ending, which a fork would skip.
