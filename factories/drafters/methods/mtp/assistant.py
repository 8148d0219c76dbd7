"""A Gemma 4 assistant bound to its target, as one graph to compile. Its layers have queries, but no keys or values."""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.fx import GraphModule

from autodeploy.factories.base import Factory
from autodeploy.factories.checkpoint.keymap import KeyMap, Remapping, fit, remapping, tied_groups
from autodeploy.factories.checkpoint.load_report import ReportingWeights
from autodeploy.factories.checkpoint.weights import BorrowingWeights, MappedWeights, RandomWeights
from autodeploy.factories.target import tracing
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.hollow import hollow_out
from autodeploy.factories.updates.language_model import Blueprint, ModelReceiver
from autodeploy.kernels import ops

_IMPLEMENTATION = "autodeploy_shared"
_BORROWED = "target."  # Starts the name of a weight of the target's, since both have a `model.embed_tokens`.


def _attention(module: Any, query: Tensor, *_: Any, scaling: float, sliding_window: Any, **__: Any) -> tuple[Any, None]:
    attended = ops.shared_attention(query.reshape(1, -1), query.shape[-1], float(scaling), bool(sliding_window))
    return attended.view(1, 1, -1, query.shape[-1]), None


def _clustered_logits(model: Any, state: Tensor) -> Tensor:
    """Only the tokens of the best clusters are scored, as if each cluster were an expert. The rest score lowest."""
    clusters = model.masked_embedding
    members = clusters.token_ordering.view(clusters.num_centroids, -1)
    chosen = clusters.centroids(state).topk(clusters.centroid_intermediate_top_k).indices
    scores = ops.expert_linear(state, chosen.float(), model.lm_head.weight[members], None)
    tokens = ops.pick_columns(members.float().flatten(), chosen.float(), members.shape[1])
    floor = -(-scores).amax(-1, keepdim=True) - 1
    return floor.expand(1, members.numel()).scatter(1, tokens.long(), scores)


class _Step(tracing.Wrapper):
    def __init__(self, model: Any, target_embedding: torch.nn.Module) -> None:
        super().__init__(model)
        self.target_embedding = target_embedding

    def forward(self, tokens: Tensor, positions: Tensor, hidden: Tensor) -> dict[str, Tensor]:
        model = self.model
        kinds = model.config.get_text_config().layer_types
        state = model.model(
            inputs_embeds=model.pre_projection(torch.cat([self.target_embedding(tokens), hidden], -1))[None],
            position_ids=positions[None],
            attention_mask=dict.fromkeys(kinds),
            shared_kv_states=dict.fromkeys(kinds, (None, None)),
            use_cache=False,
        ).last_hidden_state[0]
        logits = _clustered_logits(model, state) if model.config.use_ordered_embeddings else model.lm_head(state)
        return {"logits": logits, "hidden": model.post_projection(state)}


class AssistantHead:
    """Implements `Exportable`."""

    def __init__(self, files: Factory, target: CausalLMFactory) -> None:
        self.name = files.name
        self._files = files
        self._target = target
        self._meta_model = self._build()
        self._check_made_for_target()
        checkpoint = files.checkpoint
        self._key_map = fit(self._meta_model, checkpoint) if checkpoint else KeyMap({}, tied_groups(self._meta_model))
        self.borrowed = {_BORROWED + target.layout.embedding: target.layout.embedding}
        tensors = self._meta_model.state_dict()
        floats = [name for name, *_ in self._key_map.groups if tensors[name].is_floating_point()]
        self.sizes = {name: tensors[name].numel() for name in floats}

    @functools.cached_property
    def weights(self) -> ReportingWeights:
        if checkpoint := self._files.checkpoint:
            weights: ReportingWeights = MappedWeights(checkpoint, self._key_map.sources, lambda: self._meta_model)
        else:
            weights = RandomWeights(self._meta_model, self._target.stored_dtype)
        return BorrowingWeights(weights, self._target.weights, self.borrowed)

    def receiver(self, target: ModelReceiver) -> ModelReceiver:
        return ModelReceiver(Blueprint(self.name, self._key_map.groups, self._meta_model))

    def structure_key(self) -> list[Any] | None:
        key = self._target.structure_key()
        return key and ["assistant", self._files.read_json("config.json"), self._key_map.groups, key]

    def remapping(self) -> Remapping:
        return remapping(self._meta_model, self._files.stored_keys())

    def export(self) -> GraphModule:
        model = self._build()
        target, target_names = self._target.hollow_model()
        example = tracing.one_index(), tracing.one_index(), torch.zeros(1, self._target.layout.hidden_size)
        with self._files._refusing("be exported"):
            names = {tensor: _BORROWED + name for tensor, name in target_names.items()}
            names |= hollow_out(model, self._key_map.groups)
            return tracing.export_module(_Step(model, target.get_input_embeddings()), names, *example)

    def _build(self) -> Any:
        transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
        with self._files._refusing("be built as a Gemma assistant"), torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(self._files.folder, trust_remote_code=False)
            options = {"dtype": torch.float32, "attn_implementation": _IMPLEMENTATION}
            return transformers.AutoModelForCausalLM.from_config(config, **options).eval()

    def _check_made_for_target(self) -> None:
        config, target = self._meta_model.config, self._target
        sizes = config.backbone_hidden_size, config.get_text_config().vocab_size
        if sizes != (target.layout.hidden_size, target.vocab_size):
            raise ValueError(
                f"{self.name} was made for a target with hidden size {sizes[0]} and {sizes[1]} tokens, but "
                f"{target.name} has {target.layout.hidden_size} and {target.vocab_size}. Choose its own assistant."
            )
