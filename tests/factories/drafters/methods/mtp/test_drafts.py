"""An MTP head drafts what its forward pass says, in every family's layout."""

import copy
import dataclasses

import pytest
import torch
import transformers
from torch.nn import functional
from transformers.modeling_layers import MtpModel

from autodeploy import LLM, SamplingParams
from tests.end_to_end.architectures.trial import PROMPTS, TREE
from tests.factories.drafters.methods.mtp.following import assert_drafts_follow
from tests.factories.drafters.methods.mtp.made import FAMILIES, save_pair, save_with_head, tiny_pair
from tests.models import outcome, solo
from tests.tiers import thorough, usually_without

TRACED = SamplingParams(max_tokens=16, trace=True, logprobs=1)
ALIKE = ["deepseek_v32", "glm4_moe", "glm4_moe_lite", "qwen3_5_moe_text", "qwen3_next", "ernie4_5_moe"]


def with_head(folder, **drafting):
    drafting = {"method": "mtp", "quantization": None, "num_speculative_tokens": 3, **drafting}
    return LLM(folder, dtype="float32", speculative_config=drafting, max_num_tokens=24)


def assert_follows_its_head(folder, head):
    with with_head(folder, **TREE) as llm:
        results = llm.generate(PROMPTS[:3], TRACED)
        assert list(map(outcome, results)) == solo(llm, PROMPTS[:3], dataclasses.replace(TRACED, speculate=False))
    assert_drafts_follow(results, head.logits_after)


@pytest.mark.parametrize("model_type", usually_without(ALIKE, FAMILIES))
def test_drafts_are_those_of_the_written_out_head(model_type, tmp_path):
    assert_follows_its_head(tmp_path, save_with_head(tmp_path, model_type))


@pytest.mark.thorough
def test_its_experts_may_be_fused_although_the_targets_are_not(tmp_path):
    assert_follows_its_head(tmp_path, save_with_head(tmp_path, "qwen3_5_moe_text", fuses_experts=True))


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3_5_text", thorough("ernie4_5_moe")])
@torch.no_grad()
def test_the_written_out_head_is_transformers(model_type, tmp_path):
    """Transformers' own loader reads the checkpoint, and its module puts slot t at position t + 1."""
    head = save_with_head(tmp_path, model_type)
    target = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    target.config.num_mtp_layers = 1
    target.config.mtp_layer_types = ["full_attention"]
    target._keys_to_ignore_on_load_unexpected = [r"mtp", r"model\.layers\.2\."]  # It knows only published depths.
    tokens = torch.tensor(PROMPTS[:1])
    states = target.model(tokens[:, :-1], use_cache=False).last_hidden_state
    _, logits, _ = MtpModel.from_pretrained(target)(
        tokens[:, 1:], states, None, torch.arange(1, tokens.shape[1])[None], None
    )
    torch.testing.assert_close(logits[0, 0], head.logits_after(PROMPTS[0], []), atol=1e-4, rtol=0)


SYMBOLS, LENGTH, STEPS = 4, 20, 300


def pattern(count, noise, generator):
    """Each symbol follows from the two before it. With noise, a head cannot do without the newest token."""
    tokens = torch.randint(SYMBOLS, (count, LENGTH), generator=generator)
    is_noise = torch.rand(tokens.shape, generator=generator) < noise
    for at in range(2, LENGTH):
        tokens[:, at] = tokens[:, at].where(is_noise[:, at], (tokens[:, at - 1] + 3 * tokens[:, at - 2] + 1) % SYMBOLS)
    return tokens


def train_together(target, heads):
    """`heads` gives each head's offset from a hidden state to its token. The convention is 1."""
    modules = torch.nn.ModuleList([target, *heads])
    optimiser = torch.optim.Adam(modules.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=STEPS)
    generator = torch.Generator().manual_seed(0)

    def loss_of(logits, wanted):
        return functional.cross_entropy(logits[..., :SYMBOLS].mT, wanted) + logits[..., SYMBOLS:].exp().mean()

    for _ in range(STEPS):
        tokens = pattern(24, 0.2, generator)
        hidden_states = target.model(tokens[:, :-1], use_cache=False).last_hidden_state
        loss = loss_of(target.lm_head(hidden_states), tokens[:, 1:])
        for head, offset in heads.items():
            states = hidden_states
            for depth in (1, 2):
                slots = LENGTH - 1 - depth
                logits, states = head(states[:, :slots], tokens[:, depth - 1 + offset :][:, :slots])
                loss += loss_of(logits, tokens[:, depth + 1 :])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()


def test_a_head_trained_by_the_convention_is_accepted_and_a_shifted_one_is_not(tmp_path, record_property):
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 48, "layer_types": ["full_attention"] * 2}
    target, right = tiny_pair("qwen3_5_text", **sizes)
    shifted = type(right)(target, copy.deepcopy(right.body), right.layout)
    train_together(target, {right: 1, shifted: 0})
    prompts = pattern(30, 1, torch.Generator().manual_seed(1))[:, :4].tolist()
    rates = {}
    for name, head in {"right": right, "shifted": shifted}.items():
        with with_head(save_pair(tmp_path / name, target, head), num_speculative_tokens=2) as llm:
            results = llm.generate(prompts, SamplingParams(max_tokens=13, trace=True, detokenize=False))
        accepted = torch.tensor(
            [len(tree.accepted) for result in results for tree in result.trace if len(tree.tokens) == 3]
        )
        rates[name] = [float((accepted >= depth).float().mean()) for depth in (1, 2)]
    record_property("acceptance", rates)
    assert min(rates["right"]) > 0.8 and max(rates["shifted"]) < 0.6, rates
