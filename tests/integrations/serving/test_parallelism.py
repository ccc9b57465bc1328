"""The engine under each kind of parallelism, against plain transformers."""

import copy

import pytest
import torch
from engines import PROMPTS, assert_generates_as, is_ours, layers_of, on_ranks, start_engine, write_model

EP = dict(enable_expert_parallel=True)
TP = dict(tensor_parallel_size=2)
DP = dict(data_parallel_size=2)
# Each has a family, the engine's settings, and whether the tokens travel on our transports.
LAYOUTS = {
    "one_rank": ("qwen3_moe", {}, False),
    "tensor": ("gpt_oss", TP, False),
    "tensor_expert": ("glm4_moe", TP | EP, False),
    "data": ("mixtral", DP, False),
    "data_expert": ("gpt_oss", DP | EP, True),
    "sequence_parallel": ("qwen3_moe", DP | TP | EP, True),
    "same_tokens_on_two_ranks": ("glm4_moe", DP | TP | EP, True),
}


def ranks_for(settings):
    return settings.get("tensor_parallel_size", 1) * settings.get("data_parallel_size", 1)


def work_of(rank, settings):
    """The second data-parallel engine ends early, and then idles through the first one's steps."""
    is_second = rank >= settings.get("tensor_parallel_size", 1)
    return dict(prompts=PROMPTS[2:], tokens=2) if is_second else {}


def assignments_by_size(layer):
    """What this rank has sent so far on each of the layer's transports, by their `max_tokens`."""
    runners = layer.quant_method.experts._runners.runners
    return {runner.transport.max_tokens: runner.transport.traffic.assignments for runner in runners}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_generates_as_transformers_does_before_and_after_a_reload(layout, tmp_path):
    family, settings, travels = LAYOUTS[layout]
    plain = write_model(tmp_path / "first", family)
    changed = copy.deepcopy(plain)
    for name, weight in changed.named_parameters():
        if ".experts." in name:
            weight.data = weight.data.roll(1, 0)
    changed.save_pretrained(tmp_path / "second")

    def on_rank(rank):
        engine = start_engine(tmp_path / "first", **settings)
        layers = layers_of(engine)
        assert [is_ours(layer) for layer in layers] == [True, True]
        assert layers[0].moe_config.is_sequence_parallel == (layout == "sequence_parallel")
        assert_generates_as(engine, plain, **work_of(rank, settings))
        assert (layers[0].quant_method.experts._runners is not None) == travels

        addresses = [layer.w13_weight.data_ptr() for layer in layers]
        engine.collective_rpc("reload_weights", kwargs=dict(weights_path=str(tmp_path / "second")))
        engine.reset_prefix_cache()
        assert [layer.w13_weight.data_ptr() for layer in layers] == addresses  # A CUDA graph would hold these.
        assert_generates_as(engine, changed, **work_of(rank, settings))

    on_ranks(ranks_for(settings), on_rank)


def test_a_step_takes_the_smallest_transport_that_holds_every_ranks_batch(tmp_path):
    """The engine runs eagerly, but its layers are told that graphs would capture up to six tokens."""
    plain = write_model(tmp_path)

    def on_rank(rank):
        from ep_moe.integrations.vllm.experts import EpMoeExperts

        build = EpMoeExperts.__init__

        def build_for_graphs(self, moe, options):
            moe.max_capture_size = 6
            build(self, moe, options)

        EpMoeExperts.__init__ = build_for_graphs
        engine = start_engine(tmp_path, enable_prefix_caching=False, **DP | EP)
        layer = layers_of(engine)[0]
        assert_generates_as(engine, plain, PROMPTS[2:], tokens=1)
        before = assignments_by_size(layer)
        # The first rank's steps have 26, 3 and 3 tokens, and the other's have 2, 1 and 1.
        assert_generates_as(engine, plain, PROMPTS[2:] if rank else PROMPTS, tokens=3)
        # Now the second rank has the larger batch, with 5 tokens and then 1.
        assert_generates_as(engine, plain, PROMPTS[:1] if rank else PROMPTS[2:], tokens=2)
        return {size: (count - before[size]) // 2 for size, count in assignments_by_size(layer).items()}

    first, second = on_ranks(2, on_rank)
    assert (first[None], second[None]) == (26, 2)
    assert (first[6], second[6]) == (2, 5)
    assert (first[4], second[4]) == (6, 2)
    assert first[2] == second[2] == 0
    assert min(first[1], second[1]) >= 1  # vLLM may add dummy steps, which have one token.


def test_eplb_moves_and_replicates_the_experts_under_us(tmp_path):
    plain = write_model(tmp_path)
    balancing = dict(num_redundant_experts=2, window_size=2, step_interval=2, use_async=False)

    def on_rank(rank):
        engine = start_engine(tmp_path, enable_eplb=True, eplb_config=balancing, **DP | EP)
        layers = layers_of(engine)
        before = [layer.w2_weight.clone() for layer in layers]
        assert_generates_as(engine, plain, PROMPTS[rank:], tokens=8)
        assert all(is_ours(layer) and len(layer.w2_weight) == 4 for layer in layers)
        return any(not torch.equal(layer.w2_weight, old) for layer, old in zip(layers, before, strict=True))

    assert any(on_ranks(2, on_rank))
