"""A chat as one text, in which each reply stands as the model would write it after its generation prompt.

Many templates rewrite a reply once another turn follows: they drop its thinking, or change its stop token. So the text
is not one rendering of the chat. Each reply is rendered as the last message, and joined to the next by what the
template puts between the two. A rendering sees only the turns near its reply, which keeps the time linear.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from ep_moe.cli.data.messages import Chat, Message
from ep_moe.cli.data.templates import MARK, Template

_INSTRUCTING_ROLES = ("system", "developer")
_KNOWN_ROLES = (*_INSTRUCTING_ROLES, "user", "assistant", "tool", "environment", "document", "available_tools")
_OPEN_THINKING = "<think>"
_CLOSE_THINKING = "</think>"


class Stretch(NamedTuple):
    text: str
    is_learned: bool


class _Turn(NamedTuple):
    prompt: str  # It runs from the end of the previous learned reply through the generation prompt.
    reply: str


def whole_text(chat: Chat, template: Template) -> str:
    _require_shown(chat, template)
    return template.render(chat.messages, chat.options)


def lay_out(chat: Chat, template: Template) -> list[Stretch]:
    _require_shown(chat, template)
    for message in chat.messages:
        if message["role"] not in _KNOWN_ROLES:
            raise ValueError(f"the role {message['role']!r} is unknown; call it user, assistant, system or tool")
    learned = [number for number, is_learned in enumerate(chat.is_learned) if is_learned]
    replies = [number for number in learned if _can_be_prompted(chat, number, template)]
    if not replies:
        return [Stretch(template.render(chat.messages, chat.options), False)]

    layout = _Layout(chat.messages, _options_for(chat, replies, template), template)
    pairs = list(zip([None, *replies], replies, strict=False))
    if not layout.is_local(pairs):
        layout.sees_all = True
    turns = [layout.turn(previous, number) for previous, number in pairs]
    stretches = [Stretch(turns[0].prompt, False)]
    followers = [turn.prompt for turn in turns[1:]] + [layout.ending(replies[-1])]
    for turn, following in zip(turns, followers, strict=True):
        stop = "" if template.ends_replies else _opening_tag(following, template)
        stretches.append(Stretch(turn.reply + stop, True))
        stretches.append(Stretch(following.removeprefix(stop), False))
    return stretches


def _require_shown(chat: Chat, template: Template) -> None:
    for message in itertools.dropwhile(lambda message: message["role"] in _INSTRUCTING_ROLES, chat.messages):
        if message["role"] not in ("user", "assistant") and not template.shows(message["role"]):
            raise ValueError(
                f"the model's chat template drops messages with the role {message['role']!r}, or moves them"
            )


def _can_be_prompted(chat: Chat, number: int, template: Template) -> bool:
    """Some templates have no generation prompt before the first question, so their models never write a greeting."""
    if any(message["role"] == "user" for message in itertools.islice(chat.messages, number)):
        return True
    try:
        template.render(chat.messages[:number], chat.options, prompting=True)
    except ValueError:
        return False
    return True


def _options_for(chat: Chat, replies: list[int], template: Template) -> Mapping[str, Any]:
    """The chat's own, with thinking switched on if a reply thinks and the generation prompt would forbid that."""
    thinker = next((number for number in replies if "thinking" in chat.messages[number]), None)
    if thinker is None or "enable_thinking" in chat.options:
        return chat.options
    for options in (chat.options, chat.options | dict(enable_thinking=True)):
        prompt = template.render(chat.messages[:thinker], options, prompting=True)
        if template.render(chat.messages[: thinker + 1], options).startswith(prompt):
            return options
    return chat.options


def _opening_tag(text: str, template: Template) -> str:
    """With the white space before it. Empty if the text opens with no tag."""
    tag = template.tag.match(text, len(text) - len(text.lstrip())) if template.is_the_models else None
    return text[: tag.end()] if tag else ""


