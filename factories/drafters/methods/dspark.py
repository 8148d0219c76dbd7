"""The DSpark head: a DFlash block, a Markov head that biases each slot by the token before it, and a confidence.

One pass gives each level's logits, as in DFlash. The Markov head then runs once a level, on the nodes that grow. It has
no attention, and so no KV cache.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.core.interfaces import RunPart
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.factories.drafters.heads.detect import Clues
from autodeploy.factories.drafters.heads.fields import Fields, Shapes
from autodeploy.factories.drafters.kinds import register
from autodeploy.factories.drafters.loading import Setting
from autodeploy.factories.drafters.methods.dflash import DFLASH, DFlash, DFlashConfig, DFlashDrafterForCausalLM
from autodeploy.factories.target.tracing import Wrapper, one_index
from autodeploy.kernels import ops

# SpecForge adds these to `dflash_config`.
_NESTED_OPTIONS = {
    *("projector_type", "markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_alpha"),
    *("confidence_head_with_markov", "confidence_head_bias", "confidence_head_input"),
}
_MARKOV_HEAD_TYPES = "vanilla", "gated", "rnn"


class DSparkDecodingConfig(SpeculativeConfig):
    """Speculation with a DSpark head: a DFlash block, whose drafts are rescored by the token before each."""

    method = "dspark"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DSparkConfig(DFlashConfig):
    markov_rank: int
    markov_head_type: str
    markov_vocab_size: int  # These two stay as stored, when borrowed weights bring a target's padding.
    markov_draft_vocab_size: int
    enable_confidence_head: bool
    confidence_head_with_markov: bool
    confidence_head_bias: bool

    @property
    def usable_vocab_size(self) -> int:
        return self.markov_vocab_size


def _is_dspark(clues: Clues) -> bool:
    fields = Fields(Fields(clues.config).section("dflash_config"), clues.config)
    is_named = fields.get("projector_type") == "dspark" or clues.is_labelled("dspark")
    return is_named or bool(fields.get("markov_rank")) or any(key.startswith("markov_head.") for key in clues.shapes)


def _read_options(fields: Fields, shapes: Shapes, shared: dict[str, Any]) -> dict[str, Any]:
    """What a config leaves out is on in speculators' format, and off in the others."""
    options = DFLASH.read_options(fields, shapes, shared)
    for name in fields.items("architectures", str):
        if "dspark" in name.lower() and not name.lower().startswith(("dspark", "qwen3dspark")):
            raise ValueError(f"it is a {name}, and only DSpark heads with Qwen3's layers are supported")
    for name, supported in (("projector_type", "dspark"), ("confidence_head_input", "post_norm")):
        if (stated := fields.text(name, supported)) != supported:
            raise ValueError(f"{name} is {stated!r}, and only {supported!r} is supported in a DSpark head")
    is_speculators = bool(fields.get("transformer_layer_config"))
    rank = fields.integer("markov_rank", 256 if is_speculators else 0, low=0)
    kind = fields.text("markov_head_type", "vanilla").lower()
    if kind not in _MARKOV_HEAD_TYPES:
        raise ValueError(f"markov_head_type is {kind!r}, and a head may use {', '.join(_MARKOV_HEAD_TYPES)}")
    has_confidence = fields.flag("enable_confidence_head", is_speculators or bool(fields.get("confidence_head_alpha")))
    with_markov = has_confidence and fields.flag("confidence_head_with_markov", is_speculators)
    if with_markov and not rank:
        raise ValueError("confidence_head_with_markov needs a markov_rank above 0")
    return options | {
        # DeepSpec and SpecForge train a slot to predict the next position, and have no flag that says so.
        "sample_from_anchor": fields.flag("sample_from_anchor", True),
        "markov_rank": rank,
        "markov_head_type": kind if rank else "vanilla",
        "markov_vocab_size": shared["vocab_size"],
        "markov_draft_vocab_size": shared["draft_vocab_size"],
        "enable_confidence_head": has_confidence,
        "confidence_head_with_markov": with_markov,
        "confidence_head_bias": fields.flag("confidence_head_bias", True),
    }


