"""The learned tokens of a chat are what the model would write, under every chat template that TRL ships."""

import importlib.util
import json
import os
import re
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from chat_tokens import CHATML, byte_tokenizer, marked, stretches

from ep_moe.cli.corpus import read_corpus
from ep_moe.cli.data.records import interpret
from ep_moe.cli.data.templates import Template
from ep_moe.cli.data.tokens import tokenize_sample

TRL = importlib.util.find_spec("trl")
if TRL is None:
    pytest.skip("needs the chat templates of TRL", allow_module_level=True)
SOURCES = {
    file.stem: file.read_text("utf-8") for file in sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja"))
}
PROPERTIES = dict(port=dict(type="string", description="Where"))
PARAMETERS = dict(type="object", properties=PROPERTIES, required=["port"])
TOOLS = [dict(type="function", function=dict(name="tide", description="High tide", parameters=PARAMETERS))]


def user(content):
    return dict(role="user", content=content)


def reply(content, thought=None, **fields):
    thinking = dict.fromkeys(["reasoning_content", "thinking", "reasoning"], thought) if thought else {}
    return dict(role="assistant", content=content, **thinking, **fields)


def exchange(number, thought=None):
    call = dict(id=f"call0000{number}", type="function", function=dict(name="tide", arguments=dict(port=f"P{number}")))
    answer = dict(role="tool", content=f"T{number}", tool_call_id=call["id"], name="tide")
    return [reply("", thought, tool_calls=[call]), answer]


CHATS = {
    "plain": [user("Q1"), reply("A1"), user("Q2"), reply("A2"), user("Q3"), reply("A3"), user("Q4"), reply("A4")],
    "system": [dict(role="system", content="S1"), user("Q1"), reply("A1"), user("Q2"), reply("A2")],
    "thinking": [user("Q1"), reply("A1", "R1"), user("Q2"), reply("A2", "R2")],
    "tools": [user("Q1"), *exchange(1), *exchange(2), reply("A1"), user("Q2"), *exchange(3), reply("A2")],
    "thinking tools": [user("Q1"), *exchange(1, "R1"), reply("A1", "R2"), user("Q2"), exchange(2, "R3")[0]],
}
# What these families put after the token that stops a reply, when the reply ends the chat.
AFTER_THE_STOP = {"phi3": r"\s*<eos>$", "phi4_mini": "<eos>$", "llama3_1_v2": r"<\|start_header_id\|>\w+<[^<]*$"}
FIXED_DAY = date(2025, 1, 1)
NEEDS_PARTS = ("idefics", "llava", "smolvlm")


def ours(tokenizer, template=None, **record):
    run = tokenize_sample(interpret(record, {}), tokenizer, template or Template(tokenizer), replies_only=True)
    return stretches(SimpleNamespace(tokens=np.array(run.ids), is_target=run.is_target), tokenizer)


class Oracle:
    """Renders each whole prefix of a chat, as a server does at inference."""

    def __init__(self, name, tokenizer, tools):
        self.name = name
        self.tokenizer = tokenizer
        self.options = dict(tools=tools)

    def think_if_needed(self, messages):
        """A reply that thinks cannot follow a generation prompt that closes the thinking."""
        if "thinking" in messages[1] and not self.is_consistent(messages):
            self.options["enable_thinking"] = True
            if not self.is_consistent(messages):
                del self.options["enable_thinking"]

    def is_consistent(self, messages):
        prompt, text = self.turn(messages, 1)
        return text.startswith(prompt)

    def adapted(self, messages):
        messages = json.loads(json.dumps(messages))
        for message in messages:
            if self.name.startswith(NEEDS_PARTS):
                message["content"] = [dict(type="text", text=message["content"])]
            for call in message.get("tool_calls", []) if self.needs_strings() else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        return messages

    def needs_strings(self):
        return re.search(r"\+ tool\['function'\]\['arguments'\] \+", SOURCES[self.name])

    def render(self, messages, **options):
        return self.tokenizer.apply_chat_template(self.adapted(messages), tokenize=False, **self.options | options)

    def turn(self, messages, number):
        """The generation prompt, and the text through the reply's stop token."""
        text = self.render(messages[: number + 1])
        for family, pattern in AFTER_THE_STOP.items():
            text = re.sub(pattern, "", text) if self.name.startswith(family) else text
        if self.name.startswith("glm") and not self.name.endswith("_training"):
            text += "<|observation|>" if "tool_calls" in messages[number] else "<|user|>"
        return self.render(messages[:number], add_generation_prompt=True), text.rstrip()

    def masked(self, messages):
        """What the template itself marks as generated."""
        options = dict(return_dict=True, return_assistant_tokens_mask=True)
        tokens = self.tokenizer.apply_chat_template(self.adapted(messages), **self.options | options)
        return self.tokenizer.decode(np.array(tokens["input_ids"])[np.array(tokens["assistant_masks"], bool)].tolist())


