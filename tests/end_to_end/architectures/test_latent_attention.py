"""Latent attention in its absorbed form, with the latent alone in the KV cache."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.nn.functional import linear

from autodeploy import LLM, SamplingParams
from autodeploy.compiler.graphs import Graphs
from autodeploy.compiler.models import structure
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.kernels import ops
from autodeploy.kernels.cache_format import CACHE_FORMATS
from autodeploy.transforms.ir.attention import AttentionCall
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import arguments, calls, numel
from autodeploy.transforms.pipeline import STRUCTURE
from autodeploy.transforms.recognise.latent_attention import absorb_latent_attention
from autodeploy.transforms.settings import Pipeline
from tests.end_to_end.architectures.tiny import tiny_of
from tests.end_to_end.architectures.trial import (
    PARAMS,
    PROMPTS,
    TREE,
    assert_equals_transformers,
    assert_speculation_is_exact,
)
from tests.models import outcome, random_prompts, solo, speculative
from tests.tiers import thorough
from tests.transforms.small import POSITIONS, TOKENS, Case

HEADS = 4
SWITCHED_OFF = {"absorb_latent_attention": False}
WEIGHTS = {"query": (HEADS * 5, 16), "down": (8, 16), "up": (HEADS * 7, 6), "bias": (HEADS * 7,), "sinks": (HEADS,)}


def attention_with(variation):
    """A latent of 6 and a shared key of 2. Each head has 3 more key columns, and a value of 4."""

    def body(weights, x, positions):
        latent, k_rope = linear(x / 8, weights.down).split([6, 2], -1)
        bias = weights.bias if variation == "bias" else None
        k_nope, v = linear(latent, weights.up, bias).view(1, HEADS, 1, 7).split([3, 4], -1)
        k_rope = k_rope[:, None].expand(-1, HEADS, -1, -1)
        if variation == "key norm":
            k_nope = torch.nn.functional.rms_norm(k_nope, [3])
        if variation == "rotary key per head":
            k_rope = k_rope * weights.sinks[:, None, None]
        if variation == "values of another latent":
            v = linear(latent.tanh(), weights.up).view(1, HEADS, 1, 7)[..., 3:]
        if variation == "values of other heads":
            v = torch.cat([v[:, 2:], v[:, :2]], 1)
        k = torch.cat([k_rope, k_nope] if variation == "rotary key first" else [k_nope, k_rope], -1)
        q = linear(x / 8, weights.query).view(1, HEADS, 1, 5)
        # With the sinks, even one token's output depends on its score.
        return ops.traced_attention(q, k, v, 0.4, 0, True, None, None, 0, 3.0, weights.sinks)

    return body


def cache_widths(module):
    """For each layer, the elements that a token takes in the key cache and in the value cache."""
    widths = []
    for node in calls(module, ops.paged_attention):
        keys, values = (module.get_buffer(cache.target) for cache in arguments(node)[3:5])
        slots = keys.shape[1] * keys.shape[3]
        widths.append((keys.numel() // slots, values.numel() // slots))
    return widths


def with_caches(folder, transforms=None):
    """The target's graph, on the meta device, with a KV cache of 64 tokens in 16 bits."""
    target = CausalLMFactory(folder, skip_loading_weights=True)
    context = Context(target.weights, cache_format=CACHE_FORMATS["bfloat16"], on_meta=True)
    graphs = Graphs(target, None, context, Pipeline(transforms))
    graphs.add_caches(16, {spec.name: 4 for spec in graphs.kv_cache_specs})
    return graphs.models["target"]


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    tiny_of("deepseek_v3", num_hidden_layers=2).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("variation", ["none", "rotary key first"])
def test_the_up_projection_is_absorbed(variation):
    case = Case(absorb_latent_attention, attention_with(variation), **WEIGHTS)
    case.check(1, linear=2, expert_linear=2)
    case.run(STRUCTURE[STRUCTURE.index(absorb_latent_attention) + 1 : -1])
    [attention] = calls(case.module, ops.attention)
    assert AttentionCall.of(attention).is_latent
    assert [numel(x) for x in arguments(attention)[:3]] == [HEADS * 8, 8, 6]
    torch.testing.assert_close(case(TOKENS, POSITIONS), case.model(TOKENS, POSITIONS), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "variation", ["bias", "key norm", "rotary key per head", "values of another latent", "values of other heads"]
)
def test_a_near_miss_is_left_alone(variation):
    case = Case(absorb_latent_attention, attention_with(variation), **WEIGHTS)
    case.check(0, expert_linear=0)
    assert not any(AttentionCall.of(node).is_latent for node in calls(case.module, ops.attention))


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}),
        thorough("deepseek_v2", {}),  # It rotates with complex numbers.
        thorough("minicpm3", {}),
    ],
)
def test_it_equals_transformers_and_speculation_is_exact(tmp_path, model_type, overrides):
    model = tiny_of(model_type, num_hidden_layers=2, **overrides)
    model.save_pretrained(tmp_path)
    assert cache_widths(with_caches(tmp_path)) == [(24 + 8, 0)] * 2
    assert_equals_transformers(tmp_path, model)
    assert_speculation_is_exact(tmp_path)


