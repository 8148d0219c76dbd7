"""Tiny models, end to end on `device="cuda"`. Each check takes a folder, and a size: 1 for the interpreter, or more."""

import dataclasses
import functools
import importlib.util
import unittest
import warnings

import torch

from autodeploy import LLM, AutodeployWarning, KvCacheConfig, SamplingParams
from autodeploy.core.config import LOGPROBS_MODES
from autodeploy.train import Eagle3TargetModel, train_head
from benchmarks.lib.families import TWO_LAYERS
from tests.end_to_end.architectures.tiny import tiny_of
from tests.end_to_end.hybrids.made import save_hybrid
from tests.factories.drafters.heads.made import HEADS, dflash, eagle3, save_narrow_target
from tests.factories.drafters.heads.parallel import flat_peagle, specforge
from tests.factories.drafters.methods.mtp.assistants import save_gemma
from tests.factories.drafters.methods.mtp.made import save_with_head
from tests.models import (
    assert_all_pages_free,
    eager_logits,
    engine_logprobs,
    engine_of,
    outcome,
    random_prompts,
    save_noisy_copy,
    save_tokenizer,
    solo,
)
from tests.oracle import record_offers
from tests.paths import TEST_DATA
from tests.runtime.targets import LONGROPE
from tests.train.runs import LONG, save_teacher

CHAIN = {"max_draft_len": 2, "suffix_drafts": False}
TREE = CHAIN | {"use_dynamic_tree": True, "dynamic_tree_max_topK": 2, "max_total_draft_tokens": 4}
QUANTIZED = TEST_DATA / "quantized"
OPTIONS = {
    "int4": {"quantization": "int4"},
    "fp8_weights_and_cache": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}
"""Both keep the embeddings and the output layer in int8."""
# All but the last have experts. Together with the options, they hold each kind of codes and of scales.
CHECKPOINTS = (
    "gptq",
    "mxfp4",
    "compressed-nvfp4",
    "nf4",
    "fp8",
    "compressed-mxfp8",
    "gguf/every-type-00001-of-00002.gguf",
)
KINDS = "latent_with_experts", "hybrid", "mamba2", "gguf/qwen35-moe-fused.gguf", *OPTIONS, *CHECKPOINTS


def on_gpu(model, drafting=None, **options):
    return LLM(
        model, device="cuda", speculative_config=drafting, **{"max_num_tokens": 16, "max_batch_size": 4} | options
    )


def small_target(folder, dtype=torch.bfloat16, layers=1, **fields):
    return save_narrow_target(folder / "target", dtype=dtype, num_hidden_layers=layers, num_key_value_heads=1, **fields)


