"""A drafter with another tokenizer, for a target that has the tests' byte-level one."""

import torch
import transformers
from tokenizers import pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.models import edit_config, save_edited, save_noisy_copy

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTES = [_BYTE_OF[character] for character in sorted(pre_tokenizers.ByteLevel.alphabet())]
_OWN = ["<unk>", "<s>", "</s>", "no", "say"]

LACKED = range(4, 256, 24)  # With 100, which the narrow target favours.
TARGET_IDS = [-1] * len(_OWN) + [token for token in reversed(range(256)) if token not in LACKED]
DRAFT_IDS = [TARGET_IDS.index(_BYTES.index(ord("\n")) if token in LACKED else token) for token in range(256)]


def save_with_other_tokenizer(target, folder, noise=0.005):
    """A noisy copy that spells its bytes as SentencePiece does, in another order, and lacks some.

    The tokens that only it has get large logits, so they would often be drafted if they could be.
    """

    def renumber(tensors):
        rows = torch.tensor(TARGET_IDS)
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = tensors[name][rows]
        added_rows = tensors["lm_head.weight"][: len(_OWN)]
        added_rows.normal_(generator=torch.Generator().manual_seed(2))

    noisy = save_noisy_copy(target, folder / "noisy", noise)
    drafter = edit_config(save_edited(noisy, folder / "drafter", renumber), vocab_size=len(TARGET_IDS))
    for file in [*drafter.glob("tokenizer*"), *drafter.glob("chat_template*")]:
        file.unlink()
    pieces = _OWN + [f"<0x{_BYTES[token]:02X}>" for token in TARGET_IDS[len(_OWN) :]]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    transformers.LlamaTokenizer(vocab=vocabulary, merges=[]).save_pretrained(drafter)
    return drafter