def test_the_compile_cache_keeps_it_and_it_can_be_switched_off(deepseek):
    compiled = cache_widths(with_caches(deepseek))
    target = CausalLMFactory(deepseek, skip_loading_weights=True)
    _, report = structure(target, Context(target.weights, image_entry=target.image_entry), Pipeline())
    assert all(entry.cached for entry in report)
    assert cache_widths(with_caches(deepseek)) == compiled == [(24 + 8, 0)] * 2
    assert cache_widths(with_caches(deepseek, SWITCHED_OFF)) == [(HEADS * 24, HEADS * 16)] * 2


def test_int8_is_exact_in_chunks_and_across_segments(tmp_path):
    prompts = random_prompts(2, 245, 255)
    params = SamplingParams(max_tokens=20, logprobs=2, ignore_eos=True)
    tiny_of("deepseek_v3", num_hidden_layers=2, max_position_embeddings=512).save_pretrained(tmp_path)
    with speculative(tmp_path, tmp_path, 3, TREE, quantization="int8", max_num_tokens=37) as llm:
        results = llm.generate(prompts, params)
    with LLM(tmp_path, quantization="int8") as plain:
        assert list(map(outcome, results)) == solo(plain, prompts, params)
    assert sum(result.metrics.accepted for result in results) > 10


def test_deepseek_v3_caches_only_its_latent(tmp_path):
    config = transformers.DeepseekV3Config(num_hidden_layers=3, architectures=["DeepseekV3ForCausalLM"])
    assert (config.kv_lora_rank, config.qk_rope_head_dim, config.num_attention_heads) == (512, 64, 128)
    config.save_pretrained(tmp_path)
    module = with_caches(tmp_path)
    caches = [cache for node in calls(module, ops.paged_attention) for cache in arguments(node)[3:5]]
    assert sum(module.get_buffer(cache.target).nbytes for cache in caches) == 64 * 3 * 576 * 2


@pytest.mark.parametrize(("rank", "heads"), [(0, 1), (2, 2)])
def test_a_rank_takes_its_query_heads_and_the_whole_latent(deepseek, rank, heads):
    target = CausalLMFactory(deepseek)
    module, _ = structure(target, Context(target.weights, ranks=SimpleNamespace(rank=rank, size=3)), Pipeline())
    layers = calls(module, ops.attention)
    assert [[numel(x) for x in arguments(node)[:3]] for node in layers] == [[heads * 32, 32, 24]] * 2
    assert all(AttentionCall.of(node).is_latent for node in layers)


@pytest.mark.thorough
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_two_ranks_give_the_bits_of_one(deepseek, quantization):
    with speculative(deepseek, deepseek, 3, TREE, world_size=2, quantization=quantization, max_num_tokens=19) as llm:
        results = llm.generate(PROMPTS, PARAMS)
    with LLM(deepseek, quantization=quantization) as alone:
        assert list(map(outcome, results)) == solo(alone, PROMPTS, PARAMS)
    assert sum(result.metrics.accepted for result in results) > 15
