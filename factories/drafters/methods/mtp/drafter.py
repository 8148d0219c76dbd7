"""A model's own MTP head, which drafts as an EAGLE head does, from the target's hidden state after its final norm."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from autodeploy.base.errors import CheckpointError, UnsupportedModelError, warn_caller
from autodeploy.core.config import EngineConfig
from autodeploy.core.interfaces import FINAL_NORM, Drafter, RunPart
from autodeploy.core.speculative import AutoDecodingConfig, NGramDecodingConfig, SpeculativeConfig
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.drafters.base import TreeDrafter, Vocabulary
from autodeploy.factories.drafters.kinds import DrafterKind, register
from autodeploy.factories.drafters.loading import Setting
from autodeploy.factories.drafters.methods.mtp.assistant import AssistantHead
from autodeploy.factories.drafters.methods.mtp.head import MtpHead
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.models import open_model
from autodeploy.factories.updates.language_model import ModelReceiver
from autodeploy.factories.updates.new_weights import Receiver
from autodeploy.kernels import ops


class MTPDecodingConfig(SpeculativeConfig):
    """Speculation with the multi-token prediction head in the model's own checkpoint.

    `speculative_model` is needed only for one that is stored apart, such as a Gemma 4 assistant.
    """

    method = "mtp"
    needs_model = False


class Mtp(TreeDrafter):
    aux_hidden_layers = (FINAL_NORM,)
    token_shift = 1

    def __init__(self, setting: Setting, head: MtpHead | AssistantHead) -> None:
        target = setting.target
        super().__init__(setting, Vocabulary(target.vocab_size, target.vocab_size), target.max_positions)
        self.parts = {"draft": head}
        self.borrowed = head.borrowed
        self.weight_bytes = self._bytes_of(head.weights, head.sizes)
        self._head = head

    def receiver(self, target: ModelReceiver) -> Receiver:
        return self._head.receiver(target)

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        results = {"hidden": hidden_states}

        def predict(rows: DraftPass, parents: Any) -> Any:
            hidden = ops.gather_rows(results["hidden"], rows.sources)
            results.update(run("draft", **rows._asdict(), hidden=hidden, parents=parents))
            return results["logits"]

        return self._grow(self._begin(step, accepted, shift=True), predict)


class Assistant(Mtp):
    """A Gemma 4 assistant, which attends to the target's KV cache. It has none of its own, so it never catches up.

    Every node sees the committed entries from one position, and no other draft.
    """

    token_shift = 0

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        results = {"hidden": hidden_states}

        def predict(rows: DraftPass, _: Any) -> Any:
            sources, tokens = (ops.gather_rows(column, rows.logit_rows) for column in (rows.sources, rows.tokens))
            spans, requests, positions = ops.pin_drafts(rows.spans, rows.logit_rows)
            hidden = ops.gather_rows(results["hidden"], sources)
            results.update(
                run("draft", tokens=tokens, positions=positions, hidden=hidden, spans=spans, requests=requests)
            )
            return results["logits"]

        return self._grow(self._begin(step, accepted, shift=True), predict)


def _is_assistant(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


def load_mtp(setting: Setting) -> Drafter:
    config = setting.config
    setting.refuse_head_options("does not apply to an MTP head, which follows its target")
    if not config.speculative_model:
        if config.revision or config.hf_config_path:
            raise ValueError("revision and hf_config_path apply to a speculative_model, and none was given")
        return Mtp(setting, MtpHead(setting.target, setting.target))
    files = setting.files
    if not files.location.is_file() and _is_assistant(files.read_json("config.json")):
        if setting.engine.world_size > 1:
            raise ValueError(
                f"{files.name} reads all of the target's KV cache, of which each rank holds only a share: "
                "it needs world_size=1"
            )
        return Assistant(setting, AssistantHead(files, setting.target))
    options: dict[str, Any] = {"trust_remote_code": files.trust_remote_code, "hf_config_path": config.hf_config_path}
    source = open_model(hub.Resolved(files.name, files.location), files.skip_loading_weights, **options)
    return Mtp(setting, MtpHead(setting.target, source))


def settle_auto(config: EngineConfig, target: CausalLMFactory) -> EngineConfig:
    """Turns "auto" into suffix drafts, with the target's MTP head if it has one that can be used."""
    if not isinstance(auto := config.speculative_config, AutoDecodingConfig):
        return config
    if target.stored_mtp_head().keys:
        try:
            MtpHead(target, target)
        except (CheckpointError, UnsupportedModelError) as error:
            warn_caller(f"Drafts come from the text alone, since the MTP head cannot be used. {error}")
        else:
            shared = {name: getattr(auto, name) for name in ("max_draft_len", "max_concurrency", "draft_len_schedule")}
            with_head = MTPDecodingConfig(**shared, suffix_drafts=vars(auto) | dict.fromkeys(shared))
            return dataclasses.replace(config, speculative_config=with_head)
    return dataclasses.replace(config, speculative_config=NGramDecodingConfig(**vars(auto)))


register(
    DrafterKind(
        config=MTPDecodingConfig,
        name="an MTP head",
        load=load_mtp,
        recognises=lambda clues: _is_assistant(clues.config),
        precedence=100,
        supports=("stand-alone MTP",),
        trusts_config=True,  # The head usually lies among a language model's tensors.
    )
)
