"""Users' own passes and drafters, through the examples in the docs."""

import json

import pytest
import torch
from safetensors.torch import save_file

from autodeploy import LLM, CheckpointError, DraftHead, SamplingParams, UnsupportedModelError, register_drafter
from autodeploy.kernels import ops
from examples.own_drafter import Medusa, MedusaDecodingConfig
from examples.own_pass import soften_logits, softened
from tests.factories.drafters.heads.made import FAVOURED, drawn, favour
from tests.factories.drafters.heads.probe import DYNAMIC
from tests.factories.drafters.heads.reference import FINAL, load_model, target_states
from tests.models import engine_logprobs, outcome, random_prompts, solo

PROMPTS, PARAMS = random_prompts(4), SamplingParams(max_tokens=30, logprobs=2, trace=True)


def passes(llm):
    return [entry.name for entry in llm.report]


def test_a_pass_is_added_configured_and_switched_off(tiny, plain):
    [expected] = engine_logprobs(plain, PROMPTS[0], 1)[1]
    for divisor in (2.0, 3.0):  # The second must not come from the compile cache.
        llm = softened(tiny, divisor)
        torch.testing.assert_close(engine_logprobs(llm, PROMPTS[0], 1)[1][0], (expected / divisor).log_softmax(0))
    assert passes(llm)[passes(llm).index("simplify") + 1] == "soften_logits"
    assert "fuse_qkv" in set(passes(LLM(tiny))) - set(passes(llm))


def test_a_pass_that_changes_the_logits_must_say_so(tiny):
    with pytest.raises(UnsupportedModelError, match="add 'check': False"):
        LLM(tiny, transforms={"soften": soften_logits})


def test_a_pass_in_plain_fx_reaches_native_kernels(tiny, plain):
    def negate_twice(module, context):
        output = module.graph.output_node()
        with module.graph.inserting_before(output):
            once = module.graph.call_function(torch.neg, (output.args[0]["logits"],))
            output.args = ({"logits": module.graph.call_function(torch.neg, (once,))},)

    llm = LLM(tiny, transforms={"negate": negate_twice})
    assert solo(llm, PROMPTS, PARAMS) == solo(plain, PROMPTS, PARAMS)
    assert len(llm.graphs["target"].graph.nodes) > len(plain.graphs["target"].graph.nodes)


def test_a_built_in_pass_takes_options(tiny):
    llm = LLM(
        tiny, quantization="int8", transforms={"pack_weights": {"unrounded": ["lm_head.*", "*.0.mlp.down_proj.*"]}}
    )
    matmuls = llm.graphs["target"].graph.find_nodes(op="call_function", target=ops.packed_linear)
    assert [at for at, node in enumerate(matmuls) if node.args[1].meta["val"].dtype != torch.int8] == [3, 16]


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        (["fuse_qkv"], "must be a dict"),
        ({"fuse_kqv": False}, "Did you mean 'fuse_qkv'"),
        ({"fuse_qkv": 0}, "must be True, False"),
        ({"fuse_qkv": {"enabled": "no"}}, "must be True or False"),
        ({"fuse_qkv": {"width": 1}}, "unexpected keyword argument 'width'"),
        ({"load_weights": False}, "cannot run without load_weights"),
        ({"simplify": soften_logits}, "already a pass named"),
        ({"own": {"run": 3}}, "cannot be called"),
        ({"own": {"run": soften_logits, "after": "load_weights"}}, "must be one of"),
        ({"own": {"run": soften_logits, "after": "shard", "before": "shard"}}, "only one"),
        ({"pack_weights": {"unrounded": ["head"]}}, "fits no weight"),
        ({"pack_weights": {"unrounded": "lm_head.*"}}, "must be a list"),
    ],
)
def test_bad_transforms(tiny, transforms, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny, transforms=transforms)


