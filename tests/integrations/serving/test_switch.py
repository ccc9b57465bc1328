"""`EP_MOE_VLLM`, and engines in which vLLM's own kernels run."""

import pytest
import vllm
from engines import assert_generates_as, is_ours, layers_of, logged, on_ranks, start_engine, write_model


@pytest.mark.parametrize("switch", ["0", "1"])
def test_the_switch_chooses_the_kernels_and_the_compile_cache(switch, tmp_path):
    plain = write_model(tmp_path, "granitemoe")

    def on_rank(_):
        with logged() as lines:
            engine = start_engine(tmp_path)
        assert_generates_as(engine, plain, tokens=2)
        return [is_ours(layer) for layer in layers_of(engine)], len(lines), "EP_MOE_VLLM" in vllm.envs.compile_factors()

    is_on = switch == "1"
    assert on_ranks(1, on_rank, EP_MOE_VLLM=switch) == [([is_on] * 2, int(is_on), is_on)]


def test_an_engine_generates_with_the_layers_that_we_leave_to_it(tmp_path):
    plain = write_model(tmp_path, "mixtral")

    def on_rank(_):
        from ep_moe.integrations.vllm.activations import _ACTIVATIONS

        del _ACTIVATIONS["silu"]  # vLLM's CPU kernel serves no layer that we lack and that a tiny model has.
        with logged() as lines:
            engine = start_engine(tmp_path)
        assert not any(map(is_ours, layers_of(engine)))
        assert_generates_as(engine, plain, tokens=2)
        return lines

    line = (
        "ep_moe leaves model.layers.{}.block_sparse_moe.experts to vLLM's kernels: ep_moe has no fused silu activation"
    )
    assert on_ranks(1, on_rank) == [[line.format(0), line.format(1)]]


@pytest.mark.parametrize("version", ["0.35.0", "0.37.0rc1", "0.360.0"])
def test_another_release_stops_the_engine(version, tmp_path):
    def on_rank(_):
        vllm.__version__ = version
        with pytest.raises(ImportError, match=f"EP_MOE_VLLM=1 needs vLLM 0.36, and this is {version}"):
            start_engine(tmp_path)

    on_ranks(1, on_rank)


def test_a_renamed_method_stops_the_engine(tmp_path):
    def on_rank(_):
        del vllm.model_executor.layers.fused_moe.FusedMoEMethodBase.supports_internal_mk
        with pytest.raises(ImportError, match="supports_internal_mk, which this release of vllm lacks"):
            start_engine(tmp_path)

    on_ranks(1, on_rank)
