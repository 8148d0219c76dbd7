"""Random DSpark and P-EAGLE heads in every dialect, for the narrow target, and their forward passes written out."""

import dataclasses

import torch

from tests.factories.drafters.heads import reference
from tests.factories.drafters.heads.made import (
    EMBEDDING,
    FAVOURED,
    IDS,
    T2D,
    Made,
    dflash_tensors,
    drawn,
    eagle3,
    eagle3_tensors,
    favour,
    layer,
    output_layer,
    speculators,
    without,
)

RANK = 8


class DSpark(reference.DFlash):
    block, first_draft = 4, 0

    def logits(self, tokens, path):
        slots, w = self.passes(tuple(tokens)), self.w
        # A slot before the first draft is given the root as its previous token too.
        previous = [tokens[-1]] * (1 + self.first_draft) + list(path)
        z = slots[len(previous) - 1]
        logits = self.linear("lm_head", z)
        if "markov_head.markov_w1.weight" not in w:
            return logits
        embedded = w["markov_head.markov_w1.weight"][previous]
        low_rank = embedded[-1]
        if "markov_head.gate_proj.weight" in w:
            low_rank = low_rank * self.linear("markov_head.gate_proj", torch.cat([z, low_rank])).sigmoid()
        if "markov_head.joint_proj.weight" in w:
            s = torch.zeros(RANK).double()
            for e, slot in zip(embedded, slots, strict=False):
                g, c, o = self.linear("markov_head.joint_proj", torch.cat([s, e, slot])).split(RANK)
                s, low_rank = torch.lerp(c.tanh(), s, g.sigmoid()), o.tanh()
        return logits + self.linear("markov_head.markov_w2", low_rank)

    def confidence(self, tokens, path):
        z = self.passes(tuple(tokens))[self.first_draft + len(path)]
        if self.w["confidence_head.proj.weight"].shape[1] > len(z):
            z = torch.cat([z, self.w["markov_head.markov_w1.weight"][[tokens[-1], *path][-1]]])
        return float(self.linear("confidence_head.proj", z).sigmoid())

    def _pass(self, tokens):
        return self.final_states(tokens)


class PEagle(reference.Eagle):
    mask_token = 255

    def logits(self, tokens, path):
        return self.passes(tuple(tokens), len(path))

    def _pass(self, tokens, masks):
        masked = self.w["mask_hidden"].reshape(1, -1).expand(masks, -1)
        h = self._projected(torch.cat([self.features(tokens[:-1]), masked]))
        e = self.w["embed_tokens.weight"][[*tokens[1:], *[self.mask_token] * masks]]
        g = self.norm("layers.0.hidden_norm", h)
        x = torch.cat([self.norm("layers.0.input_layernorm", e), g], 1)
        h = self.layer(0, g if self.normed_residual else h, x, x)
        for number in range(1, self.layers):
            x = self.norm(f"layers.{number}.input_layernorm", h)
            h = self.layer(number, h, x, x)
        return self.linear("lm_head", self.norm("norm", h[-1]))


class Parallel(Made):
    def reference(self, target):
        kind = PEagle if "mask_hidden" in self.tensors else DSpark
        return kind(target, self.tensors, self.aux_hidden_layers, **self.meaning)


