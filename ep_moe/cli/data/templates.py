"""A model's chat template, and what small probes show of its conventions. Few templates state them."""

import functools
import json
import os
import re
from collections.abc import Mapping
from datetime import date
from typing import TYPE_CHECKING, Any

from ep_moe.cli.data.messages import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

# Text that no chat holds and no template alters, which shows where a message lands.
MARK = "mark7f3a9c1e5b"
_OTHER_MARK = "mark2d8e6b4f0a"
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)
_QUESTION: Message = dict(role="user", content="Hi")
_CALL_ID = "call12345"


class Template:
    """With no tokenizer, or one without a template, each message is a line `role: content`."""

    def __init__(self, tokenizer: "Tokenizer | None") -> None:
        self._tokenizer: Any = tokenizer
        self.is_the_models = bool(getattr(tokenizer, "chat_template", None))
        self.end_of_text: str = getattr(tokenizer, "eos_token", None) or ""
        self._shown_roles: dict[str, bool] = {}

    def render(self, messages: list[Message], options: Mapping[str, Any], prompting: bool = False) -> str:
        """With `prompting`, the text ends in the generation prompt."""
        if not self.is_the_models:
            return "".join(map(_as_line, messages)) + ("assistant: " if prompting else "")
        if self._takes_parts:
            messages = [_with_parts(message) for message in messages]
        if any("tool_calls" in message for message in messages) and self._takes_strings:
            messages = [_with_string_arguments(message) for message in messages]
        text = self.render_unchanged(messages, options, prompting)
        if not prompting:
            return text
        ending, header = self._missing_prompt
        return text.removesuffix(ending) + header

    def render_unchanged(self, messages: list[Message], options: Mapping[str, Any], prompting: bool = False) -> str:
        from jinja2 import TemplateError

        source = _without_today(self._tokenizer.get_chat_template(None, options.get("tools")))
        try:
            # As a batch, since transformers refuses a lone chat with no message.
            return self._tokenizer.apply_chat_template(
                [messages], chat_template=source, add_generation_prompt=prompting, tokenize=False, **options
            )[0]
        except (TemplateError, TypeError, LookupError) as error:
            raise ValueError(f"the model's chat template refuses this chat: {error}") from error

    @functools.cached_property
    def tag(self) -> re.Pattern[str]:
        """Matches a special token, or what is written like one."""
        added = self._tokenizer.added_tokens_decoder.values() if self.is_the_models else ()
        special = [token.content for token in added if token.special and not re.fullmatch(_TAG, token.content)]
        return re.compile("|".join([*map(re.escape, sorted(special, key=len, reverse=True)), _TAG]))

    @property
    def ends_replies(self) -> bool:
        """Whether a reply ends in a stop token of its own. If not, the model stops at the next turn's first token."""
        return bool(self.tag.search(self._closings[0]))

    def through_stop(self, text: str) -> str:
        """The text of a chat that ends in a reply, without what follows the stop token."""
        if not self.ends_replies:
            return text
        return text.removesuffix(self._after_stop).rstrip()

    def shows(self, role: str) -> bool:
        """Whether a message of this role appears where it stands, after a reply."""
        if role not in self._shown_roles:
            reply = _calling({}) if role == "tool" else dict(role="assistant", content=_OTHER_MARK)
            probe = dict(role=role, content=MARK, tool_call_id=_CALL_ID, name="f")
            try:
                text = self.render([_QUESTION, reply, probe], {})
                self._shown_roles[role] = text.find(MARK) > text.find(_OTHER_MARK)
            except ValueError:
                self._shown_roles[role] = True  # The template refuses the role itself, in its own words.
        return self._shown_roles[role]

    def shared_length(self, first: str, second: str) -> int:
        """Of the start that both have, which does not end within a tag."""
        length = len(os.path.commonprefix([first, second]))  # noqa: RUF071
        for text in (first, second):
            for tag in self.tag.finditer(text):
                if tag.start() < length < tag.end():
                    length = tag.start()
        return length

    @functools.cached_property
    def _closings(self) -> tuple[str, str]:
        """What follows a reply's content at the end of a chat, and before another question."""
        chat = [_QUESTION, dict(role="assistant", content=MARK)]
        at_end = self.render(chat, {})
        within = self.render([*chat, _QUESTION], {})
        return at_end.partition(MARK)[2], within.partition(MARK)[2]

    @functools.cached_property
    def _after_stop(self) -> str:
        at_end, within = self._closings
        shared = at_end[: self.shared_length(at_end, within)]
        if self.end_of_text and self.end_of_text in shared:
            return at_end.partition(self.end_of_text)[2]
        tags = list(self.tag.finditer(at_end))
        # Some templates end the whole chat with more than a turn's end: an end of text, or the next reply's header.
        has_more = tags[0].end() <= len(shared) < tags[-1].end()
        return at_end[tags[0 if has_more else -1].end() :]

    @functools.cached_property
    def _missing_prompt(self) -> tuple[str, str]:
        """For a template with no generation prompt: how it ends a chat, and the reply's header that goes there."""
        question = _with_parts(_QUESTION) if self._takes_parts else _QUESTION
        asked = self._try([question])
        if not asked or asked != self.render_unchanged([question], {}, prompting=True):
            return "", ""
        answered, found, _ = self.render([_QUESTION, dict(role="assistant", content=MARK)], {}).partition(MARK)
        shared = self.shared_length(asked, answered)
        return (asked[shared:], answered[shared:]) if found and answered[shared:].strip() else ("", "")

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Some templates of vision models print content only from a list of parts."""
        question = dict(role="user", content=MARK)
        return MARK not in self._try([question]) and MARK in self._try([_with_parts(question)])

    @functools.cached_property
    def _takes_strings(self) -> bool:
        """Some templates print a call's arguments as they are, and so need them encoded."""
        arguments = {MARK: 1}
        from_object = self._try([_QUESTION, _calling(arguments)])
        from_string = self._try([_QUESTION, _calling(json.dumps(arguments))])
        return json.dumps(arguments) in from_string and (MARK not in from_object or repr(arguments) in from_object)

    def _try(self, messages: list[Message]) -> str:
        try:
            return self.render_unchanged(messages, {})
        except ValueError:
            return ""


@functools.lru_cache
def _without_today(source: str) -> str:
    """Some templates print today's date, and a run must resume on another day."""
    return _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), source)


def _calling(arguments: object) -> Message:
    call = dict(id=_CALL_ID, type="function", function=dict(name="f", arguments=arguments))
    return dict(role="assistant", content="", tool_calls=[call])


def _with_parts(message: Message) -> Message:
    return message | dict(content=[dict(type="text", text=message["content"])])


def _with_string_arguments(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | dict(function=call["function"] | dict(arguments=arguments)))
    return message | dict(tool_calls=calls) if calls else message


def _as_line(message: Message) -> str:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if "tool_calls" in message else ""
    return f"{message['role']}: {message['content']}{calls}\n"
