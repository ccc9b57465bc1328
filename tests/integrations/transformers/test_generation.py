"""`generate` against plain transformers', one prompt at a time."""

import copy
import logging

import pytest
import torch
from cases import DEVICE
from processes import PROGRAMS, succeeded, torchrun

from ep_moe import AllToAll, Placement, TransportConfig, simulate
from ep_moe.cli import main
from ep_moe.layer.model import expert_shards
from ep_moe.training import LoadMeter

transformers = pytest.importorskip("transformers")
families = pytest.importorskip("families")
from ep_moe.integrations.transformers import decoding, generate, parallelize  # noqa: E402

PROMPTS = [[5, 9, 4], [7], [30, 31, 32, 33, 34, 35, 36], [11, 12], [60, 3, 8, 8, 21]]
GREEDY = dict(max_new_tokens=12, do_sample=False)


def one_by_one(model, prompts, **options):
    ids = (torch.tensor([prompt], device=model.device) for prompt in prompts)
    return [model.generate(row, **GREEDY | options)[0, row.shape[1] :].tolist() for row in ids]


def logged(caplog):
    return [record.message for record in caplog.records if record.name == "ep_moe"]


@pytest.fixture
def captures(monkeypatch):
    """The steps that were captured. With no GPU, a capture's replay is the step itself."""
    steps, capture = [], decoding.capture if DEVICE == "cuda" else lambda step, device: step
    monkeypatch.setattr(decoding, "has_graphs", lambda device: True)
    monkeypatch.setattr(decoding, "capture", lambda *arguments: steps.append(1) or capture(*arguments))
    return steps


@pytest.mark.parametrize("shares", [[5], [4, 1], [0, 5, 0]], ids=str)
def test_ranks_with_unequal_prompts_and_answers(shares):
    plain = families.tiny_model("mixtral", num_hidden_layers=2)
    plain.generation_config.eos_token_id = [answer[3] for answer in one_by_one(plain, PROMPTS[:2])]
    want = one_by_one(plain, PROMPTS)
    assert len(set(map(len, want))) > 1

    def on_rank(group):
        model, rows = parallelize(copy.deepcopy(plain), group), []
        model.lm_head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
        answers = generate(
            model, PROMPTS[sum(shares[: group.rank()]) :][: shares[group.rank()]], batch_size=2, **GREEDY
        )
        assert max(rows) <= 2
        return answers

    assert [answer for answers in simulate(on_rank, len(shares)) for answer in answers] == want


@pytest.mark.parametrize(
    ("family", "changes"),
    [("granitemoe", {}), ("mixtral", dict(sliding_window=4)), ("deepseek_v3", {}), ("qwen3_next", {})],
)
def test_captured_steps_give_the_same_tokens(family, changes, captures, caplog):
    plain = families.tiny_model(family, **changes).to(DEVICE)
    want = one_by_one(plain, PROMPTS, repetition_penalty=1.3)

    def on_rank(group):
        return generate(parallelize(plain, group), PROMPTS, batch_size=3, repetition_penalty=1.3, **GREEDY)

    with caplog.at_level(logging.INFO, "ep_moe"):
        assert simulate(on_rank, 1) == [want]
    assert (len(captures), logged(caplog)) == (2, ["Each decode step is a CUDA graph, with no transport"])


@pytest.mark.parametrize("placement", [None, lambda *sizes: Placement.contiguous(*sizes, spare_slots=2)])
def test_steps_borrow_a_transport_and_give_it_back(placement, monkeypatch):
    monkeypatch.setattr(decoding, "has_graphs", lambda device: True)
    monkeypatch.setattr(decoding, "capture", lambda step, device: step)
    monkeypatch.setattr(decoding, "capture_unsupported_reason", lambda shards: None)
    plain = families.tiny_model("mixtral", num_hidden_layers=1)
    plain.generation_config.eos_token_id = None

    def on_rank(group):
        model, used = parallelize(copy.deepcopy(plain), group, placement=placement), []
        (shard,) = expert_shards(model).values()
        shard.register_forward_pre_hook(lambda *_: used.append(type(shard.transport).__name__))
        answers = generate(model, [PROMPTS[group.rank()]], **GREEDY)
        assert (used, type(shard.transport)) == (["AllToAll", *["StaticAllToAll"] * 11], AllToAll)
        assert shard.transport.traffic.assignments == 2 * (len(PROMPTS[group.rank()]) + 11)
        return answers[0]

    assert simulate(on_rank, 2) == one_by_one(plain, PROMPTS[:2])


