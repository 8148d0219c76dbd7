"""EAGLE heads. Position t pairs the target's hidden state t with token t + 1, and predicts token t + 2.

Each pass drafts one level of a tree. The first reruns the accepted tokens on the target's own hidden states, over the
KV cache entries that came from drafted ones. Each later pass goes on from the hidden states of the one before.
"""

import dataclasses
import functools
import re
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from autodeploy.core.interfaces import RunPart
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.heads.detect import Clues
from autodeploy.factories.drafters.heads.drafter import HeadDrafter
from autodeploy.factories.drafters.heads.fields import Fields, Shapes
from autodeploy.factories.drafters.heads.layers import Attend, DecoderLayer, Head, attend_eagerly, norm
from autodeploy.factories.drafters.kinds import HeadKind, register
from autodeploy.factories.drafters.loading import Setting
from autodeploy.factories.target.tracing import Wrapper, one_index
from autodeploy.kernels import ops


class EagleDecodingConfig(SpeculativeConfig):
    """Speculation with an EAGLE-1 or EAGLE-2 head, which reads the target's last hidden state."""

    method = "eagle"


class Eagle3DecodingConfig(EagleDecodingConfig):
    """Speculation with an EAGLE-3 head, which reads the hidden states of several of the target's layers."""

    method = "eagle3"


@dataclasses.dataclass(frozen=True, kw_only=True)
class EagleConfig(HeadConfig):
    norm_before_fc: bool
    fc_norm: bool
    embedding_layernorm: bool
    feature_layernorm: bool
    next_layer_regular: bool
    norm_output: bool


def _has_eagle_tensors(shapes: Shapes) -> bool:
    return any(re.match(r"(fc|fusion_fc|midlayer|layers\.0\.hidden_norm)\.|d2t$", key) for key in shapes)


def _is_eagle3(clues: Clues) -> bool:
    """Only in EAGLE-3 does the first layer's `q_proj` take the embedding and the hidden state concatenated."""
    if not _has_eagle_tensors(clues.shapes):
        return clues.is_labelled("eagle3") or bool(clues.config.get("draft_vocab_size"))
    for layer in ("midlayer", "midlayer.0", "layers.0", "transformer"):
        query, output = (clues.shapes.get(f"{layer}.self_attn.{name}_proj.weight", ()) for name in "qo")
        if len(query) == len(output) == 2:
            return query[1] == 2 * output[0]
    return any(".hidden_norm." in key for key in clues.shapes)


def _read_options(fields: Fields, shapes: Shapes, shared: dict[str, Any], *, is_eagle3: bool) -> dict[str, Any]:
    is_speculators = bool(fields.get("transformer_layer_config"))
    if fields.flag("norm_before_fc") and fields.flag("fc_norm"):
        raise ValueError("norm_before_fc and fc_norm exclude each other")
    # The first layout of speculators has three optional norms, which one flag may announce.
    is_old_layout = not is_eagle3 and (is_speculators or "fusion_fc.weight" in shapes)

    def has_optional(module: str) -> bool:
        return is_old_layout and (f"{module}.weight" in shapes if shapes else fields.flag("layernorms"))

    if is_old_layout and shapes and fields.flag("layernorms") and not has_optional("embedding_layernorm"):
        raise ValueError("its config sets layernorms, but it has no embedding_layernorm.weight")
    last_norm = has_optional("pre_lm_head_layernorm")
    options = {
        "use_input_layernorm_in_first_layer": is_eagle3 or has_optional("transformer.input_layernorm"),
        "use_last_layernorm": is_eagle3 or last_norm,
        "norm_before_residual": is_eagle3 and is_speculators,
        "norm_output": fields.flag("return_hidden_post_norm", last_norm),
        **{"norm_before_fc": False, "fc_norm": False, "next_layer_regular": True},
    }
    options = {name: fields.flag(name, default) for name, default in options.items()}
    options["use_aux_hidden_state"] = is_eagle3 and fields.flag("use_aux_hidden_state", True)
    if not options["use_aux_hidden_state"] and (options["norm_before_fc"] or options["fc_norm"]):
        raise ValueError("norm_before_fc and fc_norm need use_aux_hidden_state, without which there is no fc")
    return options | {
        "fc_bias": fields.flag("fusion_bias", "fusion_fc.bias" in shapes)
        if is_old_layout
        else fields.flag("bias", not is_eagle3),
        "embedding_layernorm": fields.flag("use_mtp_layernorm") or has_optional("embedding_layernorm"),
        "feature_layernorm": fields.flag("use_mtp_layernorm"),
    }


class DraftOutput(NamedTuple):
    logits: Tensor  # Over the draft vocabulary.
    last_hidden_state: Tensor  # Replaces the target's hidden state at the next position.


