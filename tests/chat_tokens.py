"""A tokenizer that loses nothing, and the stretches of a corpus that are learned."""

import itertools
import re

import pytest

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML, eos="<|end|>"):
    """A token is a byte, or one of the template's own marks."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted(set(re.findall(r"<\|\w+\|>", template or ""))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token=eos, chat_template=template
    )


def stretches(corpus, tokenizer):
    """Each run of tokens as text, and whether it is learned."""
    decode = (lambda ids: bytes(ids).decode()) if tokenizer is None else tokenizer.decode
    pairs = zip(corpus.tokens.tolist(), corpus.is_target.tolist(), strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[1])
    return [(decode([token for token, _ in run]), is_learned) for is_learned, run in runs]


def marked(corpus, tokenizer):
    return "".join(f"«{text}»" if is_learned else text for text, is_learned in stretches(corpus, tokenizer))
