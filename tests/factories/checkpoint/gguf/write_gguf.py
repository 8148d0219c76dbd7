"""Writes the GGUF files of tests/data/quantized with llama.cpp's own converter and quantiser.

Run `python -m tests.factories.checkpoint.gguf.write_gguf LLAMA_CPP_SOURCES LLAMA_CPP_BINARIES`, with sentencepiece
installed.
"""

import contextlib
import copy
import io
import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.factories.checkpoint.quantized.originals import (
    DATA,
    GGUF_MODELS,
    HYBRID_MODELS,
    TEXTS,
    gguf_original,
    wide_llama,
)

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
    backend.normalizer = normalizers.NFC() if pre in ("qwen2", "qwen35", "olmo") else None
    to_bytes = pre_tokenizers.ByteLevel(False, use_regex=not pattern)
    backend.pre_tokenizer = to_bytes if pre == "olmo" else pre_tokenizers.Sequence([first, to_bytes])
    backend.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<s>", "</s>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    if pre in ("llama-bpe", "lfm2", "pixtral", "falcon-h1"):
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    return {text: backend.encode(text).ids for text in TEXTS}


def add_mtp_head(folder, config):
    """Qwen's has one layer, like the model's last."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    last = f"model.layers.{config['num_hidden_layers'] - 1}."
    head = {key.replace(last, "mtp.layers.0."): tensors[key].clone() for key in tensors if key.startswith(last)}
    width = config["hidden_size"]
    head |= {
        f"mtp.{norm}.weight": torch.ones(width) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    head["mtp.fc.weight"] = torch.ones(width, 2 * width)
    safetensors.torch.save_file(tensors | head, folder / "model.safetensors")


def as_published(folder):
    """The converter knows some models only in their publishers' dialects, which transformers does not write."""
    config = json.loads((folder / "config.json").read_text())
    kind, layers = config["model_type"], config.get("layer_types") or config.get("layers_block_type")
    if kind in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"):
        add_mtp_head(folder, config)
    elif kind == "granitemoehybrid":
        config["layer_types"] = ["attention" if layer == "full_attention" else "mamba" for layer in layers]
    elif kind == "bamba":
        config["attn_rotary_emb"] = config["hidden_size"] // config["num_attention_heads"] // 2
    elif kind == "nemotron_h":
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        config["hybrid_override_pattern"] = "".join(letters[layer] for layer in config.pop("layers_block_type"))
        config["num_hidden_layers"] = len(layers)
        if "moe" not in layers:
            config = {key: value for key, value in config.items() if "expert" not in key}
    elif kind == "kimi_linear":
        config["linear_attn_config"] = {
            "full_attn_layers": [number for number, layer in enumerate(layers, 1) if layer == "full_attention"],
            "short_conv_kernel_size": config["linear_conv_kernel_dim"],
            "head_dim": config["linear_head_dim"],
        }
        config |= {"first_k_dense_replace": 1, "moe_router_activation_func": "sigmoid"}
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        renamed = {key.replace("layers.0.block_sparse_moe", "layers.0.mlp"): tensor for key, tensor in tensors.items()}
        safetensors.torch.save_file(renamed, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return config


def convert(sources, model, pre, output, *flags):
    """Returns the ids that the original tokenizer gives."""
    from conversion.base import ModelBase, TextModel

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save_pretrained(folder)
        config = as_published(folder)
        ids = save_bpe(folder, pre) if pre else save_sentencepiece(folder, "gemma" not in model.config.model_type)
        arguments = ["convert", name, "--outfile", str(output), "--model-name", "tiny", *flags]
        # It knows a pre-tokenizer by a hash of a published vocabulary's results.
        with (
            mock.patch.object(sys, "argv", arguments),
            mock.patch.object(TextModel, "get_vocab_base_pre", lambda *_: pre),
            # Through transformers, it would add that library's defaults to a publisher's config.
            mock.patch.object(ModelBase, "load_hparams", lambda *_, **__: copy.deepcopy(config))
            if model.config.model_type == "nemotron_h"
            else contextlib.nullcontext(),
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
    for name, (_, pre, _) in (GGUF_MODELS | HYBRID_MODELS).items():
        flags = ["--fuse-qkv", "--fuse-gate-up-exps"] * ("fused" in name)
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
