"""vLLM's MoE layers on our kernels and transports. vLLM calls `install` by itself if `EP_MOE_VLLM=1` is set."""

import functools
import importlib.util

from ep_moe.integrations.private.vllm import SERIES, VLLM


@functools.cache
def install() -> None:
    """Serve the MoE layers that this process builds from now on. Raises on a release of vLLM that we do not support."""
    if importlib.util.find_spec("vllm") is None:
        raise ModuleNotFoundError(f"this needs vLLM: pip install 'vllm=={SERIES}.*'", name="vllm")
    import vllm

    if not vllm.__version__.startswith(f"{SERIES}."):
        raise ImportError(
            f"EP_MOE_VLLM=1 needs vLLM {SERIES}, and this is {vllm.__version__}; "
            "install that release, upgrade ep_moe, or unset the variable"
        )
    VLLM.require()
    from ep_moe.integrations.vllm.method import patch_vllm

    patch_vllm()


__all__: list[str] = []
