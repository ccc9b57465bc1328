"""Going on without a Hopper kernel that the installed Triton cannot build. Gluon changes with each release."""

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_fallback(
    hopper: Callable[Arguments, Result], plain: Callable[Arguments, Result]
) -> Callable[Arguments, Result]:
    """`hopper`, until it first fails on arguments that `plain` can take. From then on, `plain`."""
    works = True

    @functools.wraps(hopper)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        nonlocal works
        if not works:
            return plain(*args, **kwargs)
        try:
            return hopper(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's front end, its passes, ptxas and its launcher each raise their own kinds.
            result = plain(*args, **kwargs)
            works = False
            report_loss(f"the Hopper kernel for {hopper.__name__}", error)
            return result

    return call


def report_loss(kernels: str, error: Exception) -> None:
    import triton

    while isinstance(error.__cause__, Exception):  # Triton wraps an error once for each function that it passes.
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    logging.getLogger("ep_moe").warning(
        "Triton %s cannot build %s, so plain Triton takes over. That makes large batches up to a fifth slower; "
        "Triton 3.6 to 3.9 are known to work. %s: %s",
        triton.__version__,
        kernels,
        type(error).__name__,
        last_line,
    )
