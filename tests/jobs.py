"""Cases that need torchrun, each of which is a test of its own, though all that were selected share one job.

A case is words and numbers joined by hyphens. Its program is started as `PROGRAM FOLDER CASE...`, and loops over
`each_case`. The outcomes are files, so xdist's workers share them, whichever worker gets which case.
"""

import os
import subprocess
import uuid
from pathlib import Path

import filelock
import torch.distributed as dist
from processes import PROGRAMS, torchrun


def each_case(folder, cases):
    """For the program. Yields each case's words and a folder for it, and notes when all ranks have passed it."""
    for case in cases:
        yield [int(word) if word.isdigit() else word for word in case.split("-")], Path(folder, case)
        dist.barrier()
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{case}.passed").touch()


def shared_folder(request, name):
    """The same folder in all of xdist's workers, each of which has a subfolder of one folder for the whole run."""
    root = request.getfixturevalue("tmp_path_factory").getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    (root / name).mkdir(exist_ok=True)
    return root / name


def failure_of(request, program, ranks, *options, **variables):
    """For a test with a parameter `case`. Gives None if the case passes, and otherwise the end of its job's output.

    The job also runs the other selected cases of the same test function that have no outcome yet. It stops at the
    first failure, and the next test that lacks an outcome starts another job.
    """
    test = request.node
    case = test.callspec.params["case"]
    selected = [item.callspec.params["case"] for item in request.session.items if _is_sibling(item, test)]
    outcomes = shared_folder(request, f"outcomes of {test.originalname}")

    with filelock.FileLock(outcomes / ".lock"):
        while not (outcomes / case).exists():
            waiting = [other for other in selected if not (outcomes / other).exists()]
            folder = outcomes / uuid.uuid4().hex
            failure = _run(ranks, PROGRAMS / program, folder, *waiting, *options, **variables)
            passed = [other for other in waiting if (folder / f"{other}.passed").exists()]
            if failure is None and passed != waiting:
                failure = "the job ended without running this case"
            for other in passed:
                (outcomes / other).write_text("")
            if failure is not None:  # A job that fails after its last case is blamed on that case.
                (outcomes / waiting[min(len(passed), len(waiting) - 1)]).write_text(failure)
    return (outcomes / case).read_text() or None


def _is_sibling(item, test):
    return item.path == test.path and getattr(item, "originalname", None) == test.originalname


def _run(ranks, *arguments, **variables):
    try:
        result = torchrun(ranks, *arguments, **variables)
    except subprocess.TimeoutExpired as error:
        return f"the job was still running after {error.timeout} seconds"
    if result.returncode == 0:
        return None
    # torch starts each line of a rank's traceback with its number. The launcher's own lines would bury those.
    tracebacks = [line for line in result.stderr.splitlines() if line.startswith("[rank")]
    output = "\n".join(tracebacks) or result.stdout[-3000:] + result.stderr[-5000:]
    return f"the job exited with {result.returncode}\n{output[-20000:]}"
