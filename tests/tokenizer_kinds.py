"""Small tokenizers of the three kinds that language models have. Each has a BOS, and fits a vocabulary of 320."""

import string

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB_SIZE = 320
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}say"
_SPECIAL = ["<unk>", "<s>", "</s>"]
_OPTIONS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": TEMPLATE}
_LETTERS = ["▁", *string.ascii_lowercase]
_MERGES = [("▁", "n"), ("▁n", "o"), ("n", "o"), ("▁", "s"), ("a", "y"), ("▁s", "ay"), ("▁", "▁")]


def _numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def _wrapped(backend):
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **_OPTIONS)


def byte_level():
    """As Llama 3's and Qwen's. One token ends inside a character."""
    merges = [tuple(part.replace("▁", "Ġ") for part in pair) for pair in _MERGES] + [("Ġ", "â")]
    tokens = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE(_numbered(tokens), merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return _wrapped(backend)


def byte_fallback():
    """SentencePiece, as Llama 2's and Mistral's."""
    tokens = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *_LETTERS, *map("".join, _MERGES)]
    return transformers.LlamaTokenizer(vocab=_numbered(tokens), merges=_MERGES, add_bos_token=True, **_OPTIONS)


def metaspace():
    """A unigram model without bytes, as XGLM's."""
    tokens = [*_SPECIAL, *_LETTERS, *'世界€é\n{}":,0123456789', *map("".join, _MERGES)]
    backend = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    backend.decoder = decoders.Metaspace()
    return _wrapped(backend)


KINDS = {kind.__name__: kind for kind in (byte_level, byte_fallback, metaspace)}
