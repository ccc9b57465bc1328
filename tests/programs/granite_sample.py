"""Compare the Triton kernels with the oracle on real Granite experts and their real inputs.

granite_sample.py save FILE     on a machine that can download the model; writes about 20 MB
granite_sample.py check FILE    on a machine with a GPU
"""

import inspect
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).parent.parent))
from cases import Problem, assert_close

from ep_moe import fused_experts, reference
from ep_moe.cli.run import DEFAULT_MODEL

LAYERS, EXPERTS, TOKENS = (3, 22), 3, 512


def save(path):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.bfloat16)
    tokens = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)(inspect.getsource(inspect), return_tensors="pt")
    sample = {}

    def keep(layer, module, x, ids, weights):
        busiest = ids.flatten().bincount().topk(EXPERTS).indices
        renumbered = torch.full((module.num_experts,), -1).scatter(0, busiest, torch.arange(EXPERTS))
        tensors = dict(
            x=x,
            ids=renumbered[ids],
            weights=weights.float(),
            w13=module.gate_up_proj[busiest],
            w2=module.down_proj[busiest],
        )
        sample.update({f"{layer}/{name}": tensor.clone() for name, tensor in tensors.items()})

    for layer in LAYERS:
        experts = model.model.layers[layer].block_sparse_moe.experts
        experts.register_forward_pre_hook(lambda module, args, layer=layer: keep(layer, module, *args))
    with torch.no_grad():
        model(tokens.input_ids[:, :TOKENS])
    save_file(sample, path)


def check(path):
    sample = load_file(path, "cuda")
    for dtype in (torch.bfloat16, torch.float32):
        for layer in LAYERS:
            problem = Problem(TOKENS, 1024, 512, EXPERTS, 1, dtype)
            for name in ("x", "ids", "weights", "w13", "w2"):
                tensor = sample[f"{layer}/{name}"]
                problem[name] = tensor.to(dtype) if tensor.dtype == torch.bfloat16 else tensor
            got, want = problem.solve(fused_experts, backend="triton"), problem.exact()
            print(
                dtype,
                f"layer {layer}:",
                *(f"{name} {reference.relative_error(got[name], want[name]):.1e}" for name in want),
            )
            assert_close(got, want, dtype)


if __name__ == "__main__":
    {"save": save, "check": check}[sys.argv[1]](sys.argv[2])
