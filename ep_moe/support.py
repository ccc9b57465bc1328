"""The one table of features that cannot be combined. Every such refusal, and the table in the docs, comes from here."""

import re
from typing import NamedTuple

# Each feature, as an error message names it.
FEATURES = {
    "fp8": "precision='fp8'",
    "invariant": "invariant=True",
    "lora": "LoRA",
    "decoded_format": "NVFP4, int4, or fp8 in other blocks than 128 by 128",
    "custom_activation": "an activation of your own",
    "post_expert": "a post_expert",
    "norm": "a norm after each expert",
    "capacity": "a capacity_factor",
    "fp8_dispatch": "a transport with fp8=True",
    "chunks": "a transport with several chunks",
    "waves": "several waves",
    "borrow": "a transport with borrow=True",
    "own_transfers": "a transport with its own plan, dispatch or combine",
    "wide_nodes": "nodes of over 8 ranks",
    "phases": "Phases",
}


class Conflict(NamedTuple):
    first: str
    second: str
    reason: str


CONFLICTS = (
    Conflict("fp8", "lora", "the adapters have no fp8 kernels. An Fp8Weight as the base gives fp8 GEMMs"),
    Conflict("fp8", "decoded_format", "the fp8 tensor cores cannot apply those weights' scales"),
    Conflict("fp8", "custom_activation", "the fp8 kernels have the activation fused in"),
    Conflict("fp8", "post_expert", "the fp8 kernels do not keep the experts' outputs"),
    Conflict("fp8", "norm", "the norm's backward has no fp8 kernel"),
    Conflict("invariant", "custom_activation", "that function's rounding may depend on the batch"),
    Conflict("invariant", "post_expert", "that function's rounding may depend on the batch"),
    Conflict("invariant", "norm", "torch's sum over a row may round otherwise in another batch"),
    Conflict("invariant", "capacity", "the batch decides which tokens a capacity drops"),
    Conflict("invariant", "fp8_dispatch", "one device does not quantize its tokens"),
    Conflict("invariant", "phases", "Phases sums a row's experts before the row returns"),
    Conflict("phases", "chunks", "Phases runs one chunk. Give each part of the tokens a Phases of its own"),
    Conflict("borrow", "post_expert", "that function may hold state for the rank's own experts"),
    Conflict("waves", "own_transfers", "waves would bypass those methods, so it runs as one wave. Leave out waves"),
    Conflict("waves", "wide_nodes", "their counts do not fit in a header, so they run as one wave. Leave out waves"),
)


def require_compatible(**in_use: bool) -> None:
    """Raise if two of the features in use conflict. Each keyword is a key of `FEATURES`."""
    for feature in in_use:
        if feature not in FEATURES:
            raise KeyError(f"{feature} is no feature; add it to FEATURES")
    for first, second, reason in CONFLICTS:
        if in_use.get(first) and in_use.get(second):
            raise ValueError(f"{FEATURES[first]} cannot be combined with {FEATURES[second]}: {reason}")


def markdown_table() -> str:
    """The table in docs/api.md. `python -m ep_moe.support` prints it."""
    lines = ["| This | Does not combine with | Because |", "|---|---|---|"]
    for first, second, reason in CONFLICTS:
        lines.append(f"| {_as_code(FEATURES[first])} | {_as_code(FEATURES[second])} | {_as_code(reason)} |")
    return "\n".join(lines)


def _as_code(text: str) -> str:
    """Put the arguments in a text, which have `=` or `_` in them, between backticks."""
    return re.sub(r"\w+[=_][\w']+", r"`\g<0>`", text)


if __name__ == "__main__":
    print(markdown_table())
