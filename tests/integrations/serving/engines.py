"""Engines on ranks of their own, and the comparison of what they generate with plain transformers.

Importing vLLM takes longer than running a tiny engine. So this process imports it once, and forks each rank.
"""

import contextlib
import gc
import importlib
import logging
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import families
import torch
import torch.distributed as dist
import vllm
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform

DEVICE = current_platform.device_type
PROMPTS = [[5, 17, 9, 3, 42], [7] * 17 + [20, 13], [50, 1]]
SIZES = dict(num_hidden_layers=2, hidden_size=64, head_dim=32, num_attention_heads=2, num_key_value_heads=2)
SIZES |= dict(intermediate_size=64, max_position_embeddings=128)
ARCHITECTURES = {
    "glm4_moe": "Glm4MoeForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "transformers": "TransformersMoEForCausalLM",
}
_PECULIAR = {
    "glm4_moe": dict(moe_intermediate_size=32, first_k_dense_replace=0, routed_scaling_factor=2.5),
    "gpt_oss": dict(sliding_window=8),
    "qwen3_moe": dict(moe_intermediate_size=32),
}
_SLOW_IMPORTS = "entrypoints.common.cli_args", "entrypoints.llm", "v1.worker.gpu_worker", "v1.worker.gpu.model_runner"
_PATIENCE_SECONDS = 400
_engines = []  # An engine that is collected takes the process group with it.

for _name in _SLOW_IMPORTS:
    importlib.import_module(f"vllm.{_name}")
for _name, _architecture in ARCHITECTURES.items():  # vLLM would otherwise start a process to look at each class.
    _module = importlib.import_module(f"vllm.model_executor.models.{_name}")
    ModelRegistry.register_model(_architecture, getattr(_module, _architecture))


def write_model(folder, family="qwen3_moe", **changes):
    """A tiny model with six experts, with its tokenizer. Returns it as plain transformers runs it."""
    model = families.tiny_model(family, **SIZES | _PECULIAR.get(family, {}) | changes)
    model.save_pretrained(folder)
    tokenizer = families.word_tokenizer()
    tokenizer.eos_token = f"w{model.config.eos_token_id}"
    tokenizer.save_pretrained(folder)
    return model


def on_ranks(count, function, **variables):
    """Runs `function(rank)` in `count` processes, which form a world as under torchrun. Returns their results."""
    gc.freeze()  # vLLM collects garbage several times as it starts, which would visit all that was imported.
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        shared = function, fork.Barrier(count), Path(folder), variables
        ranks = [fork.Process(target=_run_rank, args=(rank, *shared)) for rank in range(count)]
        running = {}
        try:
            for process in ranks:
                process.start()
                running[process.sentinel] = process
            while running:
                ended = multiprocessing.connection.wait(running, _PATIENCE_SECONDS)
                assert ended, "the ranks hang"
                for process in map(running.pop, ended):
                    process.join()
                    errors = [file.read_text() for file in Path(folder).glob("*.error")]
                    assert process.exitcode == 0, "\n".join(errors)
        finally:
            gc.unfreeze()
            for process in running.values():
                process.kill()
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(count)]


def _shares_a_gpu(ranks):
    return DEVICE == "cuda" and torch.cuda.device_count() < ranks


def _run_rank(rank, function, all_done, folder, variables):
    """The ranks meet in a file, because torch's own store would listen on every interface."""
    count = all_done.parties
    try:
        place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
        place |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=0)
        if _shares_a_gpu(count):  # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            place |= dict(LOCAL_RANK=0, NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE=1)
            place |= dict(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES=1, VLLM_ALLREDUCE_USE_SYMM_MEM=0)
        os.environ.update({name: str(value) for name, value in (place | variables).items()})
        if DEVICE == "cuda":
            torch.cuda.set_device(place["LOCAL_RANK"])
        dist.init_process_group(current_platform.dist_backend, f"file://{folder}/store", rank=rank, world_size=count)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(rank)))
        all_done.wait()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"On rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def start_engine(folder, **changes):
    """Within `on_ranks`."""
    settings = dict(
        dtype="float32",
        enforce_eager=True,
        max_model_len=64,
        max_num_seqs=8,
        max_num_batched_tokens=64,
        gpu_memory_utilization=0.2,
        kv_cache_memory_bytes=2**22,
        distributed_executor_backend="external_launcher",
        disable_custom_all_reduce=_shares_a_gpu(dist.get_world_size()),
        kernel_config=dict(enable_flashinfer_autotune=False, enable_cutedsl_warmup=False, enable_jit_warmup=False),
    )
    engine = vllm.LLM(str(folder), **settings | changes)
    _engines.append(engine)
    return engine


def generate(engine, prompts=PROMPTS, tokens=4, temperature=0):
    sampling = vllm.SamplingParams(temperature=temperature, max_tokens=tokens, logprobs=0, ignore_eos=True)
    results = engine.generate([dict(prompt_token_ids=prompt) for prompt in prompts], sampling, use_tqdm=False)
    return [result.outputs[0] for result in results]


def logprobs_of(completion):
    pairs = zip(completion.token_ids, completion.logprobs, strict=True)
    return torch.tensor([logprobs[token].logprob for token, logprobs in pairs])


def assert_generates_as(engine, plain, prompts=PROMPTS, tokens=4, tolerance=1e-4):
    """Each token is the plain model's best, and has its logprob, both within the tolerance."""
    for prompt, completion in zip(prompts, generate(engine, prompts, tokens), strict=True):
        chosen = list(completion.token_ids)
        with torch.no_grad():
            want = plain(torch.tensor([prompt + chosen[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        assert len(chosen) == tokens
        torch.testing.assert_close(logprobs_of(completion), want[range(tokens), chosen], rtol=0, atol=tolerance)
        torch.testing.assert_close(want[range(tokens), chosen], want.amax(1), rtol=0, atol=tolerance)


def layers_of(engine):
    """This rank's `RoutedExperts`."""
    (model,) = engine.apply_model(lambda model: model)
    return [module for module in model.modules() if hasattr(module, "expert_map_manager") and module._parameters]


class LayerCall(NamedTuple):
    """What the experts of one layer were given, and what vLLM made of all ranks' outputs."""

    layer: int
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    output: torch.Tensor


def record_calls(engine):
    """Returns the list to which each later call of a layer is added."""
    calls = []
    (model,) = engine.apply_model(lambda model: model)
    for runner in [module for module in model.modules() if hasattr(module, "routed_experts")]:
        _record_layer(runner, calls)
    return calls


def _record_layer(runner, calls):
    given = []
    run_experts = runner.routed_experts.forward_modular

    def note_arguments(x, topk_weights, topk_ids, **others):
        given[:] = [tensor.cpu().clone() for tensor in (x, topk_ids, topk_weights)]
        return run_experts(x, topk_weights, topk_ids, **others)

    def note_output(module, arguments, output):
        calls.append(LayerCall(runner.layer_id, *given, output.cpu().clone()))

    runner.routed_experts.forward_modular = note_arguments
    runner.register_forward_hook(note_output)


def is_ours(layer):
    return layer.quant_method.experts_cls.__module__.startswith("ep_moe.")


@contextlib.contextmanager
def logged():
    """Yields the list of the plug-in's lines in vLLM's log."""
    lines = []
    logger = logging.getLogger("vllm.ep_moe")

    def note(record):
        lines.append(record.getMessage())
        return True

    logger.addFilter(note)  # A handler would not outlast vLLM's set-up of its logging.
    yield lines
    logger.removeFilter(note)
