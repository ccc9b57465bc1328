"""Tiny random models of transformers' MoE families, and the comparison with plain transformers.

As a program, it tries every family of the installed release, or those named: python tests/families.py [FAMILY ...]
"""

import copy
import dataclasses
import functools
import importlib.util
import re
import string
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ep_moe import reference, simulate
from ep_moe.integrations.transformers import export, from_pretrained, parallelize
from ep_moe.integrations.transformers.interface import expert_modules

# Each applies to the configs that have such a field.
SIZES = {
    64: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size",
    16: """intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size ffn_hidden_size intermediate_size_mlp
        dense_intermediate_size mamba_head_dim mamba_d_head index_head_dim share_expert_dim""",
    8: """head_dim q_lora_rank kv_lora_rank o_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim linear_head_dim
        linear_key_head_dim linear_value_head_dim ssm_state_size mamba_d_state chunk_size mamba_chunk_size
        global_head_dim swa_head_dim hidden_size_per_layer_input""",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: """num_hidden_layers num_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads
        mamba_num_heads mamba_n_heads linear_num_heads index_n_heads swa_num_attention_heads swa_num_key_value_heads""",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts eos_token_id o_groups zero_expert_num num_layers",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id",
    0: "pad_token_id",
    0.1: "initializer_range",
}
SPARSE = dict(mlp_layer_types=["sparse"] * 4)
MROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[1, 1, 2]))
HYBRID = dict(layer_types=["linear_attention", "full_attention"] * 2)
PECULIAR = {
    "bailing_hybrid": HYBRID,
    "deepseek_ocr2_text": SPARSE,
    "deepseek_v4": dict(compress_rates=dict(compressed_sparse_attention=4, heavily_compressed_attention=8)),
    "dots1": dict(n_shared_experts=1),
    "dots3_note_text": dict(swa_num_attention_heads=4, swa_num_key_value_heads=4, swa_head_dim=16)
    | dict(swa_q_lora_rank=8, swa_kv_lora_rank=8, swa_qk_nope_head_dim=8, swa_v_head_dim=8),
    "ergo": dict(first_dense_intermediate_size=16),
    "ernie4_5_vl_moe_text": MROPE | dict(moe_intermediate_size=[16, 8]),
    "gemma4_text": dict(enable_moe_block=True),
    "glm4v_moe_text": MROPE | dict(hidden_size=64),
    "glm5_next_text": dict(qk_rope_head_dim=0),
    "granitemoehybrid": HYBRID,
    "hy_v4_vl_text": MROPE,
    "inkling2_loop_text": dict(unpadded_vocab_size=64),
    "inkling2_text": dict(unpadded_vocab_size=64),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "kimi_linear": HYBRID,
    "kolibri1_1": dict(head_dim=16, index_num_heads=1),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "mimo_v2_flash": dict(num_key_value_heads=2, head_dim=12),
    "qwen4_exp_text": dict(
        indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=8, indexer_budget=16, indexer_compress_ratio=2
    ),
    "step3p5": dict(sliding_window=8),
    "zaya": dict(num_experts_per_tok=1),
}
WRAPPERS = {"inkling_text": "inkling_mm_model", "step3p5": "step3p7"}  # Any other drops the family's "_text".


def tiny_config(family, **changes):
    kind = transformers.CONFIG_MAPPING[family]
    fields = {field.name for field in dataclasses.fields(kind)}
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in fields}
    return kind(**sizes | PECULIAR.get(family, {}) | changes)


def tiny_model(family, **changes):
    config = tiny_config(family, **changes)
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    build = transformers.AutoModelForCausalLM.from_config if known else architecture(config)._from_config
    return with_lively_experts(build(config, experts_implementation="eager", dtype=torch.float32).eval())


def with_lively_experts(model):
    for module in expert_modules(model).values():
        for weight in module.parameters():  # biases and norms start out too plain to prove anything
            weight.data += 0.1 * torch.randn_like(weight)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # a table from tokens to experts, all zeros at first
            table.copy_(torch.rand(len(table), 6).topk(2).indices)
    return model


def tiny_vision_language_model(family, **text):
    """Of Qwen's kind. The tokens from 60 on mark images."""
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, patch_size=2, deepstack_visual_indexes=[])
    text = tiny_config(f"{family}_text", **text).to_dict()
    vision |= dict(out_hidden_size=text["hidden_size"], temporal_patch_size=1, num_position_embeddings=16)
    marks = dict(image_token_id=60, video_token_id=61, vision_start_token_id=62, vision_end_token_id=63)
    config = transformers.CONFIG_MAPPING[family](text_config=text, vision_config=vision, **marks)
    return transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()


def tiny_published_model(family, **changes):
    """As the family's checkpoints have it: a language model, within its multimodal wrapper if there is one."""
    text = tiny_config(family, **changes)
    wrapper = WRAPPERS.get(family, family.removesuffix("_text"))
    if wrapper == family or (family == "inkling_text" and not importlib.util.find_spec("scipy")):  # Its tower needs it.
        config = text
        kind = getattr(transformers, re.sub("(Text)?Config", "ForCausalLM", type(text).__name__))
    else:
        config = tiny_wrapper_config(wrapper, text)
        kind = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]
    return with_lively_experts(kind._from_config(config, experts_implementation="eager", dtype=torch.float32).eval())


