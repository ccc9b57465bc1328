"""The tokens of a text or a sample, and which of them are learned. With no tokenizer, a token is a byte of UTF-8."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ep_moe.cli.data import replies
from ep_moe.cli.data.records import Completion, Sample
from ep_moe.cli.data.replies import Stretch
from ep_moe.cli.data.templates import Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_OVERLAP_CHARACTERS = 4001
_HELD_TOKENS = 64


class Run(NamedTuple):
    """Some tokens of a file."""

    ids: Sequence[int]
    is_target: np.ndarray | bool = True
    ends_record: bool = False


def tokenize_text(pieces: Iterable[str], tokenizer: "Tokenizer | None") -> Iterator[Run]:
    """A file of plain text, as one record."""
    for ids in map(str.encode, pieces) if tokenizer is None else _tokenize_as_one(pieces, tokenizer):
        yield Run(ids)
    yield Run((), ends_record=True)


def _tokenize_as_one(pieces: Iterable[str], tokenizer: "Tokenizer") -> Iterator[list[int]]:
    """The tokens of the joined text, from windows that overlap.

    A window's last tokens may change with what follows, so they are left to the next window. That starts a little
    earlier, and only where it gives the same last tokens.
    """
    window = ""
    done = 0  # This many of the window's tokens have been given.
    for piece in pieces:
        window += piece
        overlap = window[-_OVERLAP_CHARACTERS:]
        ids = tokenizer(window, verbose=False).input_ids
        again = tokenizer(overlap, verbose=False).input_ids
        if len(again) > _HELD_TOKENS and ids[done:][-_HELD_TOKENS:] == again[-_HELD_TOKENS:]:
            yield ids[done:-_HELD_TOKENS]
            window = overlap
            done = len(again) - _HELD_TOKENS
    yield tokenizer(window, verbose=False).input_ids[done:]


def tokenize_sample(sample: Sample, tokenizer: "Tokenizer | None", template: Template, replies_only: bool) -> Run:
    if isinstance(sample, str):
        return tokenize_stretches([Stretch(sample, True)], tokenizer, is_templated=False)
    if isinstance(sample, Completion):
        stretches = [Stretch(sample.prompt, not replies_only), Stretch(sample.completion, True)]
        return tokenize_stretches(stretches, tokenizer, is_templated=False)
    if replies_only:
        stretches = replies.lay_out(sample, template)
    else:
        stretches = [Stretch(replies.whole_text(sample, template), True)]
    if not template.is_the_models:
        # The end of the record takes the place of the last line feed.
        *stretches, last = [stretch for stretch in stretches if stretch.text]
        stretches.append(last._replace(text=last.text.removesuffix("\n")))
    return tokenize_stretches(stretches, tokenizer, template.is_the_models)


def tokenize_stretches(stretches: list[Stretch], tokenizer: "Tokenizer | None", is_templated: bool) -> Run:
    """A record. Unless a template has ended it, the end-of-text token or a line feed does."""
    encoded = [stretch.text.encode() for stretch in stretches]  # This refuses half a surrogate pair, which JSON allows.
    is_learned = [stretch.is_learned for stretch in stretches]
    if tokenizer is None:
        is_target = np.repeat([*is_learned, is_learned[-1]], [*map(len, encoded), 1])
        return Run(b"".join(encoded) + b"\n", is_target, ends_record=True)

    is_mixed = any(is_learned) and not all(is_learned)
    if is_mixed and not tokenizer.is_fast:
        raise ValueError("finding a reply's tokens needs a tokenizer with a tokenizer.json; or pass --learn-prompts")
    text = "".join(stretch.text for stretch in stretches)
    tokens = tokenizer(text, add_special_tokens=not is_templated, return_offsets_mapping=is_mixed, verbose=False)
    ids = tokens.input_ids
    is_target = np.full(len(ids), is_learned[-1])
    if is_mixed and ids and text:
        characters = np.repeat(is_learned, [len(stretch.text) for stretch in stretches])
        is_target = _touching(np.array(tokens.offset_mapping), characters)
    if not is_templated and tokenizer.eos_token_id not in (None, *ids[-1:]):
        return Run([*ids, tokenizer.eos_token_id], np.append(is_target, is_learned[-1]), ends_record=True)
    return Run(ids, is_target, ends_record=True)


def _touching(offsets: np.ndarray, is_learned: np.ndarray) -> np.ndarray:
    """For each token, whether its first or last character is learned. An added token goes with the one before it."""
    starts, ends = offsets.T
    by_first = (starts < ends) & is_learned[np.minimum(starts, len(is_learned) - 1)]
    ends = np.maximum.accumulate(ends)
    return by_first | ((ends > 0) & is_learned[ends - 1])
