"""Models of published shapes with random weights, for a machine with no network."""

from typing import Any

import torch
import transformers
from measure import GRANITE

# The layers of the larger two are as many as one H100 can tune in full.
SHAPES = {
    "granite-3.1-1b-a400m": dict(GRANITE, model_type="granitemoe", num_hidden_layers=24),
    "qwen3-30b-a3b": dict(model_type="qwen3_moe", num_hidden_layers=4, head_dim=128, norm_topk_prob=True),
    "gpt-oss-20b": dict(model_type="gpt_oss", num_hidden_layers=2, num_local_experts=32),
}
_TINY = dict(
    vocab_size=512,
    hidden_size=64,
    intermediate_size=32,
    moe_intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    num_local_experts=16,
    num_experts_per_tok=4,
)


def random_model(name: str, tiny: bool, device: str, vocabulary: int | None = None, **options: Any) -> Any:
    """Seeded, and in bf16. What `SHAPES` leaves out is the default of the family's config."""
    config = transformers.AutoConfig.for_model(**SHAPES[name] | (_TINY if tiny else {}))
    config.vocab_size = vocabulary or config.vocab_size
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)