def tiny_wrapper_config(wrapper, text):
    if wrapper == "qwen3_omni_moe":
        thinker = tiny_wrapper_config("qwen3_omni_moe_thinker", text).to_dict()
        return transformers.CONFIG_MAPPING[wrapper](thinker_config=thinker, enable_audio_output=False)
    kind = transformers.CONFIG_MAPPING[wrapper]
    settings = shrunk(kind().to_dict(), text.hidden_size)
    return kind.from_dict(settings | dict(text_config=text.to_dict(), vision_start_token_id=62))


def shrunk(settings, width):
    """A config's towers at sizes up to the text's `width`. They never run, so their sizes need not fit each other."""
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config":
            small[name] = {}
        elif isinstance(value, dict) and name.endswith("_config"):
            small[name] = shrunk(value, width)
        elif isinstance(value, int) and re.search(r"(layers|^depth)$", name):
            small[name] = min(value, 1)
        elif isinstance(value, int) and name.endswith(("heads", "experts")):
            small[name] = min(value, 2)
        elif isinstance(value, int) and re.search(r"(size|dims?|channels|positions|embeddings|d_model)$", name):
            small[name] = min(value, width)
        elif name in ("hidden_sizes", "patch_sizes", "depths"):
            small[name] = [min(value[0], 16)]
        elif name == "downsample_channels":
            small[name] = [16] * len(value)
        elif name not in ("layer_types", "mlp_layer_types"):
            small[name] = value
    return small


def architecture(config):
    for mapping in (transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    return next(
        kind
        for name, kind in vars(module).items()
        if name.endswith("TextModel") and "Talker" not in name and kind.config_class is type(config)
    )


def word_tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def letter_tokenizer():
    """Unlike one of words, it still works where a family's own class rebuilds it."""
    letters = Tokenizer(models.BPE({letter: i for i, letter in enumerate(string.printable[:64])}, []))
    letters.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=letters)


def outputs_and_gradients(model, tokens):
    out = model(tokens, use_cache=False)[0]
    (out * (tokens[..., None] * torch.arange(out.shape[-1])).sin()).sum().backward()
    return dict(out=out.detach()) | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def compare(plain, way, ranks, folder):
    """The largest error in the output or a gradient, and which, after taking a model over in that `way`."""
    tokens = torch.randint(3, 64, (ranks, 9))
    if way == "from_pretrained":
        plain.save_pretrained(folder / "saved", max_shard_size="100KB")
    stacked = {
        name for prefix, module in expert_modules(plain).items() for name, _ in module.named_parameters(prefix, False)
    }

    def on_rank(group):
        model = from_pretrained(folder / "saved", group) if way == "from_pretrained" else copy.deepcopy(plain)
        if way == "parallelize":
            parallelize(model, group)
        if way in ("ep_moe", "batched_mm"):  # the second is transformers' own, and shows what rounding alone does
            model.set_experts_implementation(way)
            assert all(module.config._experts_implementation == way for module in expert_modules(model).values())
        if way == "from_pretrained":
            export(model, folder / "exported")
        assert all(p.untyped_storage().nbytes() == p.nbytes for n, p in model.named_parameters() if n in stacked)
        return outputs_and_gradients(model, tokens[group.rank(), None])

    results = simulate(on_rank, ranks)
    if way == "from_pretrained":
        again = type(plain).from_pretrained(folder / "exported")
        torch.testing.assert_close(again.state_dict(), plain.state_dict(), rtol=0, atol=0)
    want = outputs_and_gradients(copy.deepcopy(plain), tokens)
    assert stacked & want.keys()
    parts = {name: [result[name] for result in results] for name in want}
    got = {name: torch.cat(p) if name == "out" or name in stacked else sum(p) for name, p in parts.items()}
    return max((reference.relative_error(got[name], want[name]), name) for name in want)


@functools.cache
def all_families():
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

    root = Path(transformers.__file__).parent / "models"
    folders = {f.parent.name for f in root.glob("*/modeling_*.py") if "@use_experts_impl" in f.read_text()}
    names = list(transformers.CONFIG_MAPPING.keys())
    families = []
    for folder in sorted(folders):
        mine = [name for name in names if model_type_to_module_name(name) == folder]
        text = (name for name in mine if "Text" in CONFIG_MAPPING_NAMES[name] and "talker" not in name)
        families.append(next(text, folder))
    return families


def sweep(family):
    torch.manual_seed(0)
    try:
        with torch.device("meta"):
            assert tiny_model(family).num_parameters() < 1e8, "not tiny"
        plain = tiny_model(family)
        outputs_and_gradients(copy.deepcopy(plain), torch.randint(3, 64, (2, 9)))
    except Exception as error:
        return f"no tiny model: {error!r}"
    errors = []
    for way, ranks in (("batched_mm", 1), ("ep_moe", 1), ("parallelize", 2), ("from_pretrained", 2)):
        with tempfile.TemporaryDirectory() as folder:
            try:
                errors.append(f"{way} {compare(plain, way, ranks, Path(folder))[0]:.0e}")
            except Exception as error:
                errors.append(f"{way} failed: {error!r}")
    return ", ".join(errors)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for family in sys.argv[1:] or all_families():
        print(f"{family}: {sweep(family)}"[:400], flush=True)
