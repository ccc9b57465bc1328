"""Training files as people have them give the tokens that they should, or an error that names the line."""

import csv
import gzip
import io
import json
import random
import sys
import tracemalloc

import pytest
from chat_tokens import byte_tokenizer, marked
from processes import python, succeeded

from ep_moe import files
from ep_moe.cli.corpus import read_corpus
from ep_moe.cli.data.records import parse_columns

datasets = pytest.importorskip("datasets")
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
    monkeypatch.setattr(files, "_PIECE_BYTES", 5000)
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
    ],
)
def test_each_kind_of_record(record, text, read):
    assert read(json.dumps(record, ensure_ascii=False)) == (text or "user: Hi\nassistant: Héllo") + "\n"


@pytest.mark.parametrize("piece", [1, 7, 2**16])
def test_each_way_to_save_records(piece, read, monkeypatch):
    monkeypatch.setattr(files, "_PIECE_BYTES", piece)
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
        ('{"prompt": "a", "completions": ["b"], "labels": [true]}', "Name its columns"),
        ('{"question": "a", "choices": ["b"], "answer": "A"}', "lack this record's choices"),
        ('{"messages": [{"from": "gpt", "value": "a", "weight": 0.5}]}', "weight must be 0 or 1"),
        ('{"messages": [{"from": "function_call", "value": "f()"}]}', "must be JSON"),
        ('{"messages": []}', "a list of messages"),
        ('{"messages": [{"role": "user"}]}', "needs role and content"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "text alone"),
        ('{"messages": [{"role": "system", "content": "a"}]}', "template refuses this chat: no system role"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "drops messages with the role 'narrator'"),
    ],
)
def test_a_bad_line_is_named(line, message, read, monkeypatch):
    monkeypatch.setattr(files, "_PIECE_BYTES", 10)
    tokenizer = tokenizer_of("gpt") if "role" in message else None
    with pytest.raises(ValueError, match=f"data.jsonl.* line 3.*{message}"):
        read(f'{{"text": "a"}}\n\n{line}\n{{"text": "a"}}\n', tokenizer=tokenizer)


@pytest.mark.parametrize(("text", "message"), [("", "no text"), ("[]", "no text"), ('[{"text": "a"},', "not closed")])
def test_an_empty_or_cut_file(text, message, read):
    with pytest.raises(ValueError, match=f"data.jsonl.*{message}"):
        read(text)


