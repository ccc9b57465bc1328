"""Training files as people have them give the tokens that they should, or an error that names the line."""

import json
import random
import tracemalloc

import pytest

from ep_moe import files
from ep_moe.cli.corpus import read_corpus

CHAT = [dict(role="user", content="Hi"), dict(role="assistant", content="Héllo")]
TEMPLATE = """{% for m in messages if m.role != 'narrator' %}{% if m.role == 'system' %}
{{ raise_exception('no system role') }}{% endif %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}"""
WORDS = ["the ", "cat", " ", "\n", "\n\n", "    ", "世界", "12", "345", ". ", "'s", "é", "</s>"]


def prose(words):
    return "".join(random.Random(0).choices(WORDS, k=words))


def tokenizer_of(kind):
    """BPE as GPT-2 has it, or as Llama 2 has it, which marks the text's start and does not split it into words."""
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    model, splitters = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    is_gpt = kind == "gpt"
    model.pre_tokenizer = splitters.ByteLevel() if is_gpt else splitters.Metaspace(prepend_scheme="first", split=False)
    options = dict(special_tokens=["<s>", "</s>"], initial_alphabet=splitters.ByteLevel.alphabet(), show_progress=False)
    model.train_from_iterator([prose(2000), "=" * 64], tokenizers.trainers.BpeTrainer(vocab_size=400, **options))
    around = "$A </s>" if is_gpt else "<s> $A"
    model.post_processor = tokenizers.processors.TemplateProcessing(around, special_tokens=[("<s>", 0), ("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, eos_token="</s>", chat_template=TEMPLATE)


@pytest.fixture
def read(tmp_path):
    def tokens(text, name="data.jsonl", tokenizer=None, **saving):
        (tmp_path / name).write_text(text, **dict(encoding="utf-8", errors="surrogateescape") | saving)
        ids = read_corpus([tmp_path / name], tokenizer).tokens
        return bytes(ids).decode() if tokenizer is None else ids.tolist()

    return tokens


@pytest.mark.parametrize("kind", ["gpt", "llama"])
def test_plain_text_in_pieces_has_the_tokens_of_the_whole(kind, read, monkeypatch):
    monkeypatch.setattr(files, "_PIECE", 5000)
    tokenizer = tokenizer_of(kind)
    for text in (prose(9000), prose(9000).replace(" ", "").replace("\n", ""), "=" * 12345 + " " * 9000 + prose(3000)):
        assert read(text, "book.txt", tokenizer) == tokenizer(text).input_ids
        assert read(text, "book.txt") == text


@pytest.mark.parametrize(
    ("record", "text"),
    [
        (dict(id=1, Text="a\u2028b", messages=None), "a\u2028b"),
        ("a string", "a string"),
        (dict(prompt="1 + 1 =", completion=" 2"), "1 + 1 = 2"),
        (dict(prompt="Hi", messages=CHAT), None),
        (dict(prompt=CHAT[:1], completion=CHAT[1:]), None),
        (dict(prompt="Hi", response="Héllo"), None),
        (dict(instruction="Hi", input="", output="Héllo"), None),
        (dict(instruction="Add", input="1 1", output="2", system="Be"), "system: Be\nuser: Add\n\n1 1\nassistant: 2"),
        (dict(conversations=[{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Héllo"}]), None),
        (dict(messages=[dict(role="User", content=[dict(type="text", text="Hi")]), CHAT[1]]), None),
        (dict(messages=[dict(role="assistant", content=None, tool_calls=["f"])]), 'assistant: ["f"]'),
    ],
)
def test_each_kind_of_record(record, text, read):
    assert read(json.dumps(record, ensure_ascii=False)) == (text or "user: Hi\nassistant: Héllo") + "\n"


@pytest.mark.parametrize("piece", [1, 7, 2**16])
def test_each_way_to_save_records(piece, read, monkeypatch):
    monkeypatch.setattr(files, "_PIECE", piece)
    records, want = [dict(text='a "b"\n😀', score=-1.5e-9, seen=True), dict(text="]")], 'a "b"\n😀\n]\n'
    first, second = map(json.dumps, records)
    for text in (json.dumps(records), json.dumps(records, indent=2), f"\n{first}\n \n\ufeff{second}\n\n"):
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            assert read(text, "DATA.JSON", encoding=encoding, newline="\r\n") == want


def test_records_are_known_under_any_name(read):
    assert read('{"id": 1, "text": "a"}\n', "data.txt") == "a\n"
    assert read('{"a": 1} is JSON', "data.txt") == '{"a": 1} is JSON'


@pytest.mark.parametrize("kind", ["gpt", "llama"])
def test_a_record_has_its_special_tokens_once(kind, read):
    tokenizer = tokenizer_of(kind)
    cat = tokenizer("the cat", add_special_tokens=False).input_ids
    assert read('{"text": "the cat"}\n' * 2, tokenizer=tokenizer) == ([0] * (kind == "llama") + cat + [1]) * 2
    want = tokenizer.apply_chat_template(CHAT, return_dict=False)
    assert read(json.dumps(dict(messages=CHAT)), tokenizer=tokenizer) == want


def test_a_chat_has_the_same_tokens_on_any_day(read):
    tokenizer = tokenizer_of("llama")
    tokenizer.chat_template = "{{ strftime_now('%Y') }}"
    want = tokenizer("2025", add_special_tokens=False).input_ids
    assert read(json.dumps(dict(messages=CHAT)), tokenizer=tokenizer) == want


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"text": "a"', "not valid JSON"),
        ("{'text': 'a'}", "double quotes"),
        ('{"body": "a"}', r"needs a string as text.* has body \(str\)"),
        ('{"text": 5}', r"has text \(int\)"),
        ('["a", "b"]', "expected a JSON object"),
        ('{"text": "\\ud83d"}', "surrogates not allowed"),
        ('{"text": "\udce9"}', "0xe9"),
        ('{"messages": []}', "a list of messages"),
        ('{"messages": [{"role": "user"}]}', "needs role and content"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "text alone"),
        ('{"messages": [{"role": "system", "content": "a"}]}', "template refuses this chat: no system role"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "drops messages with the role 'narrator'"),
    ],
)
def test_a_bad_line_is_named(line, message, read, monkeypatch):
    monkeypatch.setattr(files, "_PIECE", 10)
    tokenizer = tokenizer_of("gpt") if "role" in message else None
    with pytest.raises(ValueError, match=f"data.jsonl.* line 3.*{message}"):
        read(f'{{"text": "a"}}\n\n{line}\n{{"text": "a"}}\n', tokenizer=tokenizer)


@pytest.mark.parametrize(("text", "message"), [("", "no text"), ("[]", "no text"), ('[{"text": "a"},', "not closed")])
def test_an_empty_or_cut_file(text, message, read):
    with pytest.raises(ValueError, match=f"data.jsonl.*{message}"):
        read(text)


@pytest.mark.parametrize("name", ["book.txt", "array.json"])
def test_memory_does_not_grow_with_the_corpus(name, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PIECE", 5000)
    tokenizer, page = tokenizer_of("llama"), prose(2000)
    peaks = []
    for pages in ([page] * 10, [page] * 50):
        (path := tmp_path / name).write_text("".join(pages) if name == "book.txt" else json.dumps(pages), "utf-8")
        tracemalloc.start()
        read_corpus([path], tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 20 * len(page)
