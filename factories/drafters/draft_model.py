"""A smaller causal language model, which drafts one level of a tree in each pass."""

from typing import Any

from autodeploy.core.interfaces import RunPart
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.factories import hub
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.factories.drafters.base import TreeDrafter, Vocabulary
from autodeploy.factories.drafters.loading import Setting, loads
from autodeploy.factories.models import open_model
from autodeploy.factories.tokenizer import first_difference


def _check_tokenizer(model: CausalLMFactory, target: CausalLMFactory, tokenizer: Any) -> None:
    vocabulary = target.vocabulary() if tokenizer is None else tokenizer.get_vocab()
    if difference := first_difference(vocabulary, model.vocabulary()):
        raise ValueError(
            f"The drafter {model.name} has another tokenizer than {target.name}: {difference}. Its drafts "
            "would be rejected. Choose a drafter of the same family, or set allow_tokenizer_mismatch=True."
        )


@loads("draft_model")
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
        super().__init__(setting, vocabulary, model.max_positions)
        if self.max_seq_len > model.max_positions:
            raise ValueError(
                f"the drafter's max_model_len is {self.max_seq_len}, "
                f"but {model.name} has only {model.max_positions} positions"
            )
        if not config.allow_tokenizer_mismatch:
            _check_tokenizer(model, target, setting.tokenizer)
        self.parts, self.weight_bytes = {"draft": model}, model.weight_bytes(self.weight_format)

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        def predict(rows: DraftPass, parents: Any) -> Any:
            return run("draft", **rows._asdict(), parents=parents)["logits"]

        return self._grow(self._begin(step, accepted, shift=False), predict)
