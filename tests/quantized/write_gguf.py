"""Writes the GGUF files of tests/data/quantized with llama.cpp's own converter and quantiser.

Run `python -m tests.quantized.write_gguf LLAMA_CPP_SOURCES LLAMA_CPP_BINARIES`, with sentencepiece installed.
"""

import io
import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.quantized.originals import DATA, GGUF_MODELS, TEXTS, gguf_original, wide_llama

FOLDER = DATA / "gguf"
CORPUS = [*TEXTS, *Path(json.__file__).read_text().splitlines()] * 20
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}>"
# One for each matrix of the wide model's layers, in turn. Gate and up projections differ in all layers but the last.
TYPES = (
    *("q4_k", "q4_k", "q6_k", "q5_k", "q4_0", "q4_1", "q5_0"),
    *("q5_1", "q8_0", "q5_1", "iq4_nl", "iq4_xs", "mxfp4", "q2_k"),
    *("q3_k", "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs"),
    *("iq3_s", "tq1_0", "tq2_0", "q4_k", "q4_k", "q4_k", "q6_k"),
)
MATRICES = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"


def save_sentencepiece(folder, has_prefix):
    """Returns how SentencePiece itself encodes the texts without control tokens."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=384,
        byte_fallback=True,
        character_coverage=0.98,
        add_dummy_prefix=has_prefix,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE, "tokenizer_class": "LlamaTokenizer"})
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return {text: processor.encode(text, add_bos=True) for text in TEXTS if "<s>" not in text}


def save_bpe(folder, pre):
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    pattern = GGUF_PRE_TOKENIZER_SPLITS.get(pre)
    first = pre_tokenizers.Split(Regex(pattern), "isolated") if pattern else pre_tokenizers.Digits(True)
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.NFC() if pre == "qwen2" else None
    backend.pre_tokenizer = pre_tokenizers.Sequence([first, pre_tokenizers.ByteLevel(False, use_regex=not pattern)])
    backend.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<s>", "</s>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    if pre == "llama-bpe":
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    return {text: backend.encode(text).ids for text in TEXTS}


def convert(sources, model, pre, output, *flags):
    """Returns the ids that the original tokenizer gives."""
    from conversion.base import TextModel

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save_pretrained(folder)
        ids = save_bpe(folder, pre) if pre else save_sentencepiece(folder, "gemma" not in model.config.model_type)
        arguments = ["convert", name, "--outfile", str(output), "--model-name", "tiny", *flags]
        # It knows a pre-tokenizer by a hash of a published vocabulary's results.
        with (
            mock.patch.object(sys, "argv", arguments),
            mock.patch.object(TextModel, "get_vocab_base_pre", lambda *_: pre),
        ):
            runpy.run_path(sources / "convert_hf_to_gguf.py", run_name="__main__")
    return ids


def write_importances(path, names):
    """The smallest types cannot be made without."""
    import gguf

    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["uniform"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name in names:
        writer.add_tensor(f"{name}.weight.in_sum2", np.ones((1, 256), np.float32))
        writer.add_tensor(f"{name}.weight.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(sources, binaries):
    sys.path[:0] = str(sources), str(sources / "gguf-py")
    FOLDER.mkdir(parents=True, exist_ok=True)
    ids = {}
    for name, (_, pre, _) in GGUF_MODELS.items():
        flags = ["--fuse-qkv"] * ("fused" in name)
        ids[name] = convert(sources, gguf_original(name), pre, FOLDER / f"{name}.gguf", "--outtype", "q8_0", *flags)
    (FOLDER / "token_ids.json").write_text(json.dumps(ids) + "\n")

    def run(tool, *arguments):
        subprocess.run([binaries / tool, *arguments], check=True, cwd=scratch)

    with tempfile.TemporaryDirectory() as scratch:
        names = [f"blk.{layer}.{matrix}" for layer in range(4) for matrix in MATRICES]
        convert(sources, wide_llama(), "smollm", Path(scratch, "wide.gguf"), "--outtype", "bf16")
        write_importances(Path(scratch, "importances.gguf"), names)
        overrides = [part for pair in zip(names, TYPES, strict=True) for part in ("--tensor-type", "=".join(pair))]
        run("llama-quantize", "--imatrix", "importances.gguf", *overrides, "wide.gguf", "every-type.gguf", "Q4_K_M")
        run("llama-gguf-split", "--split-max-tensors", "20", "every-type.gguf", FOLDER / "every-type")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
