"""The engine with CUDA graphs, which hold our kernels and, across ranks, our transports."""

import copy

import pytest
from engines import PROMPTS, assert_generates_as, is_ours, layers_of, on_ranks, start_engine, write_model
from vllm.compilation.counter import compilation_counter

pytestmark = pytest.mark.gpu
SIZES = dict(cudagraph_capture_sizes=[1, 2, 4, 8])
GRAPHS = {
    "whole_steps": SIZES | dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY"),
    "compiled": SIZES,  # This is vLLM's default, which also captures the pieces between the attention layers.
}
DATA_EXPERT = dict(data_parallel_size=2, enable_expert_parallel=True)
# Each has its count of ranks, the engine's settings, and the environment's variables.
LAYOUTS = {
    "one_rank": (1, {}, {}),
    "tensor_expert": (2, dict(tensor_parallel_size=2, enable_expert_parallel=True), {}),
    "peer_memory": (2, DATA_EXPERT, {}),
    "static": (2, DATA_EXPERT, dict(NCCL_P2P_DISABLE=1)),
    "invariant": (2, DATA_EXPERT, dict(VLLM_BATCH_INVARIANT=1)),
}


@pytest.mark.parametrize("graphs", GRAPHS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_replayed_graphs_generate_as_transformers_does_before_and_after_a_reload(layout, graphs, tmp_path):
    """Every token takes all six experts, so that no rounding in fp16 can change its choice."""
    ranks, settings, variables = LAYOUTS[layout]
    plain = write_model(tmp_path / "first", num_experts_per_tok=6)
    changed = copy.deepcopy(plain)
    for layer in changed.model.layers:
        layer.mlp.experts.down_proj.data.neg_()
    changed.save_pretrained(tmp_path / "second")

    def on_rank(rank):
        options = dict(dtype="float16", enforce_eager=False, compilation_config=GRAPHS[graphs])
        engine = start_engine(tmp_path / "first", **options | settings)
        assert all(map(is_ours, layers_of(engine)))
        assert compilation_counter.num_cudagraph_captured > 0
        ends_early = rank and "data_parallel_size" in settings
        work = dict(prompts=PROMPTS[2:], tokens=2) if ends_early else dict(tokens=12)
        assert_generates_as(engine, plain, tolerance=0.02, **work)
        engine.collective_rpc("reload_weights", kwargs=dict(weights_path=str(tmp_path / "second")))
        engine.reset_prefix_cache()
        assert_generates_as(engine, changed, tolerance=0.02, **work)

    on_ranks(ranks, on_rank, **variables)
