"""Scores a head on given answers under any reading, as a PyTorch module on the target's recorded hidden states.

An engine for each reading would compile and load the target again, and would skip over the tokens that it accepted.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.check.readings import Reading, Score
from autodeploy.factories.drafters.heads.attached import AttachedHead
from autodeploy.factories.drafters.heads.config import BLOCK_METHODS
from autodeploy.factories.drafters.heads.layers import Rotary


class Text(NamedTuple):
    """A prompt and its answer. `states` has a row for each token but the last, at each recorded boundary."""

    tokens: Tensor
    prompt_length: int
    states: dict[int, Tensor]


class HeadScorer:
    """An answer's first token comes from prefill, so a head predicts those after it."""

    def __init__(self, head: AttachedHead, texts: list[Text]) -> None:
        self._config = config = head.config
        self._texts = [text for text in texts if len(text.tokens) > text.prompt_length + 1]
        self._module = head.factory.build_model("meta", config)
        self._module.load_weights(head.weights, "cpu")
        self._lm_head = self._module.lm_head
        self._module.lm_head = torch.nn.Identity()  # The prompts' rows need no logits.
        self._target_ids = torch.arange(config.draft_vocab_size) if head.token_map is None else head.token_map

    @torch.no_grad()
    def __call__(self, reading: Reading) -> Score:
        rope = {**self._config.rope_parameters, "rope_theta": reading.rope_theta}
        self._module.rotary = Rotary(dataclasses.replace(self._config, rope_parameters=rope))
        predict = self._blocks if self._config.method in BLOCK_METHODS else self._first_drafts
        scores = []
        for text in self._texts:
            features = torch.cat([text.states[boundary] for boundary in reading.boundaries], 1)
            fed = text.tokens.clamp_max(self._config.vocab_size - 1)
            scores.append(
                self._score(predict(fed, text.prompt_length, features), text.tokens[text.prompt_length + 1 :])
            )
        return Score(*map(torch.cat, zip(*scores, strict=True)))

    def _score(self, logits: Tensor, answer: Tensor) -> Score:
        """A token outside the head's vocabulary is never right, and has the same log-probability in every reading."""
        target_ids = self._target_ids[: logits.shape[1]]
        is_answer = target_ids == answer[:, None]
        return Score(target_ids[logits.argmax(1)] == answer, logits.log_softmax(1).where(is_answer, 0).sum(1))

    def _first_drafts(self, tokens: Tensor, prompt_length: int, features: Tensor) -> Tensor:
        """Row t pairs hidden state t with token t + 1, and predicts token t + 2."""
        hidden_states = features[None, :-1]
        if self._config.use_aux_hidden_state:
            hidden_states = self._module.project(hidden_states)
        normed = self._module(tokens[None, 1:-1], hidden_states=hidden_states).logits[0]
        return self._lm_head(normed[prompt_length - 1 :])

    def _blocks(self, tokens: Tensor, prompt_length: int, features: Tensor) -> Tensor:
        """Blocks lie end to end, so that each token is drafted once."""
        size = self._config.block_size
        first_draft = 0 if self._config.sample_from_anchor else 1
        logits = []
        for root in range(prompt_length, len(tokens) - 1, size - first_draft):
            block = torch.full((1, size), self._config.mask_token_id)
            block[0, 0] = tokens[root]
            positions = torch.arange(root + size)[None]
            [states] = self._module.block_states(block, positions[:, root:], features[None, :root], positions[:, :root])
            before = tokens[root:-1][: size - first_draft]  # The token before each draft.
            logits.append(self._block_logits(states[: first_draft + len(before)], before))
        return torch.cat(logits)

    def _block_logits(self, states: Tensor, before: Tensor) -> Tensor:
        logits = self._lm_head(states[-len(before) :])
        if not self._config.markov_rank:
            return logits
        # A slot that drafts nothing still advances a recurrent Markov head.
        fed = torch.cat([before[: len(states) - len(before)], before]).clamp_max(self._config.markov_vocab_size - 1)
        step: dict[str, Any] = {}
        biases = []
        for token, slot in zip(fed.split(1), states.split(1), strict=True):
            step = self._module.markov_step(token, slot, step.get("state"))
            biases.append(step["bias"])
        bias = torch.cat(biases[-len(before) :])
        columns = min(logits.shape[1], bias.shape[1])
        return logits[:, :columns] + bias[:, :columns]
