"""New Python processes that skip the seconds of importing torch, by forking from a server."""

import atexit
import json
import os
import runpy
import subprocess
import sys
import tempfile
import warnings
from functools import cache
from importlib import import_module
from pathlib import Path

LIBRARIES = "torchrl.envs torchrl.objectives pandas numba scipy.stats plotly.io"


@cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-W", "ignore", "-P", __file__], **pipes)
    atexit.register(server.communicate)
    return server


def run(words, cwd, environment):
    """Like `subprocess.run` of Python with these arguments."""
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([words, cwd, environment, folder]), file=_server().stdin, flush=True)
        status = int(_server().stdout.readline())
        out, err = (Path(folder, name).read_text(encoding="utf-8") for name in "12")
    return subprocess.CompletedProcess(words, status, out, err)


def _serve():
    """Return a request in each child, and exit at the end of the input."""
    for name in LIBRARIES.split():
        import_module(name)
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def _become(words, cwd, environment, folder):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in 1, 2:
        os.dup2(os.open(Path(folder, str(number)), os.O_WRONLY | os.O_CREAT), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.warnoptions.clear()
    warnings.resetwarnings()
    while words[0].startswith("-W"):
        words = words if words[0] == "-W" else ["-W", words[0][2:], *words[1:]]
        sys.warnoptions.append(words[1])
        warnings._setoption(words[1])
        words = words[2:]
    if words[0] == "-c":
        Path(folder, "main.py").write_text(words[1], encoding="utf-8")
        words = [str(Path(folder, "main.py")), *words[2:]]
    first = cwd if words[0] == "-m" or words[0].startswith(folder) else str(Path(words[0]).parent)
    sys.path[:0] = [first, environment["PYTHONPATH"]]
    sys.argv = words[words[0] == "-m" :]
    if words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    _become(*_serve())