def keep_a_count_on_the_host(model):
    def count(module, arguments, options):
        layer = options.get("cache", options.get("past_key_values")).layers[0]
        layer.steps = getattr(layer, "steps", 0) + 1

    model.register_forward_pre_hook(count, with_kwargs=True)


def sync_in_each_step(model):
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].sum().item() and None)


@pytest.mark.parametrize(
    ("family", "hinder", "ranks", "reason"),
    [
        ("minimax", None, 1, "transformers cannot run it with static shapes"),
        ("mixtral", None, 2, "its ranks do not use NCCL"),
        ("mixtral", keep_a_count_on_the_host, 1, "its cache keeps state on the host"),
        pytest.param("mixtral", sync_in_each_step, 1, "its step cannot be captured", marks=pytest.mark.gpu),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_and_says_so(family, hinder, ranks, reason, captures, caplog):
    plain = families.tiny_model(family).to(DEVICE)
    want = one_by_one(plain, PROMPTS[:2])

    def on_rank(group):
        model = parallelize(copy.deepcopy(plain), group)
        if hinder:
            hinder(model)
        return generate(model, PROMPTS[:2], batch_size=1, **GREEDY)

    assert simulate(on_rank, ranks) == [want] * ranks
    (message,) = logged(caplog)
    assert "decodes eagerly" in message
    assert reason in message


def test_sampling_draws_as_transformers_does():
    model, options = families.tiny_model("mixtral", num_hidden_layers=1), dict(GREEDY, do_sample=True, top_k=5)
    torch.manual_seed(1)
    want = one_by_one(model, PROMPTS[:1], **options)
    torch.manual_seed(1)
    assert generate(model, PROMPTS[:1], **options) == want != one_by_one(model, PROMPTS[:1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(prompts=["Hello"]), "prompt 0 must be a list of token ids"),
        (dict(prompts=[[1], []]), "prompt 1 must have at least one token"),
        (dict(prompts=[[64]]), "ids from 0 to 63"),
        (dict(batch_size=0), "batch_size must be a positive integer"),
        (dict(num_beams=2), "generate needs num_beams=1"),
        (dict(guidance_scale=2.0), "generate needs guidance_scale=None"),
        (dict(max_new_tokens=3), "the ranks disagree on how to generate"),
        (dict(temprature=0.5), "temprature"),
        (dict(generation_config=transformers.GenerationConfig(num_beams=2)), "generate needs num_beams=1"),
        (dict(penalty_alpha=0.5, top_k=4), "contrastive_search"),
        (dict(stop_strings=["a"]), "need the model's tokenizer"),
        (dict(prefix_allowed_tokens_fn=lambda row, ids: [5] if len(ids) < 9 else []), "empty list"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all(change, message):
    plain = families.tiny_model("mixtral", num_hidden_layers=1)

    def on_rank(group):
        model = parallelize(copy.deepcopy(plain), group, transport=TransportConfig())
        with pytest.raises((TypeError, ValueError), match=message):
            generate(model, **dict(prompts=PROMPTS) | (change if group.rank() else {}))

    simulate(on_rank, 2)


def test_a_vision_language_model_generates_from_text(captures):
    plain = families.tiny_vision_language_model("qwen3_5_moe").to(DEVICE)
    want = one_by_one(plain, PROMPTS[:3])
    assert simulate(lambda group: generate(parallelize(plain, group), PROMPTS[:3], **GREEDY), 1) == [want]
    assert captures


@pytest.mark.parametrize(
    "options",
    [
        [dict(prefill_chunk_size=2)] * 2,
        [dict(guidance_scale=2.0, max_new_tokens=3), dict(max_new_tokens=9)],
        [dict(num_beams=2), dict(prompt_lookup_num_tokens=2)],
    ],
    ids=["chunked prefill", "guidance", "beams and lookup"],
)
def test_transformers_own_generate_keeps_ranks_in_step(options):
    plain = families.tiny_model("mixtral", num_hidden_layers=1)

    def answer(model, rank):
        return one_by_one(model, [PROMPTS[2 * rank]], **options[rank])

    want = [answer(plain, rank) for rank in range(2)]
    assert simulate(lambda group: answer(parallelize(copy.deepcopy(plain), group), group.rank()), 2) == want


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(temprature=0.5), "temprature"),
        (dict(prefix_allowed_tokens_fn=lambda row, ids: [5] if len(ids) < 5 else []), "empty list"),
        (dict(assistant_early_exit=1), "assistant_early_exit"),
    ],
)
def test_transformers_own_generate_fails_on_all_ranks_and_recovers(options, message):
    plain = families.tiny_model("mixtral", num_hidden_layers=2)
    want = one_by_one(plain, PROMPTS[:1])

    def on_rank(group):
        model = parallelize(copy.deepcopy(plain), group)
        with pytest.raises((ValueError, NotImplementedError), match=message):
            one_by_one(model, PROMPTS[:1], **options if group.rank() else {})
        return one_by_one(model, PROMPTS[:1])

    assert simulate(on_rank, 2) == [want] * 2


def test_the_command_gives_the_same_answers_in_any_batches(tmp_path, capsys):
    for part in (families.tiny_model("mixtral", num_hidden_layers=1), families.word_tokenizer()):
        part.save_pretrained(tmp_path)
    (tmp_path / "prompts").write_text("\n".join(" ".join(f"w{i}" for i in prompt) for prompt in PROMPTS))

    def answers(*flags):
        command = ["run", str(tmp_path), f"--prompts={tmp_path}/prompts", "--max-new-tokens=4", "--device=cpu"]
        assert main([*command, "--ranks=2", *flags]) == 0
        return capsys.readouterr().out.partition("\nrank ")[0].split("[rank ")[1:]

    assert len(whole := answers()) == len(PROMPTS)
    assert whole == answers("--batch-size=1") == answers("--batch-size=2", "--transport=static")


@pytest.mark.gpu
def test_graphs_on_real_ranks(tmp_path):
    assert succeeded(torchrun(2, PROGRAMS / "gpu_generation.py", timeout=300)).count("passed") == 2 * 3


LONGROPE = dict(rope_type="longrope", rope_theta=1e4, original_max_position_embeddings=16, factor=4.0)
LONGROPE |= dict(short_factor=[1.0] * 4, long_factor=[9.0] * 4)


@pytest.mark.parametrize(
    ("family", "changes", "batches"),
    [
        ("qwen3_next", {}, 1),
        ("jamba", {}, 1),
        ("jamba", dict(mamba_proj_bias=True), 5),
        ("lfm2_moe", dict(conv_bias=True), 5),
        ("deepseek_v4", dict(sliding_window=4), None),
        ("unlimited_ocr_text", dict(sliding_window=4), 5),
        ("mixtral", dict(rope_parameters=LONGROPE), 3),
        ("inkling2_loop_text", dict(log_scaling_n_floor=4), 5),
    ],
    ids=str,
)
def test_each_prompt_gets_the_logits_that_it_would_alone(family, changes, batches):
    """Prompts still share a batch where padding is harmless. In deepseek_v4, that depends on the release."""
    if family not in families.all_families():
        pytest.skip("this release has no such family")
    model = families.tiny_published_model(family, **changes)
    model.generation_config.eos_token_id = None
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    logits = []
    model.lm_head.register_forward_hook(lambda _, inputs, output: logits.append(output[:, -1]))
    want = one_by_one(model, sorted(PROMPTS, key=len, reverse=True))
    alone = torch.cat(logits[11::12])
    logits.clear()
    assert generate(model, sorted(PROMPTS, key=len, reverse=True), **GREEDY) == want
    torch.testing.assert_close(torch.cat(logits[11::12]), alone, atol=1e-4, rtol=1e-4)
    assert batches in (None, len(logits) // 12)


def favour_by_position(ids, scores):
    return scores + (torch.arange(64) == ids.shape[1]) * 99


@pytest.mark.parametrize(
    "options",
    [
        dict(min_length=8, sequence_bias=[[[2], 99.0]]),
        dict(min_new_tokens=3, sequence_bias=[[[2], 99.0]]),
        dict(no_repeat_ngram_size=2, sequence_bias=[[[7], 99.0]]),
        dict(encoder_no_repeat_ngram_size=2, sequence_bias=[[[7], 99.0]]),
        dict(sequence_bias=[[[7, 7, 9], 99.0]]),
        dict(forced_bos_token_id=5, forced_eos_token_id=6, begin_suppress_tokens=[9], sequence_bias=[[[9], 9.0]]),
        dict(repetition_penalty=1.5, encoder_repetition_penalty=1.2, exponential_decay_length_penalty=(3, 1.5)),
        dict(prefix_allowed_tokens_fn=lambda _, ids: [10 + len(ids)] if len(ids) < 9 else [2] * (len(ids) == 9)),
        dict(logits_processor=[favour_by_position]),
        dict(stopping_criteria=[lambda ids, scores: torch.full((len(ids),), ids.shape[1] >= 9)]),
        dict(stop_strings=["777"], sequence_bias=[[[7], 99.0]]),
    ],
    ids=lambda options: next(iter(options)),
)
def test_no_option_sees_the_padding(options):
    model = families.tiny_model("mixtral", num_hidden_layers=1)
    if "stop_strings" in options:
        options = options | dict(tokenizer=families.letter_tokenizer())
    assert generate(model, PROMPTS, **GREEDY, **options) == one_by_one(model, PROMPTS, **options)


def test_a_constraint_is_told_the_number_of_its_prompt():
    model = families.tiny_model("mixtral", num_hidden_layers=1)
    got = generate(model, PROMPTS, max_new_tokens=1, batch_size=2, prefix_allowed_tokens_fn=lambda row, _: [20 + row])
    assert got == [[20], [21], [22], [23], [24]]


class Recorder(list):
    def put(self, ids):
        self.append(ids.tolist())

    def end(self):
        self.append("end")


def test_a_streamer_on_one_rank_gets_what_transformers_gives_it():
    plain = families.tiny_model("mixtral", num_hidden_layers=1)
    plain.generation_config.eos_token_id = one_by_one(plain, PROMPTS[:1])[0][2]
    want = Recorder()
    answers = one_by_one(plain, PROMPTS[:3], streamer=want)

    def on_rank(group):
        streamer = None if group.rank() else Recorder()
        assert generate(parallelize(copy.deepcopy(plain), group), PROMPTS[:3], streamer=streamer, **GREEDY) == answers
        return streamer

    assert simulate(on_rank, 2)[0] == want


def test_a_load_meter_counts_only_the_tokens_of_prompts_and_answers():
    plain = families.tiny_model("mixtral", num_hidden_layers=1)
    plain.generation_config.eos_token_id = one_by_one(plain, PROMPTS[:1])[0][2]

    def on_rank(group):
        model = parallelize(copy.deepcopy(plain), group)
        meter = LoadMeter(model)
        generate(model, [] if group.rank() else PROMPTS, **GREEDY)
        (ours,) = meter.take(group).values()
        one_by_one(model, [PROMPTS[group.rank()]])
        (theirs,) = meter.take(group).values()
        return int(ours.sum()), int(theirs.sum())

    fed = [len(prompt) + len(answer) - 1 for prompt, answer in zip(PROMPTS, one_by_one(plain, PROMPTS), strict=True)]
    assert simulate(on_rank, 2) == [(2 * sum(fed), 2 * sum(fed[:2]))] * 2


def test_continuous_batching_is_refused_across_ranks():
    def on_rank(group):
        model = parallelize(families.tiny_model("mixtral", num_hidden_layers=1), group)
        for call in (lambda: model.generate_batch(PROMPTS), model.init_continuous_batching):
            with pytest.raises(NotImplementedError, match="need all ranks in step"):
                call()

    simulate(on_rank, 2)
