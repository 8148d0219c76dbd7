"""A tiny target to train for, and ways to run and to disturb training."""

import subprocess
import sys

from tests.models import save_tokenizer, tiny_model
from tests.paths import ROOT

SHORT = {"max_data_tokens": 1500, "max_answer_tokens": 24, "epochs": 12, "draft_vocab_size": 200, "max_seq_len": 64}
# Enough for the head to be right on over a third of its first drafts. A `SHORT` one learns next to nothing.
LONG = {"max_data_tokens": 16_000, "max_answer_tokens": 32, "epochs": 20, "max_seq_len": 64}


def save_teacher(folder, **overrides):
    """Its layers are damped, so that, as in a real model, the next token depends most on the last."""
    model = tiny_model(**{"num_hidden_layers": 8, "max_position_embeddings": 256, **overrides})
    for name, parameter in model.named_parameters():
        parameter.data *= 0.05 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def flags(options):
    return [str(word) for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]


def torchrun(*args):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()