def _drafter(folder, method):
    """A target with as few layers as the drafter can read, and the drafter."""
    if method == "mtp":
        save_with_head(folder)
        return folder, {"method": "mtp"}
    if method == "assistant":
        save_gemma(folder, has_clusters=True)
        return folder, {"model": folder / "assistant"}
    target = small_target(folder, torch.float32, layers=1 if method in ("draft_model", "eagle") else 2)
    if method == "draft_model":
        return target, {"model": save_noisy_copy(target, folder / "noisy", 0.02), "eagle3_one_model": False}
    dspark = specforge("rnn", target_layer_ids=[0, 1, 1, 0])
    head = {
        "eagle": HEADS["eagle"],
        "eagle3": eagle3({"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}),
        "dflash": dflash({"num_target_layers": 2}, {"target_layer_ids": [0, 1, 1, 0]}),
        "dspark": dataclasses.replace(dspark, config=dspark.config | {"num_target_layers": 2}),
        "peagle": flat_peagle(eagle_aux_hidden_state_layer_ids=[0, 1, 2]),
    }[method]
    return target, {"model": head.save(folder / method)}


def mixed_params(count, length):
    kinds = [
        {},
        {"temperature": 0.8, "seed": 1, "top_k": 20, "top_p": 0.9},
        {"repetition_penalty": 1.1, "min_tokens": 2},
    ]
    return [SamplingParams(max_tokens=length, logprobs=2, trace=True, **kinds[index % 3]) for index in range(count)]


def speculation_equals_plain_decoding(method, folder, size):
    """Three requests in a bucket of four, against each alone. Its drafts must be the CPU engine's, too."""
    target, drafter = _drafter(folder, method)
    drafting, params = drafter | TREE | {"quantization": None}, mixed_params(3 * size, 3 + size**2)
    on_cpu = LLM(target, device="cpu", dtype="float32", speculative_config=drafting, max_num_tokens=16)
    offered = random_prompts(40, 2, 3 * size)  # A random head is seldom right, so these are where it was.
    expected = [
        max(on_cpu.generate(offered, settings), key=lambda result: result.metrics.accepted) for settings in params
    ]
    prompts = [result.prompt_token_ids for result in expected]
    with on_gpu(target, drafting) as llm, on_gpu(target) as plain:
        results = llm.generate(prompts, params)
        assert list(map(outcome, results)) == solo(plain, prompts, params)
        assert_all_pages_free(llm)
    assert 0 < sum(result.metrics.accepted for result in results) < sum(result.metrics.drafted for result in results)
    assert [result.trace for result in results[:3]] == [result.trace for result in expected[:3]]


def a_confidence_reaches_the_planner(folder, size):
    target, drafter = _drafter(folder, "dspark")
    drafting = drafter | {"quantization": None, "suffix_drafts": False}
    prompts, params = random_prompts(2, 2, 3), SamplingParams(max_tokens=5)

    def first_offers(llm):
        """What the drafter claims for each request's first tree, before any timing can matter."""
        offers = record_offers(llm)
        results = llm.generate(prompts, params)
        firsts = [next(offer[1:] for offer in offers if offer[0][:-1] == prompt) for prompt in prompts]
        return firsts, list(map(outcome, results))

    with on_gpu(target, drafting) as llm:
        offers, outcomes = first_offers(llm)
    expected = first_offers(LLM(target, device="cpu", dtype="float32", speculative_config=drafting))
    assert outcomes == expected[1]
    for (tree, probs), (cpu_tree, cpu_probs) in zip(offers, expected[0], strict=True):
        assert tree.first(4) == cpu_tree.first(4)
        torch.testing.assert_close(probs[:4], cpu_probs[:4], atol=1e-3, rtol=0)


def a_long_prompt_in_bfloat16(folder, size):
    """In chunks and with far keys, under the planner, with a quantised drafter and the prompt's logprobs."""
    target, prompts = small_target(folder), random_prompts(size, 66, 66 + 10 * (size - 1))
    params = SamplingParams(max_tokens=6 * size, logprobs=1, prompt_logprobs=1)
    with on_gpu(target, {"model": target}, max_num_tokens=24) as llm, on_gpu(target, max_num_tokens=96) as plain:
        results, expected = llm.generate(prompts, params), plain.generate(prompts, params)
    assert [(outcome(r), r.prompt_logprobs) for r in results] == [(outcome(r), r.prompt_logprobs) for r in expected]
    assert sum(result.metrics.accepted for result in results) > 0


def a_family_matches_transformers(model_type, dtype, folder, size):
    model = tiny_of(model_type).to(dtype)
    model.save_pretrained(folder)
    [prompt] = random_prompts(1, 5 * size, 5 * size)
    with on_gpu(folder, max_num_tokens=8 * size) as llm:
        ids, logprobs = engine_logprobs(llm, prompt, 2 * size)
    expected = eager_logits(model.float(), prompt, ids).log_softmax(1)
    torch.testing.assert_close(logprobs, expected, atol=2e-4 if dtype == torch.float32 else 0.02, rtol=0)


def model_of(kind, folder):
    """A model, and the options that it needs."""
    if kind in (*OPTIONS, "bfloat16"):
        return small_target(folder), dict(OPTIONS.get(kind, {}))
    if kind == "hybrid":
        return save_hybrid(folder, layers=2), {"max_seq_len": 28}  # One page, which is less than a table of slots.
    if kind == "latent_with_experts":
        tiny_of("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0).save_pretrained(folder)
        return folder, {}
    if kind == "mamba2":
        tiny_of(kind, num_hidden_layers=1).save_pretrained(folder)
        return folder, {}
    if kind.startswith("gguf") and not importlib.util.find_spec("gguf"):
        raise unittest.SkipTest("needs the gguf package")
    return QUANTIZED / kind, {}


def a_kind_of_model_decodes_exactly(kind, folder, size):
    """Compiling compares it with transformers. A request is then repeated, with its first answer as the drafts."""
    model, options = model_of(kind, folder)
    [prompt] = random_prompts(1, 2 * size, 2 * size)
    params = SamplingParams(max_tokens=4 * size, logprobs=2, temperature=2, seed=0, ignore_eos=True, detokenize=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*keep their values in a wider format")
        llm = on_gpu(model, {"method": "suffix", "max_draft_len": 2}, **options)
    with llm:
        first, second = (llm.generate(prompt, params)[0] for _ in range(2))
    assert outcome(second) == outcome(first)
    assert second.metrics.accepted > first.metrics.accepted


def two_tiny_layers(family):
    fields = TWO_LAYERS[family]
    kinds = {name: fields[name] for name in ("layer_types", "layers_block_type") if name in fields}
    return tiny_of(fields["model_type"], num_hidden_layers=2, **kinds)


def a_batch_with_drafts_equals_its_solo_runs(family, folder, size):
    """Their own first answers are the drafts."""
    two_tiny_layers(family).bfloat16().save_pretrained(folder)
    prompts = random_prompts(2, 2 * size, 2 * size)
    params = SamplingParams(max_tokens=4 * size, logprobs=2, temperature=2, seed=0, ignore_eos=True, detokenize=False)
    with on_gpu(folder, {"method": "suffix", "max_draft_len": 2}, transforms={"check": False}) as llm:
        alone = [llm.generate(prompt, params)[0] for prompt in prompts]
        together = llm.generate(prompts, params)
    assert list(map(outcome, together)) == list(map(outcome, alone))
    assert all(result.metrics.accepted for result in together)


def longrope_switches_as_on_the_cpu(folder, size):
    """One request passes the original length within a tree, beside one that starts beyond it."""
    target = small_target(
        folder, torch.float32, rope_parameters=LONGROPE | {"original_max_position_embeddings": 5 * size}
    )
    drafting = {"model": target, "quantization": None, **CHAIN}
    prompts = [random_prompts(1, length, length)[0] for length in (4 * size - 1, 5 * size + 1)]
    params = SamplingParams(max_tokens=7 * size, temperature=2, seed=0)
    with on_gpu(target, drafting) as llm:
        results = llm.generate(prompts, params)
    expected = LLM(target, device="cpu", dtype="float32").generate(prompts, params)
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert results[1].metrics.accepted == results[1].metrics.drafted > 0


def named_rules_match_the_cpu(folder, size):
    target = small_target(folder, torch.float32)
    drafting = {"model": save_noisy_copy(target, folder / "noisy", 0.05), "quantization": None, **CHAIN}
    rules = [{"temperature": 1, "ratio_test": True}, {"temperature": 1, "threshold_acc": 0.3}, {"asd_budget": 9}]
    prompts, params = random_prompts(3, 2, 3), [SamplingParams(max_tokens=5, seed=3, **rule) for rule in rules]
    with on_gpu(target, drafting) as llm:
        results = llm.generate(prompts, params)
    expected = LLM(target, device="cpu", dtype="float32", speculative_config=drafting).generate(prompts, params)
    assert [outcome(result) for result in results] == [outcome(result) for result in expected]


def assert_close_logprobs(results, expected):
    """The same tokens are listed, for the prompts and the answers."""

    def values(result):
        rows = [*(result.prompt_logprobs or [None])[1:], *result.outputs[0].logprobs]
        return [{token: entry.logprob for token, entry in row.items()} for row in rows]

    torch.testing.assert_close(list(map(values, results)), list(map(values, expected)), atol=1e-3, rtol=0)


def a_mode_of_logprobs_matches_the_cpu(mode, folder, size):
    """Truncation leaves fewer tokens than are listed. The greedy request's last steps process nothing."""
    target, prompts = small_target(folder, torch.float32), random_prompts(2, 2, 3 * size)
    kinds = [{"max_tokens": 6 * size}, {"temperature": 0.7, "top_k": 3, "seed": 0, "repetition_penalty": 1.2}]
    params = [SamplingParams(**{"max_tokens": 4 * size, "logprobs": 4, "prompt_logprobs": 1} | kind) for kind in kinds]
    with on_gpu(target, {"method": "suffix", "max_draft_len": 2}, logprobs_mode=mode) as llm:
        alone, together = solo(llm, prompts, params), llm.generate(prompts, params)
    assert list(map(outcome, together)) == alone
    assert all(result.metrics.accepted for result in together)
    cpu = LLM(target, device="cpu", dtype="float32", logprobs_mode=mode)
    assert_close_logprobs(together, cpu.generate(prompts, params))


def _stopping_by_surprise(cpu, prompt, params):
    ids = cpu.generate(prompt, params)[0].outputs[0].token_ids
    stop = next(token for at, token in enumerate(ids) if at >= len(ids) // 2 and token not in ids[:at])
    return dataclasses.replace(params, stop_token_ids=[stop])


def steps_run_ahead(drafts, folder, size):
    """Every step but the first does, with a grammar and a penalty, while one request stops by surprise and one joins.

    The drafter's cases have a sliding window, so pages are freed while steps run ahead.
    """
    if not all(map(importlib.util.find_spec, ("llguidance", "loky"))):
        raise unittest.SkipTest("needs the llguidance and loky packages")
    target = small_target(folder, torch.float32, **({"model_type": "mistral", "sliding_window": 6} if drafts else {}))
    save_tokenizer(target)
    sizes = {None: None, "chain": CHAIN, "planned": {"suffix_drafts": False}}[drafts]
    drafting = sizes and {"model": save_noisy_copy(target, folder / "noisy", 0.02), **sizes}
    prompts, cpu = random_prompts(3, 2, 3), LLM(target, device="cpu", dtype="float32")
    kinds = [{}, {"repetition_penalty": 1.3}, {"regex": "[ -~]*"}]
    params = [SamplingParams(max_tokens=8 * size, temperature=2, seed=0, **kind) for kind in kinds]
    params[0] = _stopping_by_surprise(cpu, prompts[0], params[0])
    with on_gpu(target, drafting, max_batch_size=2, kv_cache_config=KvCacheConfig(tokens_per_block=4)) as llm:
        results, runner = llm.generate(prompts, params), engine_of(llm).runner
        assert_all_pages_free(llm)
    assert list(map(outcome, results)) == list(map(outcome, cpu.generate(prompts, params)))
    # A planner's drafter may pause, and then needs a step's tokens to resume.
    assert runner.num_overlapped >= (runner.num_steps // 2 if drafts == "planned" else runner.num_steps - 1)
    assert not drafts or sum(result.metrics.accepted for result in results) > 0


def a_hybrid_runs_ahead(has_drafter, folder, size):
    """Steps that ran ahead, one of them past a stop token, leave the states and their checkpoints as the CPU's."""
    target = save_hybrid(folder / "target", layers=2)
    drafting = {"model": save_noisy_copy(target, folder / "noisy", 0.01), **TREE} if has_drafter else None
    prompts, cpu = random_prompts(2, 2, 3), LLM(target, device="cpu", dtype="float32")
    params = [SamplingParams(max_tokens=12 * size, temperature=0.5, seed=seed, ignore_eos=True) for seed in range(2)]
    params[0] = _stopping_by_surprise(cpu, prompts[0], params[0])
    expected = cpu.generate(prompts, params)
    next_turn = [prompts[1] + list(expected[1].outputs[0].token_ids) + [7]], SamplingParams(max_tokens=2)
    with on_gpu(target, drafting, kv_cache_config=KvCacheConfig(tokens_per_block=8)) as llm:
        results, runner = llm.generate(prompts, params) + llm.generate(*next_turn), engine_of(llm).runner
    assert list(map(outcome, results)) == list(map(outcome, expected + cpu.generate(*next_turn)))
    assert runner.num_overlapped == runner.num_steps - 2
    assert results[2].metrics.cached_tokens >= 8
    assert not has_drafter or results[1].metrics.accepted > 0


def an_op_without_a_kernel_is_captured(folder, size):
    target = small_target(folder, torch.float32)
    [prompt], params = random_prompts(1, 3, 3), SamplingParams(max_tokens=3 * size)
    with warnings.catch_warnings(action="ignore", category=AutodeployWarning):
        llm = on_gpu(target, transforms={"recognise_norms": False, "decompose": False})
    with llm:
        assert llm.graphs["step"].graph.find_nodes(op="call_module")
        assert outcome(llm.generate(prompt, params)[0]) == outcome(
            LLM(target, device="cpu").generate(prompt, params)[0]
        )


def a_head_is_trained(folder, size):
    """Its data comes from the engine on the GPU, and so does the final check."""
    result = train_head(save_teacher(folder / "teacher"), folder / "head", device="cuda", progress=False, **LONG)
    assert min(result.acceptance[0], result.engine_acceptance[0]) > 0.3


def target_backends_agree(folder, size):
    target, ids = small_target(folder, torch.float32, layers=3), torch.tensor(random_prompts(2, 9, 9))
    outputs = []
    for backend in ("hf", "graph", "engine"):
        model = Eagle3TargetModel.from_pretrained(target, device="cuda", backend=backend)
        model.set_aux_hidden_states_layers([0, 1, 2])
        outputs.append(model.generate_eagle3_data(ids, ids >= 0, ids >= 0))
    for output in outputs[1:]:
        assert output.target.is_cuda
        torch.testing.assert_close(vars(output), vars(outputs[0]), atol=1e-3, rtol=0)


def two_gpus_share_a_model(folder, size):
    if torch.cuda.device_count() < 2:
        raise unittest.SkipTest("needs two GPUs")
    target, prompts, params = save_narrow_target(folder), random_prompts(4), SamplingParams(max_tokens=24, logprobs=1)
    with on_gpu(target, {"model": target, **TREE}, world_size=2) as llm, on_gpu(target, world_size=2) as plain:
        assert solo(llm, prompts, params) == solo(plain, prompts, params)


def named(settings):
    """Each check with its settings, under a name."""
    return {
        "-".join([check.__name__, *map(str, setting)]).replace("torch.", ""): functools.partial(check, *setting)
        for check, *setting in settings
    }


ON_A_GPU_ALONE = {check.__name__: check for check in (a_head_is_trained, target_backends_agree, two_gpus_share_a_model)}
CHECKS = named(
    [
        *((speculation_equals_plain_decoding, method) for method in ("draft_model", "eagle3", "eagle", "dflash")),
        (speculation_equals_plain_decoding, "dspark"),
        (speculation_equals_plain_decoding, "peagle"),
        (a_confidence_reaches_the_planner,),
        *((speculation_equals_plain_decoding, method) for method in ("mtp", "assistant")),
        (a_long_prompt_in_bfloat16,),
        (a_family_matches_transformers, "gpt_oss", torch.float32),
        (a_family_matches_transformers, "gpt2", torch.float16),
        *((a_kind_of_model_decodes_exactly, kind) for kind in KINDS),
        *((a_batch_with_drafts_equals_its_solo_runs, family) for family in TWO_LAYERS),
        (longrope_switches_as_on_the_cpu,),
        (named_rules_match_the_cpu,),
        *((steps_run_ahead, drafts) for drafts in (None, "chain", "planned")),
        (a_hybrid_runs_ahead, False),
        (a_hybrid_runs_ahead, True),
        (a_family_matches_transformers, "jamba", torch.float32),
        (an_op_without_a_kernel_is_captured,),
        *((a_mode_of_logprobs_matches_the_cpu, mode) for mode in LOGPROBS_MODES[1:]),
    ]
)
