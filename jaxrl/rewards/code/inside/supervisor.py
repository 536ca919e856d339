"""Reads a job and then tests from standard input, and answers each test on standard output, all as lines of JSON.

It is never told what a program should print or a function return, so a solution cannot find that in its memory.
"""

import contextlib
import gc
import json
import os
import shutil
import signal
import sys
import tempfile
import traceback
from typing import Any, NoReturn

from .isolation import confine_solution, end_with_parent, isolate_keeper, isolate_supervisor
from .solution import run_solution

_RESULT_FILE = 3


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    job["processes"] += isolate_supervisor(job["level"])
    os.environ.clear()
    os.environ.update(job["environment"])
    gc.freeze()  # or each solution's exit would walk, and so copy, all of this process's objects
    for line in sys.stdin.buffer:
        folder = tempfile.mkdtemp(dir=job["folder"])
        keeper = os.fork()
        if not keeper:
            test = json.loads(line)
            _become_solution(job, test, folder)
            # From here on this is the solution's process. It ends as a script does, after its threads.
            run_solution(job["code"], test, _RESULT_FILE)
            return
        _, status = os.waitpid(keeper, 0)
        shutil.rmtree(folder, ignore_errors=True)
        if os.WIFSIGNALED(status):  # With no namespace, a solution can kill its keeper.
            _answer("failed")
        elif status:
            sys.exit(1)


def _become_solution(job: "dict[str, Any]", test: "dict[str, Any]", folder: str) -> None:
    """Forks the keeper, and returns only in the child."""
    try:
        end_with_parent()
        given = _new_file(test.get("input", "").encode(errors="replace"))
        output = _new_file(b"")
        ready_reader, ready_writer = os.pipe()
        isolate_keeper(job["level"], folder, job["output_bytes"])
        os.chdir(folder)
        solution = os.fork()
        if solution:
            os.close(ready_writer)
            _keep(job, solution, ready_reader, output)
        os.environ.update(HOME=folder, TMPDIR=folder)
        tempfile.tempdir = folder
        # One byte more than is allowed shows that a solution wanted more.
        confine_solution(job["level"], job["seconds"], job["memory_bytes"], job["output_bytes"] + 1, job["processes"])
        os.write(ready_writer, b"1")
        _redirect(given, output, is_program=test["kind"] == "program")
    except Exception:
        traceback.print_exc()
        os._exit(1)


def _redirect(given: int, output: int, is_program: bool) -> None:
    """Gives the solution new standard streams, and closes every way to the trainer."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(given, 0)
    os.dup2(output if is_program else nowhere, 1)
    os.dup2(nowhere, 2)
    os.dup2(nowhere if is_program else output, _RESULT_FILE)
    os.closerange(_RESULT_FILE + 1, 256)
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        stream = open(number, "w" if number else "r", encoding="utf-8", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    sys.argv = ["solution.py"]


def _keep(job: "dict[str, Any]", solution: int, ready: int, output: int) -> NoReturn:
    """Waits for the solution, and answers. Exits with 1 if the solution's process could not be set up."""
    if not os.read(ready, 1):
        os._exit(1)
    was_stopped = False

    def stop(*_: object) -> None:
        nonlocal was_stopped
        was_stopped = True
        _kill_group(solution)

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, job["wall_seconds"])
    _, status, usage = os.wait4(solution, 0)
    signal.setitimer(signal.ITIMER_REAL, 0)
    _kill_group(solution)
    if was_stopped or usage.ru_utime + usage.ru_stime > job["seconds"]:
        _answer("timed out")
    elif status or os.fstat(output).st_size > job["output_bytes"]:
        _answer("failed")
    else:
        _answer("ended", os.pread(output, job["output_bytes"], 0).decode(errors="replace"))
    os._exit(0)


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _answer(outcome: str, output: str = "") -> None:
    print(json.dumps({"outcome": outcome, "output": output}), flush=True)


def _new_file(content: bytes) -> int:
    """A file, not a pipe: solutions ask for their input's size, and a limit on files then bounds the output.

    It is in memory where that can be, so that a full disk cannot pass for a wrong answer.
    """
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("stream")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    os.lseek(descriptor, 0, os.SEEK_SET)
    return descriptor