def words(text):
    return re.findall(r"(?<![A-Za-z0-9])[QASRPT]\d", text)


@pytest.mark.parametrize("name", SOURCES)
def test_each_reply_is_learned_as_the_model_would_write_it(name, monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: FIXED_DAY))
    tokenizer = byte_tokenizer(SOURCES[name], "<eos>")
    template = Template(tokenizer)
    checked = set()
    for kind, messages in CHATS.items():
        tools = TOOLS if "tools" in kind else None
        oracle = Oracle(name, tokenizer, tools)
        try:
            whole = oracle.render(messages)
        except Exception:
            whole = None
        if whole is None or (tools and not {"P1", "T1"} <= set(words(whole))):
            with pytest.raises(ValueError, match=r"chat template (refuses|drops)"):
                ours(tokenizer, template, messages=messages, tools=tools)
            continue
        oracle.think_if_needed(messages)
        whole = oracle.render(messages)
        got = ours(tokenizer, template, messages=messages, tools=tools)
        replies = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        learned = [place for place, (_, is_learned) in enumerate(got) if is_learned]
        turns = [oracle.turn(messages, number) for number in replies]
        for number, place, (prompt, text) in zip(replies, learned, turns, strict=True):
            context = "".join(part for part, _ in got[:place])
            written = got[place][0]
            own = words(json.dumps(messages[number]))
            assert set(words(written)) <= set(own), kind
            assert {word for word in own if word[0] != "R" or word in words(text)} <= set(words(written)), kind
            assert [word for word in words(context) if word[0] in "QT"] == [w for w in words(prompt) if w[0] in "QT"]
            if text.startswith(prompt):
                assert written == text[len(prompt) :], kind
                assert context[-12:] == prompt[-12:], kind
            else:
                # The template contradicts its own generation prompt. All that follows their common start is written.
                rest = text[len(os.path.commonprefix([prompt, text])) :]  # noqa: RUF071
                rewrites_context = not set(words(rest)) <= set(own)
                assert text.endswith(written) if rewrites_context else written.endswith(rest), kind
        # A template that rewrites no turn gives the text of the whole chat, with a last stop token if that lacks one.
        stop = turns[-1][1][len(whole) :]
        if all(text.startswith(prompt) and (whole + stop).startswith(text) for prompt, text in turns):
            assert "".join(part for part, _ in got) == whole + stop, kind
            # Phi's own marks go past the stop token, and DiffusionGemma's omit a header that the model must write.
            if name.endswith("_training") and not name.startswith(("phi", "diffusion_gemma")):
                generated = "".join(got[place][0] for place in learned)
                assert "".join(generated.split()) == "".join(oracle.masked(messages).split()), kind
        checked.add(kind)
    assert "plain" in checked


@pytest.fixture
def read(tmp_path):
    def text(source, eos="<eos>", **record):
        tokenizer = byte_tokenizer(SOURCES.get(source, source), eos)
        (tmp_path / "data.jsonl").write_text(json.dumps(record))
        return marked(read_corpus([tmp_path / "data.jsonl"], tokenizer, replies_only=True), tokenizer)

    return text


