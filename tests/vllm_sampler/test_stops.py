"""The cheap test before a decode must never change where a completion ends."""

import random
from unittest.mock import patch

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tests.tiny import make_tokenizer
from trainer.sampler import Sampling, StopStrings


def sentencepiece_like():
    """Pieces of several characters, a leading space that is dropped, and bytes for all else."""
    pieces = ["▁", "▁a", "a", "b", "ab", "b▁", "▁▁", ":", "a:b", *(f"<0x{byte:02X}>" for byte in "\né€".encode())]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend), range(len(pieces))


def byte_level():
    tokenizer = make_tokenizer("qwen2")
    return tokenizer, tokenizer.encode("ab :\né€<|im_end|>")


@pytest.mark.parametrize("make", [sentencepiece_like, byte_level])
@pytest.mark.parametrize("strings", [["\n"], ["a "], [" a", "b:"], ["é"], ["€a", ":"]])
def test_completions_end_where_a_decode_of_every_tail_ends_them(make, strings):
    (tokenizer, alphabet), draw = make(), random.Random(0)
    ends, found = StopStrings(strings, tokenizer), 0
    for _ in range(100):
        ids = []
        while len(ids) < 30:
            ids.append(draw.choice(alphabet))
            tail = tokenizer.decode(ids[-ends.window :])
            assert ends(ids) == (expected := any(stop in tail for stop in strings)), ids
            if expected:
                found += 1
                break
    assert found


def test_most_tokens_cost_no_decode():
    tokenizer = make_tokenizer()
    ends, ids = StopStrings(["\nProblem:"], tokenizer), tokenizer.encode("so x = 12, " * 50)
    with patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        assert not any(ends(ids[:length]) for length in range(1, len(ids)))
    assert decode.call_count <= 2 * len(set(ids))
    assert Sampling(270, ends=ends).stop_strings == ("\nProblem:",) and Sampling(270).stop_strings == ()