class MarkovHead(nn.Module):
    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.kind = config.markov_head_type
        rank = config.markov_rank
        self.markov_w1 = nn.Embedding.from_pretrained(torch.zeros(config.markov_vocab_size, rank))
        self.markov_w2 = nn.Linear(rank, config.markov_draft_vocab_size, bias=False)
        if self.kind == "gated":
            self.gate_proj = nn.Linear(config.hidden_size + rank, rank)
        if self.kind == "rnn":
            self.joint_proj = nn.Linear(2 * rank + config.hidden_size, 3 * rank)

    def forward(self, previous: Tensor, hidden_states: Tensor, state: Tensor | None) -> dict[str, Tensor]:
        """`previous` is the earlier token's row of `markov_w1`."""
        if self.kind == "vanilla":
            return {"bias": self.markov_w2(previous)}
        if self.kind == "gated":
            gate = self.gate_proj(torch.cat([hidden_states, previous], dim=-1)).sigmoid()
            return {"bias": self.markov_w2(gate * previous)}
        state = torch.zeros_like(previous) if state is None else state
        gate, candidate, output = self.joint_proj(torch.cat([state, previous, hidden_states], dim=-1)).chunk(3, dim=-1)
        kept = gate.sigmoid()
        return {"bias": self.markov_w2(output.tanh()), "state": kept * state + (1 - kept) * candidate.tanh()}


class DSparkDrafterForCausalLM(DFlashDrafterForCausalLM):
    """`forward` gives a block's logits without the Markov bias, which depends on what is drafted."""

    config: DSparkConfig

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__(config)
        if config.markov_rank:
            self.model.markov_head = MarkovHead(config)
        if config.enable_confidence_head:
            width = config.hidden_size + (config.markov_rank if config.confidence_head_with_markov else 0)
            self.model.confidence_head = nn.ModuleDict({"proj": nn.Linear(width, 1, bias=config.confidence_head_bias)})

    def markov_step(
        self, previous_ids: Tensor, hidden_states: Tensor, state: Tensor | None = None
    ) -> dict[str, Tensor]:
        """What the head has of these, for slots with those `hidden_states` that follow the tokens `previous_ids`.

        `bias` is added to the logits, `state` is a recurrent head's for the next slot, and `confidence` is the
        probability that the slot's draft is accepted if the ones before it are.
        """
        results = {}
        features = hidden_states
        if self.config.markov_rank:
            previous = self.model.markov_head.markov_w1(previous_ids)
            results = self.model.markov_head(previous, hidden_states, state)
            if self.config.confidence_head_with_markov:
                features = torch.cat([hidden_states, previous], dim=-1)
        if self.config.enable_confidence_head:
            results["confidence"] = self.model.confidence_head.proj(features).sigmoid()
        return results

    def _draft_logits(self, states: Tensor, before: Tensor) -> Tensor:
        logits = super()._draft_logits(states, before)
        if not self.config.markov_rank:
            return logits
        # A slot that drafts nothing still advances a recurrent Markov head.
        fed = torch.cat([before[: len(states) - len(before)], before]).clamp_max(self.config.markov_vocab_size - 1)
        step: dict[str, Any] = {}
        biases = []
        for token, slot in zip(fed.split(1), states.split(1), strict=True):
            step = self.markov_step(token, slot, step.get("state"))
            biases.append(step["bias"])
        bias = torch.cat(biases[-len(before) :])
        columns = min(logits.shape[1], bias.shape[1])
        return logits[:, :columns] + bias[:, :columns]


class _BlockWithStates(Wrapper):
    def forward(self, tokens: Tensor, positions: Tensor, context: Tensor, context_positions: Tensor) -> dict[str, Any]:
        inputs = (rows[None] for rows in (tokens, positions, context, context_positions))
        hidden = self.model.block_states(*inputs, attend=ops.traced_attention)[0]
        return {"logits": self.model.lm_head(hidden), "hidden": hidden}


class _Markov(Wrapper):
    def forward(self, tokens: Tensor, hidden: Tensor) -> dict[str, Tensor]:
        return self.model.markov_step(tokens, hidden)


class _RecurrentMarkov(Wrapper):
    def forward(self, tokens: Tensor, hidden: Tensor, state: Tensor) -> dict[str, Tensor]:
        return self.model.markov_step(tokens, hidden, state)


def _repeated(column: Any, count: int) -> Any:
    return ops.take_columns(column, torch.zeros(count, dtype=torch.int64), 1)


