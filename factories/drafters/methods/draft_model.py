"""A smaller causal language model, which drafts one level of a tree in each pass."""

from typing import Any

from autodeploy.base.log import logger
from autodeploy.core.interfaces import RunPart
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.checkpoint.tokenizer import first_difference
from autodeploy.factories.drafters.base import TreeDrafter, Vocabulary
from autodeploy.factories.drafters.kinds import DrafterKind, register
from autodeploy.factories.drafters.loading import Setting
from autodeploy.factories.drafters.shared_tokens import SharedTokens, share_tokens
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.models import open_model
from autodeploy.factories.updates.language_model import ModelReceiver
from autodeploy.factories.updates.new_weights import Receiver
from autodeploy.kernels import ops


class DraftTargetDecodingConfig(SpeculativeConfig):
    """Speculation with a smaller model that shares the target's tokenizer."""

    method = "draft_model"


def _shared_tokens(model: CausalLMFactory, setting: Setting) -> SharedTokens | None:
    """The maps between the two vocabularies, or `None` if an id means the same in both."""
    target, may_differ = setting.target, setting.config.allow_tokenizer_mismatch
    tokenizer: Any = setting.tokenizer
    vocabularies = target.vocabulary() if tokenizer is None else tokenizer.get_vocab(), model.vocabulary()
    if may_differ and not all(vocabularies):
        message = "allow_tokenizer_mismatch needs both tokenizers, and %s has none: ids are taken to mean the same."
        logger.warning(message, model.name if vocabularies[0] else target.name)
    if not (difference := first_difference(*vocabularies)):
        return None
    if not may_differ:
        raise ValueError(
            f"The drafter {model.name} has another tokenizer than {target.name}: {difference}. Choose a drafter of "
            "the same family, or set allow_tokenizer_mismatch=True to draft only the tokens that both have."
        )
    tokenizer = target.load_tokenizer() if tokenizer is None else tokenizer
    shared = share_tokens(tokenizer, target.vocab_size, model.load_tokenizer(), model.vocab_size)
    if not (count := int((shared.target_ids >= 0).sum())):
        raise ValueError(f"The drafter {model.name} has no token in common with {target.name}, so it cannot draft")
    logger.info("%s can draft %d of the target's %d tokens.", model.name, count, target.vocab_size)
    return shared


class DraftModel(TreeDrafter):
    def __init__(self, setting: Setting) -> None:
        config, files, target = setting.config, setting.files, setting.target
        setting.refuse_head_options(f"applies to draft heads, and {files.name} is a language model")
        location = hub.Resolved(files.name, files.location)
        options: dict[str, Any] = {
            "max_seq_len": setting.engine.max_seq_len,
            "trust_remote_code": files.trust_remote_code,
            "hf_config_path": config.hf_config_path,
        }
        model = open_model(location, files.skip_loading_weights, **options)
        vocabulary = Vocabulary(model.vocab_size, min(model.vocab_size, target.vocab_size))
        if shared := _shared_tokens(model, setting):
            vocabulary = Vocabulary(target.vocab_size, model.vocab_size, shared.target_ids)
        super().__init__(setting, vocabulary, model.max_positions)
        if self.max_seq_len > model.max_positions:
            raise ValueError(
                f"the drafter's max_model_len is {self.max_seq_len}, "
                f"but {model.name} has only {model.max_positions} positions"
            )
        self._model = model
        self._shared = shared
        self._switches_rope = bool(model.rope_switches)
        if shared:
            self.facts["draft_ids"] = shared.draft_ids.tolist()
        self.parts, self.weight_bytes = {"draft": model}, model.weight_bytes(self.weight_format)

    def receiver(self, target: ModelReceiver) -> Receiver:
        return ModelReceiver.of(self._model)

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        rope_lengths = step.rope_lengths  # For each row that the next pass can go on from.

        def predict(rows: DraftPass, parents: Any) -> Any:
            nonlocal rope_lengths
            if self._shared:  # Trees, settings and noise all go by the target's ids.
                rows = rows._replace(tokens=ops.gather_rows(self._shared.draft_ids, rows.tokens))
            inputs = rows._asdict()
            if self._switches_rope:
                inputs["rope_lengths"] = ops.gather_rows(rope_lengths, rows.sources)
                rope_lengths = ops.gather_rows(inputs["rope_lengths"], rows.logit_rows)
            return run("draft", **inputs, parents=parents)["logits"]

        return self._grow(self._begin(step, accepted, shift=False), predict)


register(DrafterKind(config=DraftTargetDecodingConfig, name="a language model", load=DraftModel))
