"""How far a trainer's logprobs are from those of vLLM's rollout, in bf16, with its own routing and with the rollout's.

python benchmarks/rollout_gap.py                                          vLLM's experts
EP_MOE_VLLM=1 python benchmarks/rollout_gap.py                            ours
EP_MOE_VLLM=1 VLLM_BATCH_INVARIANT=1 python benchmarks/rollout_gap.py     ours, invariant on both sides
"""

import argparse
import os

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch
import vllm
from torch.nn.utils.rnn import pad_sequence

from ep_moe.cli.run import DEFAULT_MODEL
from ep_moe.integrations.transformers import from_pretrained, record_routing, replay_routing

TOPICS = ["rivers", "chess", "bread", "the moon", "compilers", "bees", "jazz", "glaciers"]
OPENINGS = ["A short story about {}:", "Three facts about {}. First,"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=16, help="the length of each of the 16 completions")
    args = parser.parse_args()

    prompts = [opening.format(topic) for topic in TOPICS for opening in OPENINGS]
    engine = vllm.LLM(
        args.model,
        dtype="bfloat16",
        max_model_len=32 + args.tokens,
        max_num_seqs=len(prompts),
        gpu_memory_utilization=0.4,
        aux_output_config=dict(enable_return_routed_experts=True, compact_layers=True),
    )
    sampling = vllm.SamplingParams(max_tokens=args.tokens, ignore_eos=True, logprobs=0)
    results = engine.generate(prompts, sampling, use_tqdm=False)
    completions = [result.outputs[0] for result in results]
    in_engine = torch.tensor(
        [sampled.logprob for each in completions for at in each.logprobs for sampled in at.values()]
    )
    experts = [torch.tensor(each.routed_experts.astype("int64")) for each in completions]
    experts = pad_sequence(experts, batch_first=True, padding_value=-1)

    model = from_pretrained(args.model, dtype=torch.bfloat16, invariant=vllm.envs.VLLM_BATCH_INVARIANT)
    rows = [torch.tensor([*result.prompt_token_ids, *result.outputs[0].token_ids]) for result in results]
    sequences = pad_sequence(rows, batch_first=True).to(model.device)

    @torch.no_grad()
    def report(name: str) -> None:
        logits = model(sequences[:, :-1], use_cache=False).logits.float()
        logprobs = logits.log_softmax(-1).gather(2, sequences[:, 1:, None])[..., 0].cpu()
        in_trainer = torch.cat([own[: len(row) - 1][-args.tokens :] for own, row in zip(logprobs, rows, strict=True)])
        gaps = (in_trainer - in_engine).abs()
        print(f"{name}: the gap's mean is {gaps.mean():.4f} and its largest {gaps.max():.3f}, over {len(gaps)} tokens")

    with record_routing(model) as record:
        report("Own routing")
    differs = (record.ids.cpu().sort().values != experts.sort().values).any(-1)[experts[..., 0] >= 0]
    print(f"The trainer chose other experts in {differs.float().mean():.1%} of the tokens' layers")
    with replay_routing(model, experts):
        report("Replayed routing")


if __name__ == "__main__":
    main()