def _with_confidence(logprobs: Any, confidence: Any, count: int) -> Any:
    """Scales each row's probabilities so that the best is the confidence. No other gets more than that leaves."""
    confidence = _repeated(confidence, count)
    relative = ops.binary(logprobs, _repeated(logprobs, count), "sub")
    ceilings = ops.unary(ops.mul(confidence, torch.tensor([0.0] + [-1.0] * (count - 1))), "log1p")
    return ops.binary(ops.add(relative, ops.unary(confidence, "log")), ceilings, "minimum")


class _Levels:
    """Runs the Markov head down the trees. `markov` holds its results for the nodes that grow at the latest level."""

    def __init__(self, config: DSparkConfig, block: dict[str, Any], roots: DraftPass, run: RunPart) -> None:
        self.markov: dict[str, Any] = {}
        self._config = config
        self._block = block
        self._roots = roots
        self._run = run
        # Each node's row in `block`. It is a column of floats, which row ops can count with.
        self._slots = ops.mul(ops.as_floats(roots.logit_rows), torch.tensor([float(config.block_size)]))

    def of_slots(self, name: str) -> Any:
        return ops.gather_rows(self._block[name], ops.as_ids(self._slots))

    def begin(self, first_draft: int) -> None:
        state = None
        if self._config.markov_head_type == "rnn":
            rank = self._config.markov_rank
            state = ops.mul(_repeated(self._slots, rank), torch.zeros(rank))
            if first_draft:  # In training, the state passes through the slot that drafts nothing.
                self._step(self._roots.tokens, state)
                state = self.markov["state"]
        if first_draft:
            self._slots = ops.add(self._slots, torch.ones(1))
        self._step(self._roots.tokens, state)

    def descend(self, rows: DraftPass) -> None:
        self._slots = ops.add(ops.gather_rows(self._slots, rows.sources), torch.ones(1))
        self._step(rows.tokens, ops.gather_rows(self.markov["state"], rows.sources) if "state" in self.markov else None)

    def _step(self, tokens: Any, state: Any) -> None:
        self.markov = self._run("draft_markov", tokens=tokens, hidden=self.of_slots("hidden"), state=state)


class DSpark(DFlash):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        head, config = self.head, self.head.config
        # A dynamic tree of a given size is EAGLE-2's, whose nodes score their own log-probabilities.
        self._uses_confidence = config.enable_confidence_head and setting.config.is_automatic
        if not (config.markov_rank or config.enable_confidence_head):
            return
        self.parts["draft"] = head.part(_BlockWithStates, *self._one_slot)
        slot = one_index(), torch.zeros(1, config.hidden_size)
        if config.markov_head_type == "rnn":
            self.parts["draft_markov"] = head.part(_RecurrentMarkov, *slot, torch.zeros(1, config.markov_rank))
        else:
            self.parts["draft_markov"] = head.part(_Markov, *slot)

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        config = self.head.config
        if not (config.markov_rank or self._uses_confidence):
            return super().propose(step, accepted, hidden_states, run)
        start = self._begin(step, accepted, shift=True)
        block = self._run_block(start, hidden_states, run, first_slot=0)
        # Blocks of one slot: a row for each request that drafts, which holds its root.
        layout = config.markov_vocab_size, self._mask_token, 1, 0
        roots = DraftPass(*ops.begin_block(start.roots, start.depths, start.catch_up.spans, *layout))
        levels = _Levels(config, block, roots, run)

        def predict(rows: DraftPass, _: Any) -> Any:
            if rows is start.catch_up:
                levels.begin(self._first_draft)
            else:
                levels.descend(rows)
            logits = levels.of_slots("logits")
            return (
                ops.add(self._drafted(logits), self._drafted(levels.markov["bias"])) if config.markov_rank else logits
            )

        def rescore(logprobs: Any) -> Any:
            return _with_confidence(logprobs, levels.markov["confidence"], self._num_ranked)

        return self._grow(start, predict, rescore=rescore if self._uses_confidence else None)


register(
    dataclasses.replace(
        DFLASH,
        config=DSparkDecodingConfig,
        name="a DSpark head",
        load=DSpark,
        recognises=_is_dspark,
        precedence=40,
        architecture=DSparkConfig,
        read_options=_read_options,
        module=DSparkDrafterForCausalLM,
        flags=(*DFLASH.flags, "enable_confidence_head", "confidence_head_with_markov"),
        nested_options={"dflash_config": _NESTED_OPTIONS},
        numbers_the_embedding=True,
    )
)
