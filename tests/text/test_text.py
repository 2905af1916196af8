from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash_trt.text.streaming import Detokenizer, StopMatcher
from dflash_trt.text.tokenizer import Tokenizer
from tests.support.pairs import REFERENCE


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(REFERENCE / "qwen3" / "target", 272)


def cut_up(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def test_a_continuation_keeps_its_leading_space():
    def decode(tokens):  # as SentencePiece does
        return "".join([" Hello", " world"][token] for token in tokens).removeprefix(" ")

    assert (Detokenizer(decode).push(1), Detokenizer(decode, [0]).push(1)) == ("world", " world")


@given(st.text("a é日本😀\ufffd\n", max_size=20))
def test_characters_come_whole_and_soon(tokenizer, text):
    ids, detokenizer, sent = tokenizer.tokenize("." + text, add_special_tokens=True), Detokenizer(tokenizer.decode), ""
    for count, token in enumerate(ids, 1):
        sent += detokenizer.push(token)
        assert ("." + text).startswith(sent)
        assert len(tokenizer.decode(ids[:count])) - len(sent) <= 3
    assert sent + detokenizer.flush() == "." + text
    assert b"".join(map(tokenizer.token_bytes, ids)) == ("." + text).encode()


@given(st.lists(st.integers(0, 271), max_size=30))
def test_any_tokens_stream_to_their_whole_text(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer.decode)
    assert "".join(map(detokenizer.push, ids)) + detokenizer.flush() == tokenizer.decode(ids)


def test_a_space_that_depends_on_the_token_before_is_kept():
    words = ["", " Hello", " big", " world"]  # SentencePiece drops the space that starts a text
    detokenizer = Detokenizer(lambda ids: "".join(words[i] for i in ids).removeprefix(" "))
    assert "".join(map(detokenizer.push, [1, 2, 0, 3])) == "Hello big world"


@given(st.text("abc", max_size=20), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3), st.data())
def test_text_ends_before_the_stop_string_that_completes_first(text, stops, data):
    matcher, sent = StopMatcher(stops), ""
    for piece in cut_up(text, data):
        if not matcher.stopped:
            sent += matcher.push(piece)
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    end, start = min(found, default=(len(text), len(text)))
    assert (sent + matcher.flush(), matcher.stopped) == (text[:start], text[start:end] or None)
