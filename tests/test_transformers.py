import copy
import re

import pytest
import torch
from cases import assert_close

from ep_moe import integrations, simulate
from ep_moe.cli import main

transformers = pytest.importorskip("transformers")
from_pretrained, parallelize = integrations.transformers.from_pretrained, integrations.transformers.parallelize

COMMON = dict(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    num_experts_per_tok=2,
    initializer_range=0.1,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
FAMILIES = {
    "granitemoe": dict(num_local_experts=6),
    "mixtral": dict(num_local_experts=12),  # experts.10 sorts before experts.2
    "qwen3_moe": dict(num_experts=6, moe_intermediate_size=8),
    "olmoe": dict(num_experts=3),
    "deepseek_v3": dict(
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        moe_intermediate_size=8,
        first_k_dense_replace=1,
        q_lora_rank=8,
        kv_lora_rank=8,
        qk_rope_head_dim=4,
        qk_nope_head_dim=4,
        v_head_dim=4,
    ),
}


def tiny_model(family, **sizes):
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | sizes)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def logits_and_gradients(model, tokens):
    logits = model(tokens).logits
    logits.square().sum().backward()
    return dict(logits=logits) | {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("way", "ranks"), [("from_pretrained", 1), ("from_pretrained", 4), ("parallelize", 2)])
def test_logits_and_gradients(family, way, ranks, tmp_path):
    plain, tokens = tiny_model(family), torch.randint(3, 64, (ranks, 9))
    plain.save_pretrained(tmp_path, max_shard_size="40KB")

    def on_rank(group):
        model = (
            from_pretrained(tmp_path, group) if way == "from_pretrained" else parallelize(copy.deepcopy(plain), group)
        )
        assert type(model) is type(plain)
        experts = [p for name, p in model.named_parameters() if ".experts." in name]
        assert all(p.untyped_storage().nbytes() == p.nbytes for p in experts)
        return logits_and_gradients(model, tokens[group.rank(), None])

    results = simulate(on_rank, ranks)
    parts = {name: [result[name] for result in results] for name in results[0]}
    got = {name: torch.cat(p) if name == "logits" or ".experts." in name else sum(p) for name, p in parts.items()}
    assert_close(got, logits_and_gradients(plain, tokens), torch.float32)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_a_rank_reads_only_its_experts(family, tmp_path):
    from ep_moe.integrations.transformers.checkpoint import read_share

    plain = tiny_model(family, num_local_experts=6)
    plain.save_pretrained(tmp_path)
    share = read_share([str(tmp_path / "model.safetensors")], 6, range(2, 4))
    experts = sum(p.numel() for name, p in plain.named_parameters() if ".experts." in name)
    assert sum(t.numel() for t in share.values()) == plain.num_parameters() - experts + experts // 3


def test_options_reach_transformers(tmp_path):
    plain = tiny_model("mixtral")
    plain.generation_config.max_new_tokens = 7
    plain.save_pretrained(tmp_path, variant="small")
    options = dict(dtype=torch.bfloat16, attn_implementation="eager", router_jitter_noise=0.5, variant="small")
    model = simulate(lambda group: from_pretrained(tmp_path, group, **options), 2)[0]
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert (model.config.router_jitter_noise, model.generation_config.max_new_tokens) == (0.5, 7)
    with pytest.raises(NotImplementedError, match="lose the others"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("family", "sizes", "error", "message"),
    [
        ("llama", {}, ValueError, "LlamaForCausalLM is not a Mixture-of-Experts model"),
        ("gpt_oss", dict(num_local_experts=4), NotImplementedError, "GptOssExperts.*has_bias=True, is_transposed=True"),
        ("mixtral", dict(hidden_act="gelu"), NotImplementedError, "the activation GELU"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(family, sizes, error, message):
    with pytest.raises(error, match=message):
        simulate(lambda group: parallelize(tiny_model(family, **sizes), group), 1)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_damaged_shard_is_named(damage, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path, max_shard_size="40KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    damage(shard)
    with pytest.raises(OSError, match=shard.name):
        simulate(lambda group: from_pretrained(tmp_path, group), 2)


@pytest.mark.parametrize("ranks", [2, 4])
def test_run_with_ranks_that_finish_at_different_steps(ranks, tmp_path, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    plain, prompts = tiny_model("mixtral"), ["w9 w8 w7", "w30", "w41 w42"]

    def answer(prompt):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        return plain.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]

    plain.generation_config.eos_token_id = int(answer(prompts[0])[2])
    want = [answer(prompt) for prompt in prompts]
    assert len({len(ids) for ids in want}) > 1
    plain.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "prompts.txt").write_text("\n\n".join(prompts), encoding="utf-8-sig", newline="\r\n")

    options = ["--prompts", str(tmp_path / "prompts.txt"), "--max-new-tokens=12", "--device=cpu", "--traceback"]
    assert main(["run", str(tmp_path), f"--ranks={ranks}", *options]) == 0
    report = capsys.readouterr().out
    assert re.findall(r"\[rank \d\] .*\n(.*)", report) == [
        tokenizer.decode(ids, skip_special_tokens=True) for ids in want
    ]
    assert f"\n{sum(map(len, want))} tokens in" in report
