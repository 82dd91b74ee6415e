"""Load the model's tokenizer, as the class that `AutoTokenizer.from_pretrained(model.name)` would choose."""

import copy
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer

from rewards.errors import UserError
from trainer.model.files import Source
from trainer.system.downloads import one_line

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
PROBE = "Tom has 12 apples and eats 3.\nHow many are left? \\boxed{9}"


def load_tokenizer(sources: list[Source], config: Any) -> Any:
    """Load the tokenizer, and refuse one that garbles text. `config` is the text config."""
    source = _with_tokenizer(sources)
    tokenizer = _read(source, _whole_config(source, config))
    if (text := _round_trip(tokenizer)) != PROBE:
        raise UserError(
            f"model.name={source.name}: its tokenizer, a {type(tokenizer).__name__}, turns {PROBE!r} into {text!r}, so "
            "prompts and answers would be garbled; upgrade transformers, or if tokenizer.json is sound, set "
            '"tokenizer_class": "TokenizersBackend" in tokenizer_config.json'
        )
    return tokenizer


def load_tokenizer_as(sources: list[Source], config: Any, name: str) -> Any | None:
    """Load the tokenizer as transformers' class `name`, so that a run keeps the class that it began with.

    Return None if there is no such class, or if it garbles text. `config` is the text config.
    """
    if not (kind := getattr(transformers, name, None)):
        return None
    tokenizer = _read(_with_tokenizer(sources), config, kind)
    return tokenizer if _round_trip(tokenizer) == PROBE else None


def _with_tokenizer(sources: list[Source]) -> Source:
    for source in reversed(sources):
        if any((source.folder / name).is_file() for name in TOKENIZER_FILES):
            return source
    raise UserError(f"model.name={sources[-1].name} holds no tokenizer; save one there with save_pretrained")


def _whole_config(source: Source, text: Any) -> Any:
    """Build the config from which transformers corrects a wrong tokenizer class, by the model's type and Hub id."""
    if not (source.folder / "config.json").is_file():  # An adapter has no config.
        return None
    try:
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    except (ImportError, ValueError):  # A tower needs timm, or the repository's own code.
        config = copy.copy(text)
    config.name_or_path = source.name
    return config


def _read(source: Source, config: Any, kind: Any = AutoTokenizer) -> Any:
    options = {"config": config} if kind is AutoTokenizer else {}  # Another class would keep it, and fail to save.
    try:
        return kind.from_pretrained(source.folder, trust_remote_code=False, **options)
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file.
        reason = one_line(error)
        raise UserError(f"model.name={source.name}: its tokenizer did not load ({reason}); save it again") from error


def _round_trip(tokenizer: Any) -> str:
    return tokenizer.decode(tokenizer.encode(PROBE, add_special_tokens=False)).strip()  # Some prepend a space.
