"""Reinforcement learning with rollouts in vLLM. Each rank holds its share of the experts in both trainer and engine.

EP_MOE_VLLM=1 torchrun --standalone --nproc-per-node 2 examples/rl_with_vllm.py MODEL

Set VLLM_BATCH_INVARIANT=1 too, and the experts give the same bits in both. The toy task rewards even token ids.
"""

import argparse
import os

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The engine takes the weights from within this process.

import torch
import torch.distributed as dist
import vllm
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils.rnn import pad_sequence

from ep_moe.integrations.ddp import DistributedDataParallel
from ep_moe.integrations.transformers import from_pretrained, replay_routing, whole_weights
from ep_moe.training import clip_grad_norm_

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--samples", type=int, default=8, help="completions of a rank's prompt in each step")
parser.add_argument("--tokens", type=int, default=16, help="the length of a completion")
parser.add_argument("--lr", type=float, default=1e-5)
args = parser.parse_args()

model = from_pretrained(args.model, dtype=torch.float32, invariant=vllm.envs.VLLM_BATCH_INVARIANT)
mesh = init_device_mesh(model.device.type, (1, dist.get_world_size()), mesh_dim_names=("dp", "ep"))
policy = DistributedDataParallel(model, mesh)
optimizer = torch.optim.AdamW(policy.parameters(), lr=args.lr)
engine = vllm.LLM(
    args.model,
    dtype="bfloat16",
    distributed_executor_backend="external_launcher",
    data_parallel_size=dist.get_world_size(),
    enable_expert_parallel=True,
    # With compact_layers, the returned experts leave out the dense layers, as replay_routing expects.
    aux_output_config=dict(enable_return_routed_experts=True, compact_layers=True),
    max_model_len=8 + args.tokens,
    max_num_seqs=args.samples,
    max_num_batched_tokens=8 * args.samples,
    gpu_memory_utilization=0.3,
)
prompts = torch.Generator().manual_seed(dist.get_rank())


def roll_out(prompt, seed):
    """The sequences, their completions' logprobs in the engine, and the experts that each token took there."""
    sampling = vllm.SamplingParams(n=args.samples, max_tokens=args.tokens, ignore_eos=True, logprobs=0, seed=seed)
    (result,) = engine.generate(dict(prompt_token_ids=prompt), sampling, use_tqdm=False)
    sequences = torch.tensor([prompt + list(each.token_ids) for each in result.outputs])
    logprobs = [[sampled.logprob for at in each.logprobs for sampled in at.values()] for each in result.outputs]
    # vLLM's ids are unsigned. They must be signed before -1 can pad sequences of unequal lengths.
    experts = [torch.tensor(each.routed_experts.astype("int64")) for each in result.outputs]
    experts = pad_sequence(experts, batch_first=True, padding_value=-1)
    return sequences.to(model.device), torch.tensor(logprobs, device=model.device), experts


def logprobs_in_trainer(sequences):
    with torch.autocast(model.device.type, torch.bfloat16):
        logits = policy(sequences[:, :-1], use_cache=False).logits[:, -args.tokens :]
    return logits.float().log_softmax(-1).gather(-1, sequences[:, -args.tokens :, None]).squeeze(-1)


for step in range(args.steps):
    prompt = torch.randint(model.config.vocab_size, (8,), generator=prompts).tolist()
    seed = (step * dist.get_world_size() + dist.get_rank()) * args.samples
    sequences, rollout_logprobs, experts = roll_out(prompt, seed)
    rewards = (sequences[:, -args.tokens :] % 2 == 0).float().mean(1)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

    with replay_routing(model, experts):
        logprobs = logprobs_in_trainer(sequences)
    ratios = (logprobs - rollout_logprobs).exp()  # These correct for what gap remains.
    loss = -(ratios.clamp(max=2) * advantages[:, None]).mean()
    loss.backward()
    clip_grad_norm_(policy, 1.0)
    optimizer.step()
    optimizer.zero_grad()

    engine.collective_rpc("reload_weights", kwargs=dict(weights_iterator=whole_weights(model)))
    engine.reset_prefix_cache()

    means = torch.stack([rewards.mean(), (logprobs.detach() - rollout_logprobs).abs().mean()])
    dist.all_reduce(means)
    reward, gap = (means / dist.get_world_size()).tolist()
    if dist.get_rank() == 0:
        print(f"step {step}: reward {reward:.3f}, logprob gap {gap:.4f}", flush=True)
