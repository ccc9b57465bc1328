"""The entry point of ep_moe's plug-in for vLLM, which vLLM calls in each of its processes.

It is a package of its own for two reasons. With the switch off, vLLM then imports nothing of ep_moe. And vLLM only logs
an entry point that fails to import, so everything that can fail must come later, within the call.
"""

import os


def register() -> None:
    switch = os.environ.get("EP_MOE_VLLM", "")
    if switch in ("", "0"):
        return
    if switch != "1":
        raise ValueError(f"EP_MOE_VLLM must be 1 or 0, not {switch!r}")
    from ep_moe.integrations.vllm import install

    install()
