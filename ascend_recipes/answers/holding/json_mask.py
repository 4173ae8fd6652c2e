"""Keeping an answer to a JSON schema as it is written, with llguidance."""

import json
import re
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
from transformers import PreTrainedTokenizerBase

from ascend_recipes.base.console import UserError
from ascend_recipes.data.answer_sets.json_schema import Schema

# Some templates put a space before an answer, which its first token then holds.
_GRAMMAR = "start: SPACE? value\nSPACE: /[ \\n]{1,2}/\nvalue: %json "
_WITH_ESCAPES = {"x-guidance": {"json_allow_general_unicode_escapes": True}}


class JsonMasks:
    """Makes a mask for each answer. The schema is compiled once."""

    def __init__(self, schema: Schema, tokenizer: PreTrainedTokenizerBase, stops: list[int]) -> None:
        vocabulary = llguidance.hf.from_tokenizer(tokenizer, eos_token=stops[0])
        self._stops, self._vocabulary_size = stops, vocabulary.vocab_size
        # Without the option, a model that has learnt to write "\u4e2d" could not. llguidance 1.6 lacks it.
        has_the_option = not llguidance.LLMatcher.validate_grammar(_GRAMMAR + json.dumps(_WITH_ESCAPES))
        grammar = _GRAMMAR + json.dumps(_in_any_order(schema) | (_WITH_ESCAPES if has_the_option else {}))
        self._at_the_start = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        _require_no_error(self._at_the_start)

    def new(self) -> "JsonMask":
        return JsonMask(self._at_the_start.deep_copy(), self._stops, self._vocabulary_size)


class JsonMask:
    """Follows one answer. It is a `decoding.Guide`."""

    def __init__(self, matcher: llguidance.LLMatcher, stops: list[int], vocabulary_size: int) -> None:
        self._matcher, self._stops, self._vocabulary_size = matcher, stops, vocabulary_size

    def accepts(self, token: int) -> bool:
        if self._matcher.is_accepting():
            return token in self._stops
        is_text = token < self._vocabulary_size and token not in self._stops  # a model's head may have spare rows
        return is_text and bool(self._matcher.try_consume_tokens([token]))

    def take_the_best(self, logprobs: np.ndarray) -> int:
        if self._matcher.is_accepting():
            return self._stops[0]
        allowed = np.flatnonzero(np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logprobs)])
        _require_no_error(self._matcher)
        token = int(allowed[logprobs[allowed].argmax()])
        self._matcher.consume_token(token)
        return token


def _in_any_order(schema: Schema) -> Schema:
    """Return the schema with patterns in place of optional properties.

    llguidance keeps `properties` in their order. A model that learnt its keys in any order would lose each one that
    comes earlier in that list than the one that it wrote last.
    """
    changed: dict[str, Any] = dict(schema)
    if "items" in schema:
        changed["items"] = _in_any_order(schema["items"])
    fields = {key: _in_any_order(inner) for key, inner in changed.pop("properties", {}).items()}
    if "required" in schema:
        changed["properties"] = fields
    elif fields:
        changed["patternProperties"] = {_pattern_for(key): inner for key, inner in fields.items()}
        changed["maxProperties"] = len(fields)
    return changed


def _pattern_for(key: str) -> str:
    return "^" + re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", key) + "$"


def _require_no_error(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().strip().splitlines()[0]
        raise UserError(f"The answers can't be held to the run's JSON schema ({cause}). Pass --free_answers.")
