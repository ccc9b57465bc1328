"""The engine as a trainer's source of rollouts."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from engines import (
    DEVICE,
    PROMPTS,
    generate,
    is_ours,
    layers_of,
    logprobs_of,
    on_ranks,
    record_calls,
    start_engine,
    write_model,
)
from torch.nn.utils.rnn import pad_sequence

from ep_moe.integrations import transformers as ours

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
GRPOTrainer = trl.GRPOTrainer  # TRL imports it on first use, which should be once and not on each rank.
Trainer = ours.Trainer

EXAMPLE = Path(__file__).parents[3] / "examples/rl_with_vllm.py"
INVARIANT_ENGINES = {
    "one_rank": (1, {}),
    "tensor_expert": (2, dict(tensor_parallel_size=2, enable_expert_parallel=True)),
    "data_expert": (2, dict(data_parallel_size=2, enable_expert_parallel=True)),
}


@pytest.mark.parametrize("layout", INVARIANT_ENGINES)
def test_an_invariant_layer_has_the_bits_of_a_trainer_on_other_ranks(layout, tmp_path):
    ranks, settings = INVARIANT_ENGINES[layout]
    write_model(tmp_path, num_experts_per_tok=4)

    def serve(_):
        engine = start_engine(tmp_path, dtype="bfloat16", **settings)
        calls = record_calls(engine)
        generate(engine, tokens=3)
        return calls

    calls = [call for calls in on_ranks(ranks, serve, VLLM_BATCH_INVARIANT=1) for call in calls if call.layer == 1]
    x, ids, weights, served = (torch.cat(parts) for parts in list(zip(*calls, strict=True))[1:])
    assert len(x) >= sum(map(len, PROMPTS))

    def train(rank):
        """All the engine's steps are one batch here, which is dealt out over the ranks."""
        model = ours.from_pretrained(tmp_path, dtype=torch.bfloat16, invariant=True).train()
        mine = slice(rank, None, dist.get_world_size())
        output = model.model.layers[1].mlp.experts(*(part[mine].to(DEVICE) for part in (x, ids.long(), weights)))
        assert output.requires_grad
        assert torch.equal(output.cpu(), served[mine])

    for count in (1, 3):
        on_ranks(count, train)


def test_the_returned_experts_steer_a_trainer_to_the_engines_logprobs(tmp_path):
    """The engine has a bias on its choice of experts that the trainer lacks, so only a replay makes them agree."""
    served = write_model(tmp_path, "glm4_moe", num_hidden_layers=3, first_k_dense_replace=1)
    for layer in served.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias.copy_(torch.arange(6) / 10)
    served.save_pretrained(tmp_path)

    def on_rank(_):
        returning = dict(enable_return_routed_experts=True, compact_layers=True)
        completions = generate(start_engine(tmp_path, aux_output_config=returning), temperature=1)
        model = ours.from_pretrained(tmp_path, dtype=torch.float32)
        for layer in model.model.layers[1:]:
            layer.mlp.gate.e_score_correction_bias.zero_()
        rows = [torch.tensor(prompt + list(each.token_ids)) for prompt, each in zip(PROMPTS, completions, strict=True)]
        sequences = pad_sequence(rows, batch_first=True).to(DEVICE)
        experts = [torch.tensor(each.routed_experts.astype("int64")) for each in completions]

        def largest_gap():
            logprobs = model(sequences[:, :-1]).logits.log_softmax(-1).gather(2, sequences[:, 1:, None])[..., 0].cpu()
            return max(
                (row[len(prompt) - 1 :][:4] - logprobs_of(each)).abs().max()
                for row, prompt, each in zip(logprobs, PROMPTS, completions, strict=True)
            )

        assert largest_gap() > 0.05
        with ours.replay_routing(model, pad_sequence(experts, batch_first=True, padding_value=-1)):
            assert largest_gap() < 1e-4

    on_ranks(1, on_rank)


@pytest.mark.parametrize("adapter", [False, True], ids=["all_weights", "lora"])
def test_grpo_gives_its_engine_the_experts_of_all_ranks(adapter, tmp_path):
    write_model(tmp_path / "model")
    start = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")

    class Tuner(Trainer, GRPOTrainer):
        pass

    def on_rank(rank):
        arguments = trl.GRPOConfig(
            tmp_path / "tuned",
            use_vllm=True,
            vllm_mode="colocate",
            vllm_max_model_length=32,
            use_cpu=DEVICE == "cpu",
            bf16=False,
            max_steps=1,
            learning_rate=0.02,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=3,
            save_strategy="no",
        )
        lora = peft.LoraConfig(
            target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
        )
        trainer = Tuner(
            model=ours.from_pretrained(tmp_path / "model", dtype=torch.float32),
            reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
            args=arguments,
            train_dataset=datasets.Dataset.from_dict(dict(prompt=["w3 w4", "w5 w6 w7"])),
            peft_config=lora if adapter else None,
        )
        trainer.train()
        trainer.save_model()
        trainer.vllm_generation.sync_weights()

        tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / ("model" if adapter else "tuned"))
        if adapter:
            tuned = peft.PeftModel.from_pretrained(tuned, tmp_path / "tuned").merge_and_unload()
        layers = layers_of(trainer.vllm_generation.llm)
        for layer, block, first in zip(layers, tuned.model.layers, start.model.layers, strict=True):
            want = block.mlp.experts
            changes = (want.down_proj - first.mlp.experts.down_proj).abs().amax((1, 2))
            assert is_ours(layer)
            assert (changes > 1e-3).sum() > 3  # A rank holds only three of the experts.
            for got, matrix in ((layer.w13_weight, want.gate_up_proj), (layer.w2_weight, want.down_proj)):
                torch.testing.assert_close(got.cpu(), matrix.to(got.dtype))

    on_ranks(2, on_rank)


def test_the_example_raises_its_reward(tmp_path):
    write_model(tmp_path)

    def on_rank(_):
        sys.argv = [str(EXAMPLE), str(tmp_path), "--steps=6", "--tokens=2", "--lr=0.03"]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            kept = runpy.run_path(str(EXAMPLE))
        assert all(map(is_ours, layers_of(kept["engine"])))
        return output.getvalue()

    report = on_ranks(2, on_rank)[0]
    steps = [(float(reward), float(gap)) for reward, gap in re.findall(r"reward (\S+), logprob gap (\S+)", report)]
    rewards, gaps = zip(*steps, strict=True)
    assert len(steps) == 6
    assert rewards[0] < 0.7
    assert max(rewards[-2:]) > 0.85
    assert max(gaps) < 0.05  # An engine that kept its first weights would be off by over ten times that.
