"""Builds the tokenizer that a GGUF file describes, or refuses if its way of splitting text is unknown."""

import re
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from autodeploy.base import disk_cache
from autodeploy.base.errors import UnsupportedModelError, summary
from autodeploy.factories.checkpoint.gguf.header import Metadata
from autodeploy.factories.checkpoint.gguf.metadata import listed_keys
from autodeploy.factories.checkpoint.gguf.token_types import PREFIX, field, tokens_of_type

_TEMPLATE = "tokenizer.chat_template"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# What llama.cpp's names for pre-tokenizers imply, beside the patterns that transformers has for most of them.
_GPT_NEOX = "mpt", "olmo"
_GPT2 = "gpt-2", *_GPT_NEOX
_GPT2_WITH_SINGLE_DIGITS = "smollm", "starcoder", "refact"
_NORMALISED = "qwen2", "qwen35", "deepseek-r1-qwen", *_GPT_NEOX
_ADDING_BOS = "llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2", "tekken", "pixtral"
_PREFERRING_WHOLE_WORDS = *_ADDING_BOS, "smaug-bpe", "gpt-4o"
_READ = re.compile(
    r"""
    tokenizer\.chat_template(s|\..+)?
    | tokenizer\.ggml\.(model | pre | tokens | token_type | scores | merges | suppress_tokens | eos_token_ids)
    | tokenizer\.ggml\.((bos|eos|eot|eom|unknown|padding)_token_id | add_(bos|eos)_token | add_space_prefix)
    | tokenizer\.ggml\.(normalizer\.(nfc|lowercase) | metaspace\.prepend_scheme)
    """,
    re.VERBOSE,
)
_HARMLESS = re.compile(
    r"""
    tokenizer\.huggingface\.json  # The same tokenizer again.
    | tokenizer\.ggml\.clean_spaces  # Answers keep their spaces.
    | tokenizer\.ggml\.(fim_[a-z]+|prefix|suffix|middle)_token_id  # A prompt for infilling spells these out.
    | tokenizer\.ggml\.(bos|unknown|padding)_token_ids
    # The rest serve encoders, and pairs of texts.
    | tokenizer\.ggml\.((seperator|cls|mask)_token_ids? | token_type_count)
    | tokenizer\.ggml\.add_(sep|seperator|cls|mask|unknown|padding)_token
    """,
    re.VERBOSE,
)
_HARMLESS_IF_UNSET = "remove_extra_whitespaces", "precompiled_charsmap", "normalizer.strip_accents", "dna_auto_tags"


def vocabulary(metadata: Metadata) -> dict[str, int]:
    """Each token's id. Those that only pad the embedding are left out."""
    unused = tokens_of_type(metadata, TokenType.UNUSED)
    return {token: index for index, token in enumerate(field(metadata, "tokens", ())) if token not in unused}


def chat_templates(metadata: Metadata) -> str | dict[str, str] | None:
    """As transformers holds them: by name if there is any but the default."""
    prefix = f"{_TEMPLATE}."
    named = {key.removeprefix(prefix): text for key, text in metadata.items() if key.startswith(prefix)}
    if not named:
        return metadata.get(_TEMPLATE)
    return named | {"default": metadata[_TEMPLATE]} if _TEMPLATE in metadata else named


def _check_keys(metadata: Metadata) -> None:
    unknown = {
        key: value
        for key, value in metadata.items()
        if key.startswith("tokenizer.")
        and not (_READ.fullmatch(key) or _HARMLESS.fullmatch(key))
        and (value or key.removeprefix(PREFIX) not in _HARMLESS_IF_UNSET)
    }
    if unknown:
        raise ValueError(f"it would leave out {listed_keys(unknown)}")


def _normalizers(metadata: Metadata) -> list[Any]:
    composes = field(metadata, "normalizer.nfc", field(metadata, "pre") in _NORMALISED)
    steps = (normalizers.NFC(), composes), (normalizers.Lowercase(), field(metadata, "normalizer.lowercase"))
    return [step for step, is_set in steps if is_set]


def _pre_tokenizer(name: str | None) -> Any:
    from transformers.integrations.gguf import gguf_tokenizer_mapping

    if name in _GPT2:
        return pre_tokenizers.ByteLevel(add_prefix_space=False)
    if name in _GPT2_WITH_SINGLE_DIGITS:
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _pre_tokenizer(_GPT2[0])])
    if not (pattern := getattr(gguf_tokenizer_mapping, "GGUF_PRE_TOKENIZER_SPLITS", {}).get(name)):
        raise ValueError(f"its pre-tokenizer {name!r:.80} is unknown to transformers {transformers.__version__}")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