class _Layout:
    """Renders the parts of one chat. Messages are given by their numbers."""

    def __init__(self, messages: list[Message], options: Mapping[str, Any], template: Template) -> None:
        self.sees_all = False
        self._messages = messages
        self._options = options
        self._template = template
        self._instructions = list(itertools.takewhile(lambda m: m["role"] in _INSTRUCTING_ROLES, messages))
        self._last_question = _latest_before(messages, "user")
        self._last_reply = _latest_before(messages, "assistant")

    def is_local(self, pairs: list[tuple[int | None, int]]) -> bool:
        """Whether the turns near a reply decide its text. They do not if the template counts the calls, say."""
        calls = [pair for pair in pairs if "tool_calls" in self._messages[pair[1]]]
        answers = [pair for pair in pairs if self._messages[pair[1] - 1]["role"] == "tool"]
        for previous, number in {*pairs[-1:], *calls[-1:], *answers[-1:]}:
            if previous is not None and len(self._context(previous)) < previous:
                whole = _Layout(self._messages, self._options, self._template)
                whole.sees_all = True
                if whole.turn(previous, number) != self.turn(previous, number):
                    return False
        return True

    def turn(self, previous: int | None, number: int) -> _Turn:
        """`previous` is the learned reply before this one."""
        if previous is None:
            context = self._messages[:number]
        else:
            context = self._context(previous) + self._messages[previous:number]
        whole_prompt = self._render(context, prompting=True)
        unused, reply = self._written(context, whole_prompt, self._messages[number])
        prompt = whole_prompt
        if previous is not None:
            prompt = self._after(previous, self._messages[previous + 1 : number], prompting=True)
        return _Turn(prompt.removesuffix(unused), reply)

    def ending(self, number: int) -> str:
        """What follows the last learned reply."""
        ending = self._after(number, self._messages[number + 1 :])
        if self._template.ends_replies or not self._template.is_the_models or _opening_tag(ending, self._template):
            return ending
        # The reply must still learn to stop, with the token that would open the next turn.
        calls = self._messages[number].get("tool_calls")
        follower = dict(role="user", content="Hi")
        if calls:
            follower |= dict(role="tool", name=calls[-1]["function"]["name"], tool_call_id=calls[-1].get("id", ""))
        return _opening_tag(self._after(number, [follower]), self._template) or self._template.end_of_text

    def _context(self, number: int) -> list[Message]:
        """Enough of the messages before a reply: the instructions, the question, and the latest tool exchange."""
        question = self._last_question[number]
        if self.sees_all or question < 0:
            return self._messages[:number]
        start = max(self._last_reply[number], question + 1)
        return [*self._instructions, self._messages[question], *self._messages[start:number]]

    def _written(self, context: list[Message], prompt: str, message: Message) -> tuple[str, str]:
        """The end of the generation prompt that the reply cannot follow, if any, and the reply's text."""
        text = self._template.through_stop(self._render([*context, message]))
        unmatched = ""
        reply = text.removeprefix(prompt)
        if not text.startswith(prompt):
            # The template may have rewritten the context too, so compare only what follows the context's last words.
            marked = [*context[:-1], *(last | dict(content=MARK) for last in context[-1:])]
            prompt_end = self._render(marked, prompting=True).rpartition(MARK)[2]
            text_end = self._template.through_stop(self._render([*marked, message])).rpartition(MARK)[2]
            shared = self._template.shared_length(prompt_end, text_end)
            unmatched = prompt_end[shared:]
            reply = text_end[shared:]
        reply = _with_thinking(prompt, reply, message)
        if prompt.rstrip().endswith(_OPEN_THINKING):
            fits = _CLOSE_THINKING in reply
        else:
            fits = not _thought(message) or _thought(message) not in reply
        return "" if fits else unmatched, reply

    def _after(self, number: int, following: list[Message], prompting: bool = False) -> str:
        """The text of the `following` messages, from the stop token of the reply before them."""
        marked = [*self._context(number), _marked(self._messages[number])]
        alone = self._render(marked)
        if MARK not in alone:
            dropped = "a tool call" if "tool_calls" in marked[-1] else "a reply"
            raise ValueError(f"the model's chat template drops {dropped} of this chat")
        reply_end = self._template.through_stop(alone).partition(MARK)[2]
        text = self._render([*marked, *following], prompting) if following or prompting else alone
        rest = text.partition(MARK)[2]
        shared = len(reply_end) if rest.startswith(reply_end) else self._template.shared_length(reply_end, rest)
        rest = rest[shared:]
        if self._template.tag.fullmatch(reply_end[shared:]):
            rest = rest.removeprefix(_opening_tag(rest, self._template))  # It is the stop token of an earlier turn.
        return rest.replace(MARK, "")

    def _render(self, messages: list[Message], prompting: bool = False) -> str:
        return self._template.render(messages, self._options, prompting)


def _latest_before(messages: list[Message], role: str) -> list[int]:
    """For each message, the number of the last earlier one with this role, or -1."""
    own = [number if message["role"] == role else -1 for number, message in enumerate(messages)]
    return list(itertools.accumulate(own, max, initial=-1))


def _marked(reply: Message) -> Message:
    if "tool_calls" not in reply:
        return reply | dict(content=MARK)
    *calls, last = reply["tool_calls"]
    function = last["function"] | dict(name=last["function"]["name"] + MARK)
    # Some templates move a call's content behind the tool's answer, where it would appear a second time.
    return reply | dict(content="", tool_calls=[*calls, last | dict(function=function)])


def _thought(message: Message) -> str:
    inline, closed, _ = message["content"].rpartition(_CLOSE_THINKING)
    return inline.strip().removeprefix(_OPEN_THINKING).strip() if closed else str(message.get("thinking", "")).strip()


def _with_thinking(prompt: str, reply: str, message: Message) -> str:
    """Put back the thinking that a template written only for inference drops even from the last reply."""
    thought = _thought(message)
    is_shown = thought in reply.partition(_CLOSE_THINKING)[0] and _CLOSE_THINKING in reply
    if not thought or is_shown or prompt.rstrip().endswith(_CLOSE_THINKING):
        return reply
    inline, closed, _ = message["content"].rpartition(_CLOSE_THINKING)
    answer = reply.removeprefix(_CLOSE_THINKING)
    if prompt.rstrip().endswith(_OPEN_THINKING):
        if not closed:
            return f"{thought}\n{_CLOSE_THINKING}\n\n{answer}"
        inline = inline.lstrip().removeprefix(_OPEN_THINKING)
        return (inline.removeprefix("\n") if prompt.endswith("\n") else inline) + closed + answer
    return inline + closed + answer if closed and thought not in reply else reply
