"""Builds the tokenizer that a GGUF file describes, or refuses if its way of splitting text is unknown."""

from collections.abc import Mapping
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from autodeploy.core import disk_cache
from autodeploy.core.errors import UnsupportedModelError, summary

Metadata = Mapping[str, Any]

_PREFIX = "tokenizer.ggml."
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# What llama.cpp's names for pre-tokenizers imply, beside the patterns that transformers has for most of them.
_GPT_NEOX = "mpt", "olmo"
_GPT2 = "gpt-2", *_GPT_NEOX
_GPT2_WITH_SINGLE_DIGITS = "smollm", "starcoder", "refact"
_NORMALISED = "qwen2", "qwen35", "deepseek-r1-qwen", *_GPT_NEOX
_ADDING_BOS = "llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2", "tekken", "pixtral"
_PREFERRING_WHOLE_WORDS = *_ADDING_BOS, "smaug-bpe", "gpt-4o"
# A file names at most three end tokens, and often leaves out the one that ends a turn.
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>"}
_HARMONY_END_TOKENS = {"<|return|>", "<|call|>"}  # There, <|end|> only ends one message of an answer.


def _field(metadata: Metadata, name: str, default: Any = None) -> Any:
    return metadata.get(_PREFIX + name, default)


def _tokens_of_type(metadata: Metadata, *kinds: TokenType) -> dict[str, int]:
    pairs = zip(_field(metadata, "tokens", ()), _field(metadata, "token_type", ()), strict=False)
    return {token: index for index, (token, kind) in enumerate(pairs) if kind in kinds}


def vocabulary(metadata: Metadata) -> dict[str, int]:
    """Each token's id. Those that only pad the embedding are left out."""
    unused = _tokens_of_type(metadata, TokenType.UNUSED)
    return {token: index for index, token in enumerate(_field(metadata, "tokens", ())) if token not in unused}


def end_token_ids(metadata: Metadata) -> set[int]:
    marked = _tokens_of_type(metadata, TokenType.CONTROL, TokenType.USER_DEFINED)
    names = _END_TOKENS | (_HARMONY_END_TOKENS if marked.keys() >= _HARMONY_END_TOKENS else {"<|end|>"})
    stated = {_field(metadata, f"{name}_token_id") for name in ("eos", "eot", "eom")}
    return {index for index in stated if isinstance(index, int)} | {marked[name] for name in names & marked.keys()}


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
    name = _field(metadata, "pre")
    pre_tokenizer = _pre_tokenizer(name)
    merges = [tuple(merge.split(" ")) for merge in metadata[_PREFIX + "merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=name in _PREFERRING_WHOLE_WORDS))
    tokenizer.normalizer = normalizers.NFC() if name in _NORMALISED else None
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(metadata: Metadata, vocab: dict[str, int]) -> Tokenizer:
    """SentencePiece's BPE first joins the neighbours whose token has the best score."""
    scores = metadata[_PREFIX + "scores"]
    pieces = _tokens_of_type(metadata, TokenType.NORMAL)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[pieces[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    unknown = next(iter(_tokens_of_type(metadata, TokenType.UNKNOWN)), None)
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if _field(metadata, "add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _add_marked_tokens(tokenizer: Tokenizer, metadata: Metadata, is_sentencepiece: bool) -> None:
    """Control tokens and those that users defined are matched whole. Phi-3's also take the white space after them."""
    strips = is_sentencepiece and metadata["general.architecture"] == "phi3"
    control = _tokens_of_type(metadata, TokenType.CONTROL, TokenType.UNKNOWN)
    added = []
    for token in control | _tokens_of_type(metadata, TokenType.USER_DEFINED):
        rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
        added.append(AddedToken(token, normalized=False, special=token in control, rstrip=rstrip))
    tokenizer.add_tokens(added)


def _backend(metadata: Metadata) -> Tokenizer:
    kind = _field(metadata, "model")
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"its kind is {kind!r:.80}, and neither byte-level BPE nor SentencePiece")
    is_sentencepiece = kind == "llama"
    tokens = metadata[_PREFIX + "tokens"]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = (_sentencepiece if is_sentencepiece else _byte_level)(metadata, vocab)
    _add_marked_tokens(tokenizer, metadata, is_sentencepiece)
    adds_bos = _field(metadata, "add_bos_token", is_sentencepiece or _field(metadata, "pre") in _ADDING_BOS)
    before = [tokens[metadata[_PREFIX + "bos_token_id"]]] if adds_bos else []
    after = [tokens[metadata[_PREFIX + "eos_token_id"]]] if _field(metadata, "add_eos_token") else []
    ids = [(token, vocab[token]) for token in {*before, *after}]
    tokenizer.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=ids)
    return tokenizer


def load_gguf_tokenizer(metadata: Metadata, name: str, cache_key: Any) -> Any:
    """The file's tokenizer, as one of transformers'; `None` if it has none."""
    if _field(metadata, "model", "none") in ("none", "no_vocab"):
        return None
    key = ["gguf tokenizer", cache_key]
    try:
        if cached := disk_cache.read(key):
            backend = Tokenizer.from_buffer(cached)
        else:
            backend = _backend(metadata)
            disk_cache.write(key, backend.to_str().encode())
        ids = {role: _field(metadata, f"{own}_token_id") for role, own in _SPECIAL_TOKENS.items()}
        special = {role: metadata[_PREFIX + "tokens"][index] for role, index in ids.items() if index is not None}
        template = metadata.get("tokenizer.chat_template")
        return transformers.TokenizersBackend(tokenizer_object=backend, chat_template=template, **special)
    except Exception as error:  # The tokenizers library raises plain ones.
        raise UnsupportedModelError(
            f"The tokenizer in {name} cannot be used: {summary(error)}. "
            "Pass tokenizer= or hf_config_path=, the Hub id or the folder of the original model"
        ) from error
