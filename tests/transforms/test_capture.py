import pytest
import torch

from autodeploy import UnsupportedModelError
from autodeploy.compiler.models import compile_model
from autodeploy.core.interfaces import FINAL_NORM
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.transforms.ir.context import Context
from tests.factories.drafters.heads.reference import FINAL, load_model, target_states
from tests.models import random_prompts, save_tiny
from tests.transforms.running import run_sequences

SEQUENCES = random_prompts(2, 9, 9)
pytestmark = pytest.mark.filterwarnings("ignore:.*no native kernel")


def compiled(folder, aux_hidden_layers):
    factory = CausalLMFactory(folder)
    context = Context(factory.weights, aux_hidden_layers=aux_hidden_layers)
    module, report = compile_model(factory, context, "target")
    return run_sequences(module, context, SEQUENCES), {entry.name: entry.matches for entry in report}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        *((name, {}) for name in ("llama", "qwen3", "gpt2", "gpt_neox", "phi", "olmo2", "granite")),
        ("gemma", {"head_dim": 16}),
        ("opt", {"ffn_dim": 88, "word_embed_proj_dim": 64, "pad_token_id": 1}),
        ("mixtral", {"num_local_experts": 4, "experts_implementation": "eager"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_boundary_equals_transformers(model_type, overrides, tmp_path):
    folder = save_tiny(tmp_path, model_type, num_hidden_layers=3, **overrides)
    (outputs, _), model = compiled(folder, (0, 3, 1, FINAL_NORM, 2)), load_model(folder).float()
    expected = torch.stack([target_states(model, tokens, (0, 3, 1, FINAL, 2)) for tokens in SEQUENCES])
    torch.testing.assert_close(outputs["features"], expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("aux_hidden_layers", [(1, 2, 3), (4,), (FINAL_NORM,)])
def test_capturing_changes_neither_the_logits_nor_the_fusions(tiny, aux_hidden_layers):
    (plain, plain_matches), (captured, matches) = compiled(tiny, ()), compiled(tiny, aux_hidden_layers)
    assert torch.equal(captured["logits"], plain["logits"])
    assert (set(plain), matches["capture_boundaries"]) == ({"logits"}, len(aux_hidden_layers))
    assert all(matches[name] == count > 0 for name, count in plain_matches.items() if name.startswith("fuse"))


def test_a_boundary_past_the_last_layer_is_refused(tiny):
    with pytest.raises(UnsupportedModelError, match="has 4 layers, and no boundary 5"):
        compiled(tiny, (1, 5))
