"""A `python` whose processes are forks of one that has imported torch and transformers, to spare that time.

They are real processes, with the command's arguments, variables, folder, streams, signals and exit status. But they
share a hash seed, and what a library reads on import is settled. So each way to launch keeps a test on a fresh Python.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

IMPORTED = """ascend_recipes.memory.plan common.training.report common.training.trainer deepspeed
    deepspeed.runtime.zero.muon.muon_optimizer matplotlib.figure networkx openai openpyxl torch._inductor.compile_fx
    torch.distributed.run torch.utils.cpp_extension torch.utils.tensorboard transformers.models.qwen2.modeling_qwen2
    transformers.models.qwen3.modeling_qwen3"""


@functools.cache
def variables(inside=(), **on_import):
    """Those with which `run.sh` and torchrun start such processes.

    `on_import` is added to the first one's, and `inside` are the words that come before its command.
    """
    from tests.helpers.support import script  # not at the top: `ask` runs with the standard library alone

    folder = tempfile.TemporaryDirectory()
    address, python = Path(folder.name, "socket"), Path(folder.name, "python")
    env = {**os.environ, "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", **on_import}
    command = [*inside, sys.executable, "-uP", __file__, "serve", address]
    server = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(folder.cleanup)
    atexit.register(server.stdin.close)
    assert server.stdout.readline() == b"ready\n"
    script(python, f'exec {shlex.join([sys.executable, "-IS", __file__, "ask", str(address)])} "$@"')
    return {"PYTHON": str(python), "PYTHON_EXEC": str(python)}


def with_warm_children(variables):
    """Return those variables, and one by which a fork's `sys.executable` starts forks too."""
    return variables | {"WARM_EXECUTABLE": variables["PYTHON"]}


def ask(address, *argv):
    """Stand in for the fork: pass signals on to it, and end as it ends."""
    while argv[0] in ("-u", "-P"):
        argv = argv[1:]
    if argv[0].startswith("-"):
        os.execv(sys.executable, [sys.executable, *argv])
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b" "], [0, 1, 2])
    connection.sendall(json.dumps([argv, dict(os.environ), str(Path.cwd())]).encode() + b"\n")
    answers = connection.makefile()
    fork = int(answers.readline())

    def pass_on(number, _):
        with contextlib.suppress(ProcessLookupError):
            os.kill(fork, number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, pass_on)
    if (status := int(answers.readline())) < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def import_for_the_forks():
    """Import the slow libraries once, so that no fork of this process has to."""
    gc.disable()  # importing makes a million objects, and no garbage
    importlib.import_module("ascend_recipes.devices.quantize").import_without_the_hub()
    for name in IMPORTED.split():
        importlib.import_module(name)
    importlib.import_module("deepspeed.ops.op_builder.builder")._cpu_info()  # it takes a second, and is cached
    gc.freeze()
    gc.enable()


def serve(address):
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    given = dict(os.environ)
    import_for_the_forks()
    set_on_import = dict(os.environ.items() - given.items())
    connection = next_caller(address)
    streams = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile() as request:
        sys.argv, env, folder = json.loads(request.readline())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if fork := os.fork():
        watch(fork, connection)
    connection.close()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(set_on_import | env)
    sys.executable = env.get("WARM_EXECUTABLE", sys.executable)
    if simulator := sys.modules.get("torch_npu"):
        simulator.read_settings()
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


def next_caller(address):
    """Returns in a fork, once for each caller. The first process ends when the tests close its input."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        print("ready")
        while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()
    os._exit(0)


def watch(fork, connection):
    """Tell the caller how the fork ends, and kill it if the caller is killed first."""

    def follow_the_caller():
        with contextlib.suppress(OSError):
            connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(fork, signal.SIGKILL)

    try:
        threading.Thread(target=follow_the_caller).start()
        connection.sendall(b"%d\n" % fork)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    finally:
        os._exit(0)


if __name__ == "__main__":
    {"ask": ask, "serve": serve}[sys.argv[1]](*sys.argv[2:])