def save_head(folder, tensors, **config):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def medusa_tensors():
    shapes = {"0.linear": (64, 64), "0.linear.bias": 64, "1": (256, 64)}
    tensors = drawn({f"{level}.{name}": shape for level in range(3) for name, shape in shapes.items()})
    return {name: favour(tensor, FAVOURED) if len(tensor) == 256 else tensor for name, tensor in tensors.items()}


MEDUSA = {"medusa_num_heads": 3, "hidden_size": 64, "vocab_size": 256}


class Recurrent(DraftHead):
    depth, layers = 4, (5, 1)

    def __init__(self, config):
        super().__init__(config)
        self.embed, self.mix = torch.nn.Embedding(256, 128), torch.nn.Linear(128, 128, bias=False)
        self.out = torch.nn.Linear(128, 256, bias=False)

    def forward(self, state, token, level):
        state = (self.mix(state) / 8 + self.embed(token) * (level + 3)).tanh()
        return self.out(state), state


@pytest.mark.parametrize("kind", [Medusa, Recurrent])
def test_a_registered_head_drafts_what_its_module_computes(narrow, tmp_path, kind):
    if kind is Medusa:
        config, tensors, aux_hidden_layers = MedusaDecodingConfig, medusa_tensors(), [FINAL]
    else:
        config, aux_hidden_layers = register_drafter("recurrent", Recurrent), [6, 2]
        tensors = drawn({"embed": (256, 128), "mix": (128, 128), "out": (256, 128)})
        tensors["out.weight"] = favour(tensors["out.weight"], FAVOURED)
    head, folder = kind(MEDUSA), save_head(tmp_path, tensors, **MEDUSA)
    head.load_state_dict({head.rename(key): tensor for key, tensor in tensors.items()})
    target, expected = load_model(narrow), solo(LLM(narrow, dtype="float32"), PROMPTS, PARAMS)

    chain = config(speculative_model=folder, max_draft_len=3, quantization=None)
    results = LLM(narrow, dtype="float32", speculative_config=chain, max_num_tokens=19).generate(PROMPTS, PARAMS)
    assert list(map(outcome, results)) == expected
    assert sum(result.metrics.accepted for result in results) > 5
    for prompt, result in zip(PROMPTS, results, strict=True):
        states, at = (
            target_states(target, prompt + result.outputs[0].token_ids, aux_hidden_layers).float(),
            len(prompt) - 1,
        )
        for entry in result.trace:
            state = states[at][None]
            for level, (token, draft) in enumerate(zip(entry.tokens, entry.tokens[1:], strict=False)):
                logits, state = head(state, torch.tensor([token]), level)
                assert draft == logits.argmax()
            at += len(entry.accepted) + 1

    for options in (DYNAMIC | {"max_draft_len": 3}, {}):
        llm = LLM(narrow, dtype="float32", speculative_config={"method": config.method, "model": folder, **options})
        assert list(map(outcome, llm.generate(PROMPTS, PARAMS))) == expected


def test_a_registered_head_is_loaded_strictly(narrow, tmp_path):
    def load(tensors, length=None, **config):
        LLM(
            narrow,
            speculative_config=MedusaDecodingConfig(
                speculative_model=save_head(tmp_path, tensors, **MEDUSA | config), max_draft_len=length
            ),
        )

    with pytest.raises(CheckpointError, match=r"missing tensors: blocks\.3"):
        load(medusa_tensors(), medusa_num_heads=4)
    with pytest.raises(CheckpointError, match=r"unexpected tensors: 2\.0"):
        load(medusa_tensors(), medusa_num_heads=2)
    with pytest.raises(ValueError, match="at most 3 tokens"):
        load(medusa_tensors(), 4)
    with pytest.raises(ValueError, match=r"not \[1, 256\]"):
        load({name: tensor[:200] for name, tensor in medusa_tensors().items()}, vocab_size=200)
    for method in ("eagle3", "dspark", "mtp", "ngram"):
        with pytest.raises(ValueError, match="no built-in drafter"):
            register_drafter(method, Medusa)
    with pytest.raises(ValueError, match="subclass of DraftHead"):
        register_drafter("linear", torch.nn.Linear)
