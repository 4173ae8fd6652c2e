"""Encoding text so that a control token that a user typed stays text."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerBase

from ascend_recipes.data.pictures import formats
from ascend_recipes.data.samples.vocabulary import stop_tokens, written_by_the_template

_MARK = "\ufdd0"  # a Unicode noncharacter, put inside a typed control token while the template runs
# Qwen's pre-tokenizer always cuts after a digit, and between a letter and an ASCII non-letter. So we may as well.
_CUT_INTO_WORDS = ("Qwen2Tokenizer", "Qwen3_5Tokenizer")
_PART = r"[^A-Za-z0-9]*+(?:[A-Za-z]++|[0-9])?"
_WORD = re.compile(rf"(?=.){_PART}(?:(?=[^\0-\x7f]){_PART})*+", re.DOTALL)


class Tokens:
    """Encodes text to token ids, with caches for the segments and words that repeat."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = list(tokenizer.added_tokens_decoder.values())
        control = control_tokens(tokenizer)
        self._control = _any_of(token.content for token in control)
        self._marked_control = _any_of(_mark(token.content) for token in control)
        self._added = re.compile(f"({_any_of(token.content for token in added).pattern})")
        self._boundary = re.compile(f"(?={_any_of(t.content for t in control if not t.lstrip).pattern})")
        # Each turn's prompt repeats the turns before it, and rows repeat a system prompt.
        self._segment = functools.lru_cache(maxsize=512)(self.encode_once)
        self._word = functools.lru_cache(maxsize=2**16)(lambda word: tuple(self._ids(word)))
        joins_words = any(token.lstrip or token.rstrip or token.single_word for token in added)
        self._by_words = type(tokenizer).__name__ in _CUT_INTO_WORDS and not (joins_words or tokenizer.add_prefix_space)

    def disarm(self, value: Any) -> Any:
        """Mark the control tokens in every string of a record, so that `encode` tells them from the template's."""
        if isinstance(value, str):
            return self._control.sub(lambda found: _mark(found[0]), value)
        if isinstance(value, dict):
            return {self.disarm(key): self.disarm(inner) for key, inner in value.items()}
        return [self.disarm(inner) for inner in value] if isinstance(value, list) else value

    def has_control(self, text: str) -> bool:
        """Whether the text holds a control token, such as <|im_end|>."""
        return bool(self._control.search(text))

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text, caching each segment between control tokens."""
        ids: list[int] = []
        for segment in self._boundary.split(text):
            if segment:  # a text that starts with a control token has an empty one first
                ids += self.encode_segment(segment)
        return ids

    def segments(self, text: str) -> list[str]:
        """Cut a text before each control token. The tokenizer does so before anything else, so this changes no id."""
        return self._boundary.split(text)

    def encode_segment(self, segment: str) -> list[int]:
        """Return the ids of one of a text's `segments`. The list may be the cache's own, so it must not be changed."""
        return self._segment(segment) if len(segment) < 20_000 else self.encode_once(segment)

    def encode_once(self, text: str) -> list[int]:
        """Return the ids of a text that will not come again, and so is not cached whole.

        Its words will come again, and looking one up is far quicker than encoding it.
        """
        if _MARK not in text and not self._by_words:
            return self._ids(text)
        ids: list[int] = []
        for number, part in enumerate(self._added.split(text)):
            if _MARK in part:
                ids += self._plain.encode(self._marked_control.sub(lambda found: found[0].replace(_MARK, ""), part)).ids
            elif part:
                has_words = self._by_words and not number % 2 and part[:12].isascii()  # Chinese would gain nothing
                for word in _WORD.findall(part) if has_words else [part]:
                    ids += self._word(word) if len(word) < 32 else self._ids(word)
        return ids

    def _ids(self, text: str) -> list[int]:
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    @functools.cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """The same tokenizer, without its added tokens."""
        plain = tokenizers.Tokenizer(self._backend.model)
        plain.normalizer, plain.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        return plain


def control_tokens(tokenizer: PreTrainedTokenizerBase) -> list[tokenizers.AddedToken]:
    """Return the tokens that frame a chat or a document. Any other, such as one that the user added, may be typed."""
    named = [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, *stop_tokens(tokenizer)]
    if picture_format := formats.of(tokenizer):
        named.append(tokenizer.convert_ids_to_tokens(picture_format.placeholder))
    in_use = f"{tokenizer.chat_template} {written_by_the_template(tokenizer)} {' '.join(filter(None, named))}"
    # DeepSeek does not flag its role tokens as special. <think> and <tool_call> are meant to be typed.
    added = tokenizer.added_tokens_decoder.values()
    marks = [token for token in added if token.special or re.fullmatch(r"<[|｜].+[|｜]>", token.content)]
    return [token for token in marks if token.content in in_use]


def _mark(token: str) -> str:
    return token[0] + _MARK + token[1:]


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
