"""The files that go with a model's weights: its tokenizer, processors, chat templates, code and licence."""

import fnmatch
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE
from transformers.utils import CONFIG_NAME, cached_file

from ep_moe.integrations.transformers.exporting.origin import Origin

# Files are chosen by name, since a model's folder may also hold an optimizer, data, or weights in other formats.
_TOKENIZER = (
    *("*tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.*", "merges.txt", "*.model", "*.model.v*", "*.tiktoken"),
)
_TEMPLATES = ("chat_template*", "additional_chat_templates/*.jinja")
_OTHERS = ("*processor*.json", "*_config.json", "*.py", "LICEN[CS]E*", "NOTICE*", "USAGE_POLICY*", "USE_POLICY*")
_QUANTIZATION = "*quant*.json"
_STALE = ("adapter_config.json", "generation_config.json")
_log = logging.getLogger("ep_moe")


def write_companions(origin: Origin, tokenizer: Any, stage: Path, folder: Path, is_quantized: bool) -> None:
    """Write to `stage` what `folder` needs. `tokenizer` comes first, then the folder's own files, then the origin's."""
    source = _published_folder(origin)
    if source is not None:
        wanted = [*_TOKENIZER, *_TEMPLATES, *_OTHERS]
        left_out = [*_STALE, *_superseded(source, tokenizer, folder)]
        (wanted if is_quantized else left_out).append(_QUANTIZATION)
        for path in (*source.glob("*"), *source.glob("additional_chat_templates/*")):
            name = path.relative_to(source).as_posix()
            is_wanted = _matches(name, wanted) and not _matches(name, left_out)
            if is_wanted and path.is_file() and not (folder / name).exists():
                (stage / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, stage / name)
    if tokenizer is not None:
        tokenizer.save_pretrained(stage)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _superseded(source: Path, tokenizer: Any, folder: Path) -> tuple[str, ...]:
    """The files of two tokenizers must not mix, since one's `added_tokens.json` or template would alter the other."""
    if tokenizer is None:
        return (*_TOKENIZER, *_TEMPLATES) if (folder / TOKENIZER_CONFIG_FILE).exists() else ()
    given = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    try:
        published = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        has_same_tokens = (
            given.get_vocab() == published.get_vocab() and given.special_tokens_map == published.special_tokens_map
        )
        published_template = published.chat_template
    except (OSError, ValueError, ImportError, AttributeError):
        has_same_tokens = False
        published_template = None
    has_new_template = getattr(tokenizer, "chat_template", None) not in (None, published_template)
    return (*(() if has_same_tokens else _TOKENIZER), *(_TEMPLATES if has_new_template else ()))


def _published_folder(origin: Origin) -> Path | None:
    if not origin.name:
        return None
    try:
        config = cached_file(origin.name, CONFIG_NAME, **origin.hub_options | {"local_files_only": True})
    except (OSError, ValueError):
        config = None
    if config is None:
        _log.warning("The export lacks the tokenizer and processor files of %s, which is not found", origin.name)
        return None
    if not Path(origin.name).is_dir() and not origin.hub_options.get("local_files_only"):
        _download(origin)
    return Path(config).parent


def _download(origin: Origin) -> None:
    """The Hub's cache has only the files that were asked for, which a processor's seldom are."""
    options = dict(origin.hub_options)
    subfolder = Path(options.pop("subfolder", None) or "")
    patterns = [(subfolder / pattern).as_posix() for pattern in (*_TOKENIZER, *_TEMPLATES, *_OTHERS, _QUANTIZATION)]
    try:
        snapshot_download(origin.name, allow_patterns=patterns, **options)
    except Exception as error:  # No failure of the network is worth the trained weights.
        _log.warning("The export has only those files of %s that are in the cache: %s", origin.name, error)
