"""Time one rank's experts (sort, up, SwiGLU, down, weighted sum) beside other libraries', in bf16.

Prints a line of JSON for each case, which `summarize.py` reads.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import torch
from measure import SHAPES, Inputs, device_ms, graphed, kernel_spans, median_ms, random_inputs
from peers import RUNNERS, SITE, Runner
from torch import Tensor

DECODE_TOKENS = (1, 16, 128)


@torch.no_grad()
def in_fp32(inputs: Inputs, activation: Callable[[Tensor], Tensor]) -> Tensor:
    x, w13, w2, ids, weights = inputs
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, k = (ids == expert).nonzero(as_tuple=True)
        act = activation(x[tokens].float() @ w13[expert].float().T)
        out[tokens] += weights[tokens, k, None] * (act @ w2[expert].float().T)
    return out


def measure(runner: Runner, mode: str, inputs: Inputs, logits: Tensor) -> tuple[dict[str, Any], Callable[[], object]]:
    """The figures, and the work that they are of. `ms` may include waits for the host, and `device_ms` does not."""
    call, want = runner.bind(inputs, logits), in_fp32(inputs, runner.activation)
    infer = torch.no_grad()(call)
    result = {"error": round(float((infer() - want).norm() / want.norm()), 4)}
    if mode == "decode":
        return result | dict.fromkeys(["ms", "device_ms"], median_ms(graphed(infer), 40)), infer
    grad, leaves = torch.randn_like(inputs.x), [tensor for tensor in inputs if tensor.requires_grad]
    work = infer if mode == "fwd" else lambda: torch.autograd.grad(call(), leaves, grad)
    result["ms"] = median_ms(work, 150 if mode == "fwd" else 300)
    if not runner.syncs:
        result["device_ms"] = device_ms(work)
    if mode == "train":
        before, out = torch.cuda.memory_allocated(), call()
        result["saved_MiB"] = (torch.cuda.memory_allocated() - before - out.nbytes) >> 20
    return result, work


def run_here(name: str, shapes: list[str], modes: list[str]) -> None:
    runner = RUNNERS[name]()
    cases = [
        (shape, mode, tokens)
        for shape in shapes
        for mode in modes
        if mode in runner.modes
        for tokens in (DECODE_TOKENS if mode == "decode" else [SHAPES[shape].tokens])
    ]
    to_profile = []
    for shape, mode, tokens in cases:
        result, work = measure(runner, mode, *random_inputs(SHAPES[shape]._replace(tokens=tokens)))
        row = {"runner": name, "shape": shape, "mode": f"decode{tokens}" if mode == "decode" else mode, **result}
        if runner.syncs:
            to_profile.append((row, work))
        else:
            print(json.dumps(row), flush=True)
    for row, work in to_profile:  # last, because a profiler leaves launches slower
        print(json.dumps(row | {"device_ms": median(sum(kernel_spans(work)) for _ in range(3))}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--modes", nargs="+", choices=["fwd", "train", "decode"], default=["decode", "fwd", "train"])
    parser.add_argument("--compiled", action="store_true", help="skip the first pass, which only fills compiler caches")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        return run_here(args.runners[0], args.shapes, args.modes)

    paths = [SITE, SITE / "nvidia_cutlass_dsl/python_packages", os.environ.get("PYTHONPATH", "")]
    # SonicMoE must choose its tiles again when it has the GPU to itself.
    variables = dict(
        os.environ, PYTHONPATH=os.pathsep.join(map(str, paths)), QUACK_COMPILE_WORKERS="1", QUACK_FORCE_CACHE_UPDATE="1"
    )

    def run_apart(name: str, shapes: list[str], output: int | None) -> int:
        command = [sys.executable, __file__, "--here", "--runners", name, "--shapes", *shapes, "--modes", *args.modes]
        return subprocess.run(command, env=variables, stdout=output, stderr=output, check=False).returncode

    if not args.compiled:
        with ThreadPoolExecutor(8) as pool:
            for shape in args.shapes:
                for name in args.runners:
                    pool.submit(run_apart, name, [shape], subprocess.DEVNULL)
    if failed := [name for name in args.runners if run_apart(name, args.shapes, None)]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
