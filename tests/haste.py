"""What makes the suite faster on a small machine, and changes no result."""

import dataclasses
import os
import runpy
from pathlib import Path

import torch


def share_the_cores(worker, workers):
    torch.set_num_threads(max(torch.get_num_threads() // workers, 1))
    if hasattr(os, "sched_setaffinity") and not torch.cuda.is_available():
        # gloo's threads spin while they wait for one another, which on few cores slows a collective severalfold.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[worker % len(cores) :: workers])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def collect_garbage_less_often():
    """In this process, and in each that it starts."""
    startup = Path(__file__).parent / "startup"
    runpy.run_path(str(startup / "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(startup), os.environ.get("PYTHONPATH")]))


def trim_the_interpreter():
    """It checks overflows and ignores the result, and patches the language anew for each call within a kernel."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