def _byte_level(metadata: Metadata, vocab: dict[str, int]) -> Tokenizer:
    name = field(metadata, "pre")
    pre_tokenizer = _pre_tokenizer(name)
    if name in _GPT2:  # Transformers applies the original's `add_prefix_space` to no other kind.
        pre_tokenizer.add_prefix_space = field(metadata, "add_space_prefix", False)
    if (scheme := field(metadata, "metaspace.prepend_scheme", "never")) != "never":
        raise ValueError(f"its metaspace.prepend_scheme is {scheme!r:.80}, which byte-level BPE does not have")
    merges = [tuple(merge.split(" ")) for merge in metadata[PREFIX + "merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=name in _PREFERRING_WHOLE_WORDS))
    tokenizer.normalizer = normalizers.Sequence(steps) if (steps := _normalizers(metadata)) else None
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(metadata: Metadata, vocab: dict[str, int]) -> Tokenizer:
    """SentencePiece's BPE first joins the neighbours whose token has the best score."""
    scores = metadata[PREFIX + "scores"]
    pieces = tokens_of_type(metadata, TokenType.NORMAL)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[pieces[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    unknown = next(iter(tokens_of_type(metadata, TokenType.UNKNOWN)), None)
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding = _normalizers(metadata)
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = field(metadata, "metaspace.prepend_scheme")
    if field(metadata, "add_space_prefix", True) and scheme != "never":
        decoding.append(decoders.Strip(" ", left=1))
        if scheme is None:
            encoding.append(normalizers.Prepend(_SPACE))
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    encoding.append(normalizers.Replace(" ", _SPACE))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _add_marked_tokens(tokenizer: Tokenizer, metadata: Metadata, is_sentencepiece: bool) -> None:
    """Control tokens and those that users defined are matched whole. Phi-3's also take the white space after them."""
    strips = is_sentencepiece and metadata["general.architecture"] == "phi3"
    control = tokens_of_type(metadata, TokenType.CONTROL, TokenType.UNKNOWN)
    added = []
    for token in control | tokens_of_type(metadata, TokenType.USER_DEFINED):
        rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
        added.append(AddedToken(token, normalized=False, special=token in control, rstrip=rstrip))
    tokenizer.add_tokens(added)


def _backend(metadata: Metadata) -> Tokenizer:
    kind = field(metadata, "model")
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"its kind is {kind!r:.80}, and neither byte-level BPE nor SentencePiece")
    _check_keys(metadata)
    is_sentencepiece = kind == "llama"
    tokens = metadata[PREFIX + "tokens"]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = (_sentencepiece if is_sentencepiece else _byte_level)(metadata, vocab)
    _add_marked_tokens(tokenizer, metadata, is_sentencepiece)
    adds_bos = field(metadata, "add_bos_token", is_sentencepiece or field(metadata, "pre") in _ADDING_BOS)
    before = [tokens[metadata[PREFIX + "bos_token_id"]]] if adds_bos else []
    after = [tokens[metadata[PREFIX + "eos_token_id"]]] if field(metadata, "add_eos_token") else []
    ids = [(token, vocab[token]) for token in {*before, *after}]
    tokenizer.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=ids)
    return tokenizer


def load_gguf_tokenizer(metadata: Metadata, name: str, cache_key: Any) -> Any:
    """The file's tokenizer, as one of transformers'; `None` if it has none."""
    if field(metadata, "model", "none") in ("none", "no_vocab"):
        return None
    key = ["gguf tokenizer", cache_key]
    try:
        if cached := disk_cache.read(key):
            backend = Tokenizer.from_buffer(cached)
        else:
            backend = _backend(metadata)
            disk_cache.write(key, backend.to_str().encode())
        ids = {role: field(metadata, f"{key}_token_id") for role, key in _SPECIAL_TOKENS.items()}
        special = {role: metadata[PREFIX + "tokens"][index] for role, index in ids.items() if index is not None}
        template = chat_templates(metadata)
        return transformers.TokenizersBackend(tokenizer_object=backend, chat_template=template, **special)
    except Exception as error:  # The tokenizers library raises plain ones.
        raise UnsupportedModelError(
            f"The tokenizer in {name} cannot be used: {summary(error)}. "
            "Pass tokenizer= or hf_config_path=, the Hub id or the folder of the original model"
        ) from error