@pytest.mark.parametrize(
    ("name", "answer", "want"),
    [
        ("deepseek_r1_distill", reply("<think>\nHm\n</think>\n\nNoon"), "<think>\n«Hm\n</think>\n\nNoon<"),
        ("deepseek_r1_distill", reply("Noon", "Hm"), "<think>\n«Hm\n</think>\n\nNoon<"),
        ("deepseek_r1_distill_v2", reply("<think>Hm</think>Noon"), ">«<think>Hm</think>Noon<"),
        ("deepseek_r1_distill", reply("Noon"), "Assistant\uff5c>«Noon<"),
        ("glm4_7", reply("Noon"), "<|assistant|><think>«</think>Noon<|user|>»"),
        ("gemma4_v7", reply("Noon"), "<|channel>thought\n<channel|>«Noon<turn|>»"),
        ("qwen3_5_nothink", reply("Noon", "Hm"), "<think>\n«Hm\n</think>\n\nNoon<|im_end|>»"),
        ("qwen3", dict(role="assistant", content="Noon", reasoning="Hm"), "«<think>\nHm\n</think>\n\nNoon<|im_end|>»"),
    ],
)
def test_where_a_template_contradicts_its_generation_prompt(name, answer, want, read):
    assert want in read(name, messages=[user("When?"), answer])


def test_a_reply_that_is_not_learned_stands_as_history(read):
    want = "<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\nA1<|im_end|>\n<|im_start|>user\nQ2<|im_end|>\n"
    want += "<|im_start|>assistant\n«<think>\nR2\n</think>\n\nA2<|im_end|>»\n"
    first, answer, second, last = CHATS["thinking"]
    assert read("qwen3", prompt=[first, answer, second], completion=[last]) == want
    assert read("qwen3", messages=[first, answer | dict(weight=0), second, last]) == want


def test_the_words_beside_a_call_stand_once(read):
    call, answer = exchange(1)
    text = read("gemma4_v10", messages=[user("Q1"), call | dict(content="Looking"), answer, reply("A1")])
    assert text.count("Looking") == text.count("<|tool_response>") == 1


def test_the_records_own_options_reach_the_template(read):
    text = read("qwen3", messages=CHATS["plain"][:2], chat_template_kwargs=dict(enable_thinking=False))
    assert text.endswith("</think>\n\n«A1<|im_end|>»\n")


def test_a_template_without_a_generation_prompt(read):
    source = CHATML.partition("{% if add")[0]
    assert re.findall("«(.*?)»", read(source, messages=CHATS["system"])) == ["A1<|end|>", "A2<|end|>"]


def test_a_template_without_a_stop_token(read):
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
    )
    want = "user: Q1\nassistant: «A1\n»user: Q2\nassistant: «A2\n<eos>»"
    assert read(source, messages=CHATS["plain"][:4]) == want


def test_a_template_that_numbers_its_turns(read):
    source = CHATML.replace("{{ m.content }}", "{{ m.content }} #{{ loop.index }}")
    assert re.findall(r"«A\d #(\d)", read(source, messages=CHATS["plain"])) == ["2", "4", "6", "8"]


def test_a_call_that_the_template_would_drop_is_refused(read):
    calls = [*exchange(1)[0]["tool_calls"], *exchange(2)[0]["tool_calls"]]
    with pytest.raises(ValueError, match=r"line 1: .* drops a tool call"):
        read("gptoss", messages=[user("Q1"), reply("", tool_calls=calls)])


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe"])
@pytest.mark.parametrize("kind", ["questions", "calls"])
def test_the_work_is_linear_in_the_turns(name, kind, monkeypatch):
    tokenizer = byte_tokenizer(SOURCES[name])
    rendered = []
    render = Template.render
    monkeypatch.setattr(
        Template, "render", lambda *given, **named: rendered.extend(given[1]) or render(*given, **named)
    )

    def work(turns):
        rendered.clear()
        step = [reply("A", "R"), user("Q")] if kind == "questions" else exchange(1, "R")
        ours(tokenizer, messages=[user("Q"), *step * turns, reply("A")])
        return len(rendered)

    assert work(80) < 4.5 * work(20)
