"""The head under training: the engine's own module, with its config, its vocabulary and its labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.factories.drafters.heads.dialects import read_config
from autodeploy.factories.drafters.methods.eagle import EAGLE3
from autodeploy.train.data.shards import Entry
from autodeploy.train.files import head_files
from autodeploy.train.target.teacher import Teacher

ARCHITECTURE = "LlamaForCausalLMEagle3"
# A high base leaves half of each head's dimensions almost unrotated, to match tokens at any distance.
_ROPE_THETA = 1e6
_COUNTED_TOKENS = 2**22


def head_config(teacher: Teacher) -> dict[str, Any]:
    """The head's `config.json`, in SpecForge's layout.

    It does not use GQA, since only the keys and values carry the newest token into the hidden state.
    """
    target = teacher.target
    width = teacher.target.layout.hidden_size
    candidates = [64, 32, 16, 8, 4, 2]
    if width >= 2048:
        candidates.insert(0, 128)
    sizes = (size for size in candidates if width % size == 0 and width > size)
    if (head_dim := next(sizes, None)) is None:
        raise ValueError(f"a head cannot be made for the hidden size {width} of {target.name}")
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "llama",
        "vocab_size": target.vocab_size,
        "draft_vocab_size": teacher.draft_vocab_size,
        "hidden_size": width,
        "intermediate_size": -(-width * 8 // (3 * 64)) * 64,
        "num_hidden_layers": 1,
        "num_target_layers": target.layout.layers,
        "num_attention_heads": width // head_dim,
        "num_key_value_heads": width // head_dim,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": target.max_positions,
        # Each setting is in every spelling that an engine may look for.
        "rope_theta": _ROPE_THETA,
        "rope_scaling": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": _ROPE_THETA},
        "eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in teacher.layers],
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": teacher.layers, "use_aux_hidden_state": True},
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "dtype": "bfloat16",
    }


def frequent_tokens(entries: Sequence[Entry], vocab_size: int, count: int) -> Tensor:
    """The ids of the `count` most frequent tokens, in ascending order: the draft vocabulary.

    Tokenizers number tokens roughly by frequency, so the id decides among those seldom seen.
    """
    scores = torch.zeros(vocab_size, dtype=torch.float64)
    total = 0
    for entry in entries:
        # A word that one conversation keeps repeating says little about the next.
        scores += torch.bincount(entry.tokens().long(), minlength=vocab_size).sqrt()
        if (total := total + entry.length) > _COUNTED_TOKENS:
            break
    prior = 1 / (torch.arange(vocab_size) + 1.0 + vocab_size / 100)
    return (scores / scores.sum() + 0.25 * prior / prior.sum()).topk(count).indices.sort().values


class Student:
    """The draft head being trained. Its embedding and LM head are frozen, and in a new head they are the target's.

    So the head can aim at the target's final hidden state, and a token that the data lacks is still predicted.
    """

    def __init__(self, teacher: Teacher, logit_scale: float) -> None:
        self._scale = logit_scale
        self.init = teacher.init
        self.device = teacher.device
        self.vocab_size = teacher.target.vocab_size
        self.token_ids = torch.zeros(teacher.draft_vocab_size, dtype=torch.int64, device=self.device)
        if self.init:
            self.head: Any = self.init.module(self.device)
            self.token_ids.copy_(self.init.token_ids)
        else:
            self.config = head_config(teacher)
            with torch.device("meta"):
                self.head = EAGLE3.module(read_config(self.config, EAGLE3, {}))
            self.head.model.embed_tokens = None
            self.head.to_empty(device=self.device)
            self.head.model.embed_tokens = torch.nn.Embedding.from_pretrained(teacher.embedding.to(self.device))
        for frozen in (self.head.model.embed_tokens, self.head.lm_head):
            frozen.requires_grad_(False)
        self._target_lm_head = [part.to(self.device) for part in teacher.lm_head]
        self.trained = {name: tensor for name, tensor in self.head.named_parameters() if tensor.requires_grad}
        self.spread = torch.ones(teacher.target.layout.hidden_size, device=self.device)  # Of the final hidden states.
        self.aims_at_finals = torch.tensor(self.init is None, device=self.device)  # See `adopt`.

    def state(self) -> dict[str, Tensor]:
        state = {name: tensor.detach() for name, tensor in self.trained.items()}
        state |= {"token_ids": self.token_ids, "spread": self.spread}
        return state | {"aims_at_finals": self.aims_at_finals} if self.init else state

    @torch.no_grad()
    def load_lm_head(self) -> None:
        """Takes the draft vocabulary's rows of the target's LM head. Call it once `token_ids` is set.

        Subtracting the mean row changes no probability, and reduces rounding error.
        """
        is_token = self.token_ids >= 0
        weight, bias = (part[self.token_ids] * self._scale for part in self._target_lm_head)
        self._labelling = weight - weight.mean(0), bias.where(is_token, -torch.inf)
        if not self.init:
            self.head.lm_head.weight.set_(self._labelling[0])
        self.columns = torch.full((self.vocab_size,), -1, device=self.device)
        self.columns[self.token_ids[is_token]] = is_token.nonzero()[:, 0]

    def labels(self, finals: Tensor) -> Tensor:
        """The target's distribution over the draft vocabulary."""
        return functional.linear(finals, *self._labelling).softmax(1)

    def distances(self, states: Tensor, finals: Tensor) -> Tensor:
        """How far each of the head's hidden states is from the target's final one. Their mean would be 1 away."""
        normed = states if self.head.config.norm_output else self.head.norm(states)
        return ((normed - finals) / self.spread).square().mean(1)

    def greedy_tokens(self, finals: Tensor) -> Tensor:
        """The target's greedy tokens, over its full vocabulary."""
        return torch.cat([functional.linear(rows, *self._target_lm_head).argmax(1) for rows in finals.split(256)])

    def files(self) -> dict[str, bytes]:
        if self.init:
            return self.init.files(self.trained)
        tensors = {
            name.removeprefix("model.").replace("layers.0.", "midlayer."): tensor.detach().cpu().bfloat16()
            for name, tensor in (self.trained | {"lm_head.weight": self.head.lm_head.weight}).items()
        }
        tensors |= {"d2t": self.token_ids.cpu() - torch.arange(len(self.token_ids)), "t2d": self.columns.cpu() >= 0}
        return head_files(tensors, self.config)