class _Eagle(Head):
    config: EagleConfig
    RULES: ClassVar[dict[str, str]] = {
        r"^model\.midlayer\.(\d+)\.": r"model.layers.\1.",
        r"^model\.(midlayer|transformer)\.": "model.layers.0.",
        r"^model\.fusion_fc\.": "model.fc.",
        r"^model\.embedding_layernorm\.": "model.enorm.",
        r"^model\.pre_lm_head_layernorm\.": "norm.",
    }

    def __init__(self, config: EagleConfig, takes_embedding: list[bool]) -> None:
        super().__init__(config)
        self.model.enorm = norm(config, config.embedding_layernorm)
        self.model.hnorm = norm(config, config.feature_layernorm)
        layers = [DecoderLayer(config, layer, takes_embedding=wide) for layer, wide in enumerate(takes_embedding)]
        self.model.layers = nn.ModuleList(layers)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        *,
        hidden_states: Tensor,
        attend: Attend = attend_eagerly,
    ) -> DraftOutput:
        """One forward pass without a KV cache. For EAGLE-3, `hidden_states` have already been through `project`."""
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        state = self._last_state(input_ids, position_ids, hidden_states, attend)
        normed = self.norm(state)
        return DraftOutput(self.lm_head(normed), normed if self.config.norm_output else state)

    def project(self, features: Tensor) -> Tensor:
        """Projects the target's concatenated auxiliary hidden states to the head's `hidden_states`."""
        return features

    def predict_answer(self, tokens: Tensor, prompt_length: int, features: Tensor) -> Tensor:
        positions = torch.arange(len(tokens) - 2)[None]
        [states] = self._last_state(tokens[None, 1:-1], positions, self.project(features[None, :-1]), attend_eagerly)
        return self.lm_head(self.norm(states)[prompt_length - 1 :])

    def _last_state(self, input_ids: Tensor, position_ids: Tensor, hidden_states: Tensor, attend: Attend) -> Tensor:
        angles = self.rotary(position_ids)
        embedding = self.model.enorm(self.model.embed_tokens(input_ids))
        state = self._first_state(embedding, self.model.hnorm(hidden_states))
        for layer in self.model.layers:
            state = layer(state, embedding, angles, attend)
        return state

    def _first_state(self, embedding: Tensor, feature: Tensor) -> Tensor:
        return feature


class EagleDrafterForCausalLM(_Eagle):
    """EAGLE-1 and EAGLE-2, which differ only in their trees."""

    def __init__(self, config: EagleConfig) -> None:
        super().__init__(config, [False] * config.num_hidden_layers)
        self.model.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=config.fc_bias)

    def _first_state(self, embedding: Tensor, feature: Tensor) -> Tensor:
        return self.model.fc(torch.cat([embedding, feature], dim=-1))


class Eagle3DrafterForCausalLM(_Eagle):
    """EAGLE-3, which reads the hidden states of several target layers."""

    def __init__(self, config: EagleConfig) -> None:
        super().__init__(config, [True] + [not config.next_layer_regular] * (config.num_hidden_layers - 1))
        if config.next_layer_regular:  # TensorRT-LLM has its own name for a later layer's one norm.
            self._checkpoint_conversion_mapping[r"^(model\.layers\.[1-9]\d*)\.hidden_norm\."] = r"\1.input_layernorm."
        if config.use_aux_hidden_state:
            width = config.num_features * config.target_hidden_size
            count = config.num_features if config.fc_norm else 0
            self.model.fc_norm = nn.ModuleList(norm(config, width=config.target_hidden_size) for _ in range(count))
            self.model.input_norm = norm(config, config.norm_before_fc, width)
            self.model.fc = nn.Linear(width, config.hidden_size, bias=config.fc_bias)

    def project(self, features: Tensor) -> Tensor:
        if not self.config.use_aux_hidden_state:
            return features
        if self.config.fc_norm:
            states = features.split(self.config.target_hidden_size, dim=-1)
            features = torch.cat(
                [fc_norm(state) for fc_norm, state in zip(self.model.fc_norm, states, strict=True)], dim=-1
            )
        return self.model.fc(self.model.input_norm(features))


class _Projection(Wrapper):
    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"hidden": self.model.project(features)}


class _Slot(Wrapper):
    def forward(self, tokens: Tensor, positions: Tensor, hidden: Tensor) -> dict[str, Tensor]:
        logits, state = self.model(
            tokens[None], positions[None], hidden_states=hidden[None], attend=ops.traced_attention
        )
        return {"logits": logits[0], "hidden": state[0]}


class Eagle(HeadDrafter):
    token_shift = 1

    def __init__(self, setting: Setting) -> None:
        head = setting.head
        super().__init__(setting)
        self.parts = {"draft": head.part(_Slot, one_index(), one_index(), torch.zeros(1, head.config.hidden_size))}
        if head.config.use_aux_hidden_state:
            self.parts["draft_input"] = head.part(_Projection, self._one_feature_row)

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        start = self._begin(step, accepted, shift=True)
        states = hidden_states

        def predict(rows: DraftPass, parents: Any) -> Any:
            nonlocal states
            hidden = ops.gather_rows(states, rows.sources)
            if rows is start.catch_up and "draft_input" in self.parts:
                hidden = run("draft_input", features=hidden)["hidden"]
            results = run("draft", **rows._asdict(), hidden=hidden, parents=parents)
            states = results["hidden"]
            return results["logits"]

        return self._grow(start, predict)


_OUTPUT_FLAGS = "norm_output", "return_hidden_post_norm", "use_mtp_layernorm"

EAGLE = register(
    HeadKind(
        config=EagleDecodingConfig,
        name="an EAGLE-1/2 head",
        load=Eagle,
        recognises=lambda clues: _has_eagle_tensors(clues.shapes) or clues.is_labelled("eagle"),
        architecture=EagleConfig,
        read_options=functools.partial(_read_options, is_eagle3=False),
        module=EagleDrafterForCausalLM,
        flags=(*_OUTPUT_FLAGS, "layernorms", "fusion_bias"),
    )
)
EAGLE3 = register(
    dataclasses.replace(
        EAGLE,
        config=Eagle3DecodingConfig,
        name="an EAGLE-3 head",
        recognises=_is_eagle3,
        precedence=10,
        read_options=functools.partial(_read_options, is_eagle3=True),
        module=Eagle3DrafterForCausalLM,
        flags=(*_OUTPUT_FLAGS, "norm_before_fc", "fc_norm", "norm_before_residual", "use_aux_hidden_state"),
        default_layers=lambda depth: (2, depth // 2, depth - 3) if depth > 6 else None,
    )
)
