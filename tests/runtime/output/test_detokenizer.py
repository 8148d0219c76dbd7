"""Streamed text, with a tokenizer like Llama 2's: it falls back to bytes, and strips a text's first space."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

from autodeploy.runtime.output.detokenizer import Detokenizer
from autodeploy.text.token_text import TokenText

WORD = 256
SPECIAL = 257
EURO = list("€".encode())


@pytest.fixture(scope="module")
def tokenizer():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁word": WORD}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


@pytest.mark.parametrize(
    ("prompt", "tokens", "pieces", "flushed"),
    [
        pytest.param([SPECIAL], [WORD, WORD], ["word", " word"], "", id="the start of a text"),
        pytest.param([WORD], [SPECIAL, WORD], ["", " word"], "", id="a skipped token"),
        pytest.param([WORD, *[SPECIAL] * 5], [WORD], [" word"], "", id="a prompt that ends in skipped tokens"),
        pytest.param([WORD, *EURO, *EURO], [WORD], [" word"], "", id="a prompt that ends in bytes"),
        pytest.param([WORD, *[0xFF] * 30], [WORD], [" word"], "", id="a prompt that ends in stray bytes"),
        pytest.param(
            [WORD], [*EURO, 0xFF, WORD], ["", "", "€", "", "\ufffd word"], "", id="a stray byte after a character"
        ),
        pytest.param([WORD], EURO, ["", "", "€"], "", id="a split character"),
        pytest.param([WORD], [WORD, EURO[0]], [" word", ""], "\ufffd", id="a character that is cut off"),
        pytest.param([WORD], [ord("\n"), EURO[0], WORD], ["\n", "", "\ufffd word"], "", id="a stray byte after bytes"),
    ],
)
def test_the_pieces(tokenizer, prompt, tokens, pieces, flushed):
    detokenizer = Detokenizer(TokenText(tokenizer), prompt, skip_special_tokens=True)
    assert [detokenizer.add(token) for token in tokens] == pieces
    assert detokenizer.flush() == flushed


def test_bytes_that_never_become_a_character_are_released(tokenizer):
    detokenizer = Detokenizer(TokenText(tokenizer), [WORD], skip_special_tokens=True)
    released = "".join(detokenizer.add(0xFF) for _ in range(100))
    assert len(released) > 80
    assert released + detokenizer.flush() == "\ufffd" * 100


SPACES = decoders.Replace("▁", " ")
DECODERS = {
    "none": (None, True),
    "byte level": (decoders.ByteLevel(), True),
    "metaspace": (decoders.Metaspace(), True),
    "byte fallback": (decoders.Sequence([SPACES, decoders.ByteFallback(), decoders.Fuse()]), True),
    "a stripped start": (decoders.Sequence([SPACES, decoders.Fuse(), decoders.Strip(" ", 1, 0)]), True),
    "more stripped": (decoders.Sequence([SPACES, decoders.Fuse(), decoders.Strip(" ", 2, 0)]), False),
    "replacing across tokens": (decoders.Sequence([decoders.Fuse(), decoders.Replace("ab", "x")]), False),
    "word pieces": (decoders.WordPiece(), False),
    "suffixes": (decoders.BPEDecoder(), False),
    "no repeats": (decoders.CTC(), False),
}
PIECES = ["a", "b", "▁", "▁▁", "▁a", "Ġa", "Ã", "©", "é", "##b", "a</w>", ".", "<0xC3>", "<0xA9>", "<0x20>", "\ufffd"]


@pytest.mark.parametrize(("decoder", "has_fixed_texts"), DECODERS.values(), ids=DECODERS)
def test_fixed_texts_are_what_decoding_gives(decoder, has_fixed_texts):
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(PIECES)}, []))
    backend.decoder = decoder
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    tokenizer.add_tokens(["<think>"])
    usual, decoding = TokenText(tokenizer), TokenText(tokenizer)
    decoding.fixed_text = lambda token: ""
    assert bool(usual.fixed_text(0)) == has_fixed_texts
    for rng in map(random.Random, range(200)):
        prompt, answer = (rng.choices(range(len(tokenizer) + 1), k=length) for length in (2, 20))
        skips = rng.random() < 0.5
        one, other = (Detokenizer(texts, prompt, skip_special_tokens=skips) for texts in (usual, decoding))
        assert [*map(one.add, answer), one.flush()] == [*map(other.add, answer), other.flush()]


def test_a_tokenizer_that_decodes_in_its_own_way_is_asked_each_time(tokenizer):
    class Shouting(type(tokenizer)):
        def _decode(self, *args, **options):
            return super()._decode(*args, **options).upper()

    token_text = TokenText(Shouting(tokenizer_object=tokenizer.backend_tokenizer))
    assert Detokenizer(token_text, [WORD], skip_special_tokens=True).add(WORD) == " WORD"
