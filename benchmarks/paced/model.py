"""A made-up tokenizer of a real one's size and kind, and the configs of a target and a head that use it."""

import itertools
import random
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.lib.llama_8b import save_configs

_SPECIAL = "<unk>", "<s>", "</s>"  # Where Llama's config expects them.
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_SPACE = "Ġ"
_LONGEST_WORD = 12
FIRST_MERGED = len(_SPECIAL) + len(_BYTES)
CLOSING_TOKENS = [len(_SPECIAL) + _BYTES.index(mark) for mark in '"],}']  # What ends a value in JSON.
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY |= {"num_hidden_layers": 7}  # The fewest from which an EAGLE-3 head picks its three.


class Model(NamedTuple):
    target: Path
    head: Path
    vocab_size: int


def _merges(rng: random.Random) -> Iterator[tuple[str, str]]:
    """Pairs of marks and numbers of up to three digits, as in Llama 3, and then words without end."""
    yield from itertools.product(string.punctuation + _SPACE, string.punctuation)
    for digits in (1, 2):
        yield from itertools.product(map("".join, itertools.product(string.digits, repeat=digits)), string.digits)
    pieces = list(string.ascii_lowercase)
    starts = [_SPACE, *string.ascii_letters]
    while True:
        # Early pieces are short, and as in a language they are used the most.
        start = starts[int(len(starts) * rng.random() ** 2)]
        piece = pieces[int(len(pieces) * rng.random() ** 6)]
        if len(word := start + piece) <= _LONGEST_WORD:
            yield start, piece
            starts.append(word)
            if word[0] in string.ascii_lowercase:
                pieces.append(word)


def _tokenizer(vocab_size: int) -> Any:
    ids = {token: index for index, token in enumerate([*_SPECIAL, *_BYTES])}
    merges = []
    for pair in _merges(random.Random(0)):
        if len(ids) == vocab_size:
            break
        if (token := "".join(pair)) not in ids:
            ids[token] = len(ids)
            merges.append(pair)
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = dict(zip(("unk_token", "bos_token", "eos_token"), _SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def save_model(folder: Path, vocab_size: int, **shape: Any) -> Model:
    """Llama-3.1-8B but for `shape`, without weights."""
    target, drafting = save_configs(folder, vocab_size=vocab_size, **shape)
    _tokenizer(vocab_size).save_pretrained(target)
    return Model(target, drafting["model"], vocab_size)
