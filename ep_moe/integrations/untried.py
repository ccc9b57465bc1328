"""Keeps the kernels that have never run on a GPU from being a host's default there. `backend="triton"` chooses them."""

import logging
from collections.abc import Iterable

import torch

from ep_moe.activation import FusedActivation, SwiGLU
from ep_moe.formats import Format
from ep_moe.options import ExpertOptions

_FORMATS_THAT_HAVE_RUN = {"fp8", "mxfp4"}


def for_formats(options: ExpertOptions, formats: Iterable[Format]) -> ExpertOptions:
    """The options for a checkpoint in these `formats`. Raises if they do not combine."""
    others = {each.name for each in formats} - _FORMATS_THAT_HAVE_RUN
    options.check(decoded_format=bool(others))
    if not (others and _is_default_on_a_gpu(options)):
        return options
    logging.getLogger("ep_moe").warning(
        "The experts run on the slower torch backend, because the kernels for %s have never run on a GPU. To use "
        "them, pass backend='triton'",
        min(others),
    )
    return options._replace(backend="torch")


def for_activation(options: ExpertOptions, recognized: FusedActivation | None) -> FusedActivation | None:
    """None if the host's own code is to run between the GEMMs. fp8 and invariance are possible only without that."""
    must_fuse = options.precision == "fp8" or options.invariant
    if isinstance(recognized, SwiGLU) or must_fuse or not _is_default_on_a_gpu(options):
        return recognized
    return None


def _is_default_on_a_gpu(options: ExpertOptions) -> bool:
    return options.backend == "auto" and torch.cuda.is_available()
