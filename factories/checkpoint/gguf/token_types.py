"""Which of a GGUF file's tokens are control tokens, and which of those end an answer."""

from typing import Any

from gguf import TokenType

from autodeploy.factories.checkpoint.gguf.header import Metadata

PREFIX = "tokenizer.ggml."
# A file names at most three end tokens, and often leaves out the one that ends a turn.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
}
_ENDS_IF_CONTROL = {"</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]"}  # In some vocabularies these are plain text.
# Where an answer ends at either of a pair, <|end|> only ends one of its messages.
_ENDS_OF_MESSAGES = {"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"}
# Converters have given these the type of plain text, when the original listed them only as added tokens.
_CONTROL = _ENDS | {"<start_of_turn>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>"}


def field(metadata: Metadata, name: str, default: Any = None) -> Any:
    return metadata.get(PREFIX + name, default)


def tokens_of_type(metadata: Metadata, *kinds: TokenType) -> dict[str, int]:
    """Each one's id."""
    tokens = field(metadata, "tokens", ())
    pairs = zip(tokens, field(metadata, "token_type") or [TokenType.NORMAL] * len(tokens), strict=False)
    return {
        token: index
        for index, (token, stated) in enumerate(pairs)
        if (TokenType.CONTROL if token in _CONTROL else stated) in kinds
    }


def end_token_ids(metadata: Metadata) -> set[int]:
    control = tokens_of_type(metadata, TokenType.CONTROL)
    names = (_ENDS | _ENDS_IF_CONTROL) & control.keys()
    if any(pair <= names for pair in _ENDS_OF_MESSAGES):
        names.discard("<|end|>")
    stated = [field(metadata, f"{role}_token_id") for role in ("eos", "eot", "eom")]
    further = field(metadata, "eos_token_ids")  # Ollama's.
    stated += further if isinstance(further, list) else [further]
    return {index for index in stated if isinstance(index, int) and index >= 0} | {control[name] for name in names}
