"""Drafters written out as their papers state them: uncached, in float64, and sharing no code with the engine.

Each has `logits(tokens, path)`, for what follows the committed `tokens` and then the drafts in `path`, and `ids`, the
target's id for each of those logits. Tensors go by one set of names, and an optional layer is used if it is there.
"""

import functools

import torch
import transformers
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

FINAL = "after the final norm"


@functools.cache
def load_model(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    return model.requires_grad_(False)


def target_states(model, tokens, aux_hidden_layers):
    """transformers gives the state after the final norm in place of the last boundary, so that is read by a hook."""
    last = []
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    with layers[-1].register_forward_hook(lambda _, __, out: last.append(out[0] if isinstance(out, tuple) else out)):
        *entering, final = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    states = {**dict(enumerate([*entering, *last])), FINAL: final}
    return torch.cat([states[boundary][0] for boundary in aux_hidden_layers], dim=1)


class LanguageModel:
    def __init__(self, folder):
        self.model = load_model(folder)
        self.ids = torch.arange(self.model.config.vocab_size)

    def logits(self, tokens, path):
        return self.model(torch.tensor([[*tokens, *path]])).logits[0, -1]


class Head:
    head_dim, eps, theta, scaling, activation = 16, 1e-6, 1e4, None, staticmethod(F.silu)
    windows, causal = (0, 0, 0), (True, True, True)
    normed_residual = normed_feedback = False

    def __init__(self, target, tensors, aux_hidden_layers, **options):
        assert all(hasattr(self, name) for name in options)
        vars(self).update(options)
        model = load_model(target)
        self.features = functools.cache(lambda tokens: target_states(model, tokens, aux_hidden_layers))
        self.passes = functools.cache(self._pass)
        lent = {"embed_tokens.weight": model.get_input_embeddings().weight}
        if "lm_head.weight" not in tensors:
            lent |= model.get_output_embeddings().state_dict(prefix="lm_head.")
        self.w = lent | {name: tensor.double() for name, tensor in tensors.items()}
        self.ids = torch.arange(len(self.w["lm_head.weight"])) + tensors.get("d2t", 0)
        self.layers = sum(name.endswith("q_proj.weight") for name in tensors)

    def linear(self, name, x):
        return F.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def norm(self, name, x):
        if f"{name}.weight" not in self.w:
            return x
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt() * self.w[f"{name}.weight"]

    def rotate(self, x, positions):
        frequencies, scale = self.theta ** -(torch.arange(0, self.head_dim, 2).double() / self.head_dim), 1
        if self.scaling:
            rope = {**self.scaling, "rope_theta": self.theta}
            rotary = LlamaRotaryEmbedding(LlamaConfig(head_dim=self.head_dim, rope_parameters=rope))
            frequencies, scale = rotary.inv_freq.double(), rotary.attention_scaling
        turned = torch.complex(*x.chunk(2, -1)) * (1j * positions[:, None, None] * frequencies).exp() * scale
        return torch.cat([turned.real, turned.imag], -1)

    def layer(self, number, residual, x, seen):
        """`x` gives the queries, and ends the sequence `seen`, which gives keys and values."""
        name, keys_at = f"layers.{number}", torch.arange(len(seen))
        q, k, v = (
            self.linear(f"{name}.self_attn.{side}_proj", rows).unflatten(1, (-1, self.head_dim))
            for side, rows in zip("qkv", (x, seen, seen), strict=True)
        )
        q = self.rotate(self.norm(f"{name}.self_attn.q_norm", q), keys_at[-len(x) :])
        k = self.rotate(self.norm(f"{name}.self_attn.k_norm", k), keys_at)
        k, v = (side.repeat_interleave(q.shape[1] // side.shape[1], 1) for side in (k, v))
        distance = keys_at[-len(x) :, None] - keys_at
        hidden = (distance >= (self.windows[number] or len(seen))) | ((distance < 0) & self.causal[number])
        weights = (torch.einsum("qhd,khd->hqk", q, k) / self.head_dim**0.5).masked_fill(hidden, -torch.inf).softmax(2)
        y = residual + self.linear(f"{name}.self_attn.o_proj", torch.einsum("hqk,khd->qhd", weights, v).flatten(1))
        x = self.norm(f"{name}.post_attention_layernorm", y)
        inner = self.activation(self.linear(f"{name}.mlp.gate_proj", x)) * self.linear(f"{name}.mlp.up_proj", x)
        return y + self.linear(f"{name}.mlp.down_proj", inner)


class Eagle(Head):
    def logits(self, tokens, path):
        return self.passes(tuple(tokens), tuple(path))[1]

    def _pass(self, tokens, path):
        """The features of all slots, the next one's included, and the last slot's logits."""
        features = self.passes(tokens, path[:-1])[0] if path else self._projected(self.features(tokens[:-1]))
        embedding = self.norm("enorm", self.w["embed_tokens.weight"][list(tokens[1:] + path)])
        h = self.norm("hnorm", features)
        if not self._is_wide(0):
            h = self.linear("fc", torch.cat([embedding, h], 1))
        for number in range(self.layers):
            x = self.norm(f"layers.{number}.input_layernorm", embedding if self._is_wide(number) else h)
            if self._is_wide(number):
                normed = self.norm(f"layers.{number}.hidden_norm", h)
                x, h = torch.cat([x, normed], 1), normed if self.normed_residual else h
            h = self.layer(number, h, x, x)
        final = self.norm("norm", h[-1:])
        return torch.cat([features, final if self.normed_feedback else h[-1:]]), self.linear("lm_head", final)[0]

    def _is_wide(self, number):
        return f"layers.{number}.hidden_norm.weight" in self.w

    def _projected(self, a):
        if not self._is_wide(0) or "fc.weight" not in self.w:
            return a
        if "fc_norm.0.weight" in self.w:
            parts = a.split(len(self.w["fc_norm.0.weight"]), 1)
            a = torch.cat([self.norm(f"fc_norm.{index}", part) for index, part in enumerate(parts)], 1)
        return self.linear("fc", self.norm("input_norm", a))


class DFlash(Head):
    block, mask_token, first_draft, causal = 5, 255, 1, (False, False, False)

    def logits(self, tokens, path):
        return self.passes(tuple(tokens))[self.first_draft + len(path)]

    def _pass(self, tokens):
        return self.linear("lm_head", self.final_states(tokens))

    def final_states(self, tokens):
        context = self.norm("hidden_norm", self.linear("fc", self.features(tokens[:-1])))
        h = self.w["embed_tokens.weight"][[tokens[-1]] + [self.mask_token] * (self.block - 1)]
        for number in range(self.layers):
            x = self.norm(f"layers.{number}.input_layernorm", h)
            h = self.layer(number, h, x, torch.cat([context, x]))
        return self.norm("norm", h)


def expected_tree(drafter, tokens, room, options):
    """The tokens and parents of the tree that a config's `options` ask for, cut to `room` levels."""

    def ranked(path):
        logprobs, order = drafter.logits(tokens, path).log_softmax(0).sort(descending=True)
        return list(zip(drafter.ids[order].tolist(), logprobs.tolist(), strict=True))

    if options.get("use_dynamic_tree"):
        top_k, scores, frontier = options["dynamic_tree_max_topK"], {(): 0.0}, [()]
        for _ in range(min(options["max_draft_len"], room)):
            level = {
                (*path, token): scores[path] + logprob for path in frontier for token, logprob in ranked(path)[:top_k]
            }
            scores |= level
            frontier = sorted(level, key=level.get, reverse=True)[:top_k]
        best = sorted(scores, key=scores.get, reverse=True)[: 1 + options["max_total_draft_tokens"]]
        paths = [path for path in scores if path in best]
    else:
        by_ranks = {(): ()}
        choices = options.get("eagle_choices") or [[0] * n for n in range(1, options["max_draft_len"] + 1)]
        for *above, rank in sorted((c for c in choices if len(c) <= room), key=lambda c: (len(c), c)):
            path = by_ranks[tuple(above)]
            by_ranks[(*above, rank)] = (*path, ranked(path)[rank][0])
        paths = list(by_ranks.values())
    return [tokens[-1], *(path[-1] for path in paths[1:])], [-1, *(paths.index(path[:-1]) for path in paths[1:])]


def assert_same_drafts(result, drafter, options):
    """Compares every tree of a traced request that ran to its length. Returns each one's accepted nodes."""
    generated, done = result.outputs[0].token_ids, 1
    for entry in result.trace:
        tokens = result.prompt_token_ids + generated[:done]
        assert (entry.tokens, entry.parents) == expected_tree(drafter, tokens, len(generated) - done - 1, options)
        done += len(entry.accepted) + 1
    assert done >= len(generated) - 1
    return [entry.accepted for entry in result.trace]