def markov(kind, drafts=256):
    """Its bias is large enough to reorder the favoured tokens, and leaves the others behind them."""
    shapes = {"markov_w1": (256, RANK), "markov_w2": (drafts, RANK)}
    if kind == "gated":
        shapes |= {"gate_proj": (RANK, 64 + RANK), "gate_proj.bias": RANK}
    if kind == "rnn":
        shapes |= {"joint_proj": (3 * RANK, 64 + 2 * RANK), "joint_proj.bias": 3 * RANK}
    tensors = drawn({f"markov_head.{name}": shape for name, shape in shapes.items()})
    rows = [token * drafts // 256 for token in FAVOURED]
    tensors["markov_head.markov_w1.weight"] *= 6
    tensors["markov_head.markov_w2.weight"] = 2 * favour(tensors["markov_head.markov_w2.weight"], rows)
    return tensors


def confidence(width=64 + RANK):
    return drawn({"confidence_head.proj": (1, width), "confidence_head.proj.bias": 1})


def _dspark_options(kind):
    return {
        "markov_rank": RANK,
        "markov_head_type": kind,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
        "mask_token_id": 255,
    }


_QWEN3 = {"model_type": "qwen3", "num_hidden_layers": 2}
_BLOCK = {**_QWEN3, "block_size": 4, "num_target_layers": 8}
_OWN_OUTPUT = {"lm_head.weight": favour(drawn({"lm_head": (256, 64)})["lm_head.weight"], FAVOURED)}


def deepspec(kind="vanilla", added=None, **options):
    config = {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512, "target_layer_ids": [-1, 2, 3, 6], **_BLOCK}
    tensors = dflash_tensors() | EMBEDDING | _OWN_OUTPUT | (markov(kind) | confidence() if added is None else added)
    return Parallel(tensors, config | _dspark_options(kind) | options, (0, 3, 4, 7))


def specforge(kind="vanilla", added=None, **options):
    nested = {"projector_type": "dspark", "attention_mode": "gqa", "confidence_head_alpha": 1.0}
    nested |= {"target_layer_ids": [0, 5, 3, 7], **_dspark_options(kind), **options}
    tensors = dflash_tensors() | (markov(kind) | confidence() if added is None else added)
    return Parallel(tensors, {"architectures": ["DSparkDraftModel"], "dflash_config": nested, **_BLOCK}, (1, 6, 4, 8))


def dspark_speculators(kind="vanilla", layers=None, meaning=None, **options):
    tensors = dflash_tensors() | output_layer() | EMBEDDING | T2D | markov(kind, drafts=64) | confidence()
    config = {"architectures": ["DSparkSpeculator"], "aux_hidden_state_layer_ids": [0, 2, 5, 6], "block_size": 4}
    config |= {"markov_rank": RANK, "markov_head_type": kind, "mask_token_id": 255, **options}
    layers = _QWEN3 | (layers or {})
    return Parallel(**vars(speculators("dspark", tensors, layers, (0, 2, 5, 6), meaning=meaning, **config)))


def mask_hidden(*shape):
    return {"mask_hidden": 20 * drawn({"mask_hidden": shape})["mask_hidden.weight"]}


def peagle(layers=None, added=None, meaning=None, **options):
    tensors = eagle3_tensors() | layer(1) | EMBEDDING | T2D | mask_hidden(1, 1, 192) | (added or {})
    config = {"architectures": ["PEagleSpeculator"], "mask_token_id": 255, **options}
    layers, meaning = {"num_hidden_layers": 2, **(layers or {})}, {"normed_residual": True, **(meaning or {})}
    return Parallel(**vars(speculators("peagle", tensors, layers, meaning=meaning, **config)))


def flat_peagle(added=None, **options):
    config = {"architectures": ["LlamaForCausalLMEagle3"], "parallel_drafting": True, "ptd_token_id": 8, **options}
    return Parallel(**vars(eagle3(config, EMBEDDING | mask_hidden(1, 192) | (added or {}), mask_token=8)))


_DIALECTS = {"deepspec": deepspec, "specforge": specforge, "speculators": dspark_speculators}
_OWN_POSITIONS = {"meaning": {"block": 5, "first_draft": 1}, "block_size": 5, "sample_from_anchor": False}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
_NO_MARKOV = {"markov_rank": 0, "confidence_head_with_markov": False}

PARALLEL_HEADS = {
    **{f"dspark-{name}-{kind}": make(kind) for name, make in _DIALECTS.items() for kind in ("vanilla", "gated", "rnn")},
    "dspark-own-positions": dspark_speculators("gated", **_OWN_POSITIONS),
    "dspark-own-positions-rnn": dspark_speculators("rnn", **_OWN_POSITIONS),
    "dspark-sliding": dspark_speculators("vanilla", _SLIDING, {"windows": (3, 0), "causal": (True, False)}),
    "dspark-no-confidence": specforge(added=markov("vanilla"), enable_confidence_head=False),
    "dspark-no-markov": specforge(
        added=without(confidence(64), "confidence_head.proj.bias"), confidence_head_bias=False, **_NO_MARKOV
    ),
    "dspark-bare": deepspec(added={}, enable_confidence_head=False, **_NO_MARKOV),
    "peagle": peagle(),
    "peagle-sliding": peagle(_SLIDING, drawn({"input_norm": 192}), {"windows": (3, 0)}, norm_before_fc=True),
    "peagle-flat": flat_peagle(),
    "peagle-flat-fc_norm": dataclasses.replace(
        flat_peagle(drawn({f"fc_norm.{index}": 64 for index in range(3)}), fc_norm=True, **{IDS: [0, 3, 8]}),
        aux_hidden_layers=(0, 3, 8),
    ),
}


def save_dspark(folder):
    """A recurrent head with a confidence, which drafts at most 4 levels."""
    return PARALLEL_HEADS["dspark-specforge-rnn"].save(folder)


def save_peagle(folder):
    return PARALLEL_HEADS["peagle-flat"].save(folder)