@pytest.mark.parametrize("name", ["book.txt", "array.json"])
def test_memory_does_not_grow_with_the_corpus(name, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PIECE_BYTES", 5000)
    tokenizer, page = tokenizer_of("llama"), prose(2000)
    peaks = []
    for pages in ([page] * 10, [page] * 50):
        (path := tmp_path / name).write_text("".join(pages) if name == "book.txt" else json.dumps(pages), "utf-8")
        tracemalloc.start()
        read_corpus([path], tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 20 * len(page)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_peak_of_resident_memory_does_not_grow_either(tmp_path):
    """Arrow and the JSON parser allocate where tracemalloc does not see."""
    program = """
import json, pathlib, re, sys
import pyarrow, pyarrow.parquet
from ep_moe.cli.data import sources
folder = pathlib.Path(sys.argv[1])
page = "some words " * 2000
layouts = {
    "array.json": ("[", json.dumps(dict(text=page)) + ",", '"end"]'),
    "lines.jsonl": ("", json.dumps(dict(text=page)) + "\\n", ""),
    "table.csv": ("text\\n", page + "\\n", ""),
}
for count in (1000, 9000):
    for name, (start, row, end) in layouts.items():
        with (folder / name).open("w") as file:
            file.writelines([start, *[row] * count, end])
    group = pyarrow.table(dict(text=[page] * 100))
    plain = dict(compression="none", use_dictionary=False)
    with pyarrow.parquet.ParquetWriter(folder / "table.parquet", group.schema, **plain) as writer:
        for _ in range(count // 100):
            writer.write_table(group)
    for path in folder.iterdir():
        assert sum(1 for _ in sources.read_records(path, sources.read_text(path))) >= count
        path.unlink()
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    small, large = map(int, succeeded(python("-c", program, tmp_path)).split())
    # In KiB, this is half of what each file has grown by. Arrow's threads alone add a few steps of 16 MiB.
    assert large - small < 86_000


@pytest.fixture
def learn(tmp_path):
    """The text of a byte-level model, with what it learns in guillemets."""

    def text(name, content=None, columns=None, tokenizer=None):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        corpus = read_corpus([tmp_path / name], tokenizer, True, columns and parse_columns(columns))
        return marked(corpus, tokenizer)

    return text


def said(*contents):
    return [dict(role=("user", "assistant")[number % 2], content=text) for number, text in enumerate(contents)]


ONE = "user: Q\nassistant: «A\n»"
AFTER_ANOTHER = "user: P\nassistant: B\n" + ONE


@pytest.mark.parametrize(
    ("record", "want"),
    [
        (dict(prompt="Q", completion="A"), "Q«A\n»"),
        (dict(prompt="Q", completion=""), "Q«\n»"),
        (dict(messages=said("P", "B", "Q", "A")), "user: P\nassistant: «B\n»" + ONE),
        (dict(conversations=[{"from": "human", "value": "Q"}, {"from": "model", "value": "A"}]), ONE),
        (dict(instruction="Q", input="", output="A", text="### Q ### A"), ONE),
        (dict(instruction="Q", input=float("nan"), output="A", history=[["P", "B"]]), AFTER_ANOTHER),
        (dict(instruction="Q", context="C", response="A", category="qa"), "user: Q\n\nC\nassistant: «A\n»"),
        (dict(question="Q", answer="A"), ONE),
        (dict(id="1", system_prompt="S", question="Q", response="A"), "system: S\n" + ONE),
        (dict(prompt=said("P", "B", "Q"), completion=said("Q", "A")[1:]), AFTER_ANOTHER),
        (dict(prompt="Q", chosen="A", rejected="X"), "Q«A\n»"),
        (dict(system="", question="Q", chosen="A", rejected="X"), ONE),
        (dict(prompt=said("Q"), chosen=said("Q", "A")[1:], rejected=said("Q", "X")[1:]), ONE),
        (dict(prompt="Q", chosen=said("Q", "A"), rejected=said("Q", "X")), ONE),
        (dict(chosen=said("P", "B", "Q", "A"), rejected=said("P", "B", "Q", "X")), AFTER_ANOTHER),
        (dict(conversations=said("Q"), chosen=said("Q", "A")[1], rejected=said("Q", "X")[1]), ONE),
        (dict(chosen="The sky is blue.", rejected="The sky is black."), "The sky is« blue.\n»"),
        (dict(text="Dull.", label=0), "«Dull.\n»"),
    ],
)
def test_what_each_schema_learns(record, want, learn):
    assert learn("data.jsonl", json.dumps(record)) == want


def as_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    data = io.BytesIO()
    datasets.Dataset.from_list(rows).to_parquet(data)
    return data.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


FORMATS = {
    "data.jsonl": as_lines,
    "data.jsonl.gz": lambda rows: gzip.compress(as_lines(rows).encode("utf-16")),
    "array.json": json.dumps,
    "indented.json": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "data.csv": as_csv,
    "semicolons.CSV": lambda rows: as_csv(rows, delimiter=";").encode("utf-8-sig"),
    "data.tsv": lambda rows: as_csv(rows, delimiter="\t").encode("utf-16"),
    "data [1].parquet": as_parquet,
}


@pytest.mark.parametrize("name", FORMATS)
def test_values_stay_as_they_were_written(name, learn):
    answers = ["007", "NA", "1.0", "2024-01-02", "null", "", " a, b; c\t", 'a "b"\n\nc', "é😀\u2028", "True"]
    rows = [dict(prompt=f"0{number}", completion=answer, label=True) for number, answer in enumerate(answers * 15)]
    rejected = dict(prompt="Q", completion="X", label=False)
    assert learn(name, FORMATS[name]([rejected, *rows])) == "".join(f"{r['prompt']}«{r['completion']}\n»" for r in rows)


@pytest.mark.parametrize("name", ["data.jsonl", "array.json", "data.csv", "data [1].parquet"])
def test_each_call_keeps_its_own_arguments(name, learn):
    calls = [dict(b=1, a="2024-01-02"), dict(c=0.1 + 0.2), {}]
    if "parquet" not in name:  # Its writer gives each key one type and place.
        calls.append(dict(a=None, c=1, b=1.0))
    functions = [dict(name="f", arguments=arguments) for arguments in calls]
    chats = [[*said("Q"), dict(role="assistant", content="", tool_calls=[dict(function=f)])] for f in functions]
    rows = [dict(messages=json.dumps(chat) if "csv" in name else chat) for chat in chats]
    want = [f"<|start|>user\nQ<|end|>\n<|start|>assistant\n«<call>{json.dumps(f)}</call><|end|>»\n" for f in functions]
    assert learn(name, FORMATS[name](rows), tokenizer=byte_tokenizer()) == "".join(want)


def test_each_spelling_of_a_call_gives_the_same_tokens(learn):
    function = dict(name="f", arguments=dict(a=1))
    encoded = dict(name="f", arguments='{"a": 1}')
    for turn in (
        dict(role="assistant", content=None, tool_calls=[dict(type="function", function=encoded)]),
        dict(role="assistant", function_call=encoded),
        dict(role="assistant", tool_calls=[function]),
        {"from": "function_call", "value": json.dumps(function)},
    ):
        text = learn("data.jsonl", json.dumps(dict(messages=[*said("Q"), turn])), tokenizer=byte_tokenizer())
        assert text.endswith(f"«<call>{json.dumps(function)}</call><|end|>»\n")


def test_a_reply_under_an_unknown_role_is_refused(learn):
    with pytest.raises(ValueError, match="line 1: the role 'oracle' is unknown"):
        learn("data.jsonl", json.dumps(dict(messages=[*said("Q"), dict(role="oracle", content="A")])))


def test_records_of_several_schemas_share_a_file(learn):
    assert learn("data.csv", "text,prompt,completion\nT,,\n,,\n,Q,A\n") == "«T\n»Q«A\n»"
    assert learn("data.json", json.dumps(["T", dict(question="Q", answer="A")])) == "«T\n»" + ONE


def test_a_space_after_the_separator_counts_only_if_the_header_has_none(learn):
    assert learn("data.csv", 'prompt, completion\nQ, "A, B"\n') == "Q«A, B\n»"
    assert learn("data.csv", "prompt,completion\nQ, A\n") == "Q« A\n»"


def test_columns_can_be_named(learn):
    table = "Frage,Antwort,text,label\nQ,A,T,0\n"
    assert learn("data.csv", table, "prompt=Frage,response=antwort,label=") == ONE
    assert learn("data.csv", table, "prompt=Frage,completion=Antwort,label=") == "Q«A\n»"
    assert learn("data.csv", table, "text=Antwort") == "«A\n»"
    assert learn("data.csv", "instruction,Antwort,text\nQ,A,T\n", "output=Antwort") == ONE
    with pytest.raises(ValueError, match="row 2: --columns names fraeg, but this record has frage"):
        learn("data.csv", table, "prompt=Fraeg,response=Antwort")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.csv", "prompt,completion\nQ, really,A\n", "row 2: it has more cells"),
        ("data.csv", "prompt,completion\nQ,a,b,c,d\n", "more cells than the first.* line 2,"),
        ("data.csv", "prompt,completion\n" + "Q,A\n" * 63 + "Q,a,b,c\n", "more cells than the first.* line 65,"),
        ("data.csv", "prompt,completion\nQ,A\nQ\n", "row 3: it has fewer cells"),
        ("data.csv", 'prompt,completion\nQ,A\nQ,"A\nQ,A\n', "rows 1 to 65: .*stray quote"),
        ("data.csv", "text,text\na,b\n", "two columns named text"),
        ("data.csv", "", "holds no text"),
        ("data.json", '[{"text": "a"}, {"text": }]', "record 2: this is not valid JSON"),
        ("data.json", '[["Q", "A"]]', "record 1: expected a JSON object"),
        ("data.parquet", "text", "not a whole Parquet file"),
        ("book.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "not a whole gzip file"),
        ("book.txt", "text".encode("utf-16-le"), "not UTF-8 text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named(name, content, message, learn, capfd):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        learn(name, content)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("content", ['{"text": "%s"}', '[{"text": "%s"}]'])
def test_a_record_past_the_limit_is_refused(content, learn, monkeypatch):
    monkeypatch.setattr("ep_moe.cli.data.sources._LONGEST_RECORD", 2**17)
    with pytest.raises(ValueError, match="1: it passes the limit"):
        learn("data.json", content % ("a" * 2**19))


def test_plain_text_may_be_gzipped(learn):
    assert learn("book.txt.gz", gzip.compress("a\r\né\r".encode("utf-16"))) == "«a\né\n»"


def test_a_folder_gives_its_training_files(learn, tmp_path):
    contents = {
        "README.md": "About",
        "load.py": "pass",
        ".cache/old.jsonl": '"old"',
        "data/train-1.csv": "text\nB",
        "data/train-0.jsonl": '"A"',
        "data/test-0.jsonl": '"held out"',
        "more.txt": "C",
    }
    for name, content in contents.items():
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_text(content)
    assert learn("set") == "«A\nB\nC»"


def test_a_folder_from_save_to_disk(learn, tmp_path):
    features = datasets.Features(messages=datasets.List(datasets.Json()))
    train = datasets.Dataset.from_list([dict(messages=said("Q", "A"))] * 2, features=features)
    datasets.DatasetDict(train=train, test=train).save_to_disk(tmp_path / "set", num_shards=dict(train=2, test=1))
    datasets.load_from_disk(tmp_path / "set").map(lambda _: dict(seen=True))  # This leaves a copy in the folder.
    assert learn("set") == learn("set/train") == ONE * 2


def test_reading_leaves_nothing_behind_and_stays_off_the_network(tmp_path):
    for folder in ("data", "home", "scratch"):
        (tmp_path / folder).mkdir()
    for name, write in FORMATS.items():
        content = write([dict(text="A")])
        (tmp_path / "data" / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    program = """
import os, pathlib, sys
from ep_moe.cli.corpus import read_corpus
def forbid(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(9)
sys.addaudithook(forbid)
print(len(read_corpus([pathlib.Path(sys.argv[1])], None).tokens))
"""
    places = dict.fromkeys(["HOME", "HF_HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
    result = python("-c", program, tmp_path / "data", TMPDIR=str(tmp_path / "scratch"), HF_HUB_OFFLINE="0", **places)
    assert int(succeeded(result)) == 2 * len(FORMATS)
    assert [*(tmp_path / "home").iterdir(), *(tmp_path / "scratch").iterdir()] == []
