"""Scores a head on given answers under any reading, as a PyTorch module on the target's recorded hidden states.

An engine for each reading would compile and load the target again, and would skip over the tokens that it accepted.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.check.readings import Reading, Score
from autodeploy.factories.drafters.heads.attached import AttachedHead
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
        self._target_ids = torch.arange(config.draft_vocab_size) if head.token_map is None else head.token_map

    @torch.no_grad()
    def __call__(self, reading: Reading) -> Score:
        rope = {**self._config.rope_parameters, "rope_theta": reading.rope_theta}
        self._module.rotary = Rotary(dataclasses.replace(self._config, rope_parameters=rope))
        scores = []
        for text in self._texts:
            features = torch.cat([text.states[boundary] for boundary in reading.boundaries], 1)
            fed = text.tokens.clamp_max(self._config.vocab_size - 1)
            logits = self._module.predict_answer(fed, text.prompt_length, features)
            scores.append(self._score(logits, text.tokens[text.prompt_length + 1 :]))
        return Score(*map(torch.cat, zip(*scores, strict=True)))

    def _score(self, logits: Tensor, answer: Tensor) -> Score:
        """A token outside the head's vocabulary is never right, and has the same log-probability in every reading."""
        target_ids = self._target_ids[: logits.shape[1]]
        is_answer = target_ids == answer[:, None]
        return Score(target_ids[logits.argmax(1)] == answer, logits.log_softmax(1).where(is_answer, 0).sum(1))
