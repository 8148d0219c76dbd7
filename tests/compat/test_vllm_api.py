"""What scripts written for vLLM use."""

import dataclasses
import functools
import io
import json
import warnings

import pytest
import transformers
from tqdm import tqdm

from autodeploy import LLM, AutodeployWarning, CheckpointError, EngineArgs, KvCacheConfig, SamplingParams
from autodeploy.benchmarks.datasets import add_dataset_parser, get_samples
from autodeploy.cli.main import _parser
from autodeploy.cli.options import llm_options
from autodeploy.compat.options import engine_config
from autodeploy.core.config import EngineConfig
from autodeploy.core.generation_config import GenerationConfig
from autodeploy.inputs import TokensPrompt
from autodeploy.utils.argparse_utils import FlexibleArgumentParser

SHORT = SamplingParams(max_tokens=1)
HEAD = {"model": "head"}


def served_config(*flags):
    return engine_config("model", llm_options(_parser().parse_args(["serve", "model", *flags])))


def test_options_that_ask_for_what_happens_anyway_are_silent():
    usual = {"pipeline_parallel_size": 1, "tokenizer_mode": "auto", "disable_log_stats": True, "max_model_len": -1}
    with warnings.catch_warnings(action="error"):
        assert engine_config("model", usual | {"load_format": "safetensors"}) == engine_config("model", {})
        drafting = HEAD | {"enforce_eager": False, "use_heterogeneous_vocab": True, "disable_by_batch_size": 4}
        drafter = engine_config("model", {"speculative_config": drafting}).speculative_config
    assert (drafter.allow_tokenizer_mismatch, drafter.max_concurrency) == (True, 4)


def test_harmless_options_get_one_warning_with_reasons():
    with pytest.warns(AutodeployWarning, match=r"swap_space \(a preempted.*load_format='mistral' \(the") as caught:
        assert engine_config("model", {"swap_space": 4, "load_format": "mistral"}) == engine_config("model", {})
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size must be 1: there is no pipeline"),
        ({"enable_lora": True, "max_loras": 0}, "max_loras must be an integer"),
        ({"tokenizer_revision": "main"}, "tokenizer_revision is not supported: download"),
        ({"hf_token": "secret"}, "^(?!.*secret)hf_token .* HF_TOKEN"),
        ({"quantization": "awq"}, "loads by its own config"),
        ({"seed": "0"}, "seed must be an integer"),
        ({"speculative_config": HEAD | {"rejection_sample_method": "synthetic"}}, "names its own acceptance rule"),
    ],
)
def test_an_option_that_would_matter_is_refused_with_the_reason(options, message):
    with pytest.raises(ValueError, match=message):
        engine_config("model", options)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (
            lambda **options: engine_config("model", options),
            "max_num_scheduled_tokens decode_context_parallel_size mamba_block_size quantization_config max_tokens "
            "enable_prompt_adapter kv_cache_dtype_skip_layers speculative_model model_weights",
        ),
        (
            lambda **options: engine_config("model", {"speculative_config": HEAD | options}),
            "prompt_lookup_max synthetic_acceptance_length draft_load_config draft_model_config",
        ),
        (SamplingParams, "prompt_logprob_start flat_logprobs repetition_detection top_a"),
    ],
    ids=["LLM", "speculative_config", "SamplingParams"],
)
def test_a_name_of_another_meaning_gets_no_hint(make, names):
    for name in names.split():
        with pytest.raises(ValueError, match=f"no argument '{name}'. It takes"):
            make(**{name: 1})


def test_engine_args_from_flags_or_keywords():
    parser = FlexibleArgumentParser()
    EngineArgs.add_cli_args(parser.add_argument_group("engine"))
    parser.set_defaults(model="model")
    parser.add_argument("--own_flag")
    words = ["--max_model_len=2K", "--no-enable-prefix-caching", "-tp", "2", "--revision", "123", "--own_flag", "a_b"]
    args = parser.parse_args([*words, "--speculative-config", '{"method": "ngram"}', "--swap-space", "0"])
    fields = dataclasses.asdict(EngineArgs.from_cli_args(args))
    assert vars(args).pop("own_flag") == "a_b"
    expected = {"max_seq_len": 2048, "world_size": 2, "revision": "123", "speculative_config": {"method": "ngram"}}
    expected["kv_cache_config"] = KvCacheConfig(enable_block_reuse=False)
    for options in (vars(args), fields):
        assert engine_config(options.pop("model"), options) == engine_config("model", expected)
    with pytest.raises(ValueError, match="EngineArgs has no argument 'max_model_length'"):
        EngineArgs(max_model_length=8)
    with pytest.raises(TypeError, match="positional"):
        EngineArgs("model", "its second field in vLLM")


def test_serve_has_a_flag_for_every_engine_option():
    given = {"dtype": "half", "device": "cpu", "quantization": "int8", "kv_cache_dtype": "float32"}
    given |= dict.fromkeys(("hf_config_path", "adapter", "revision", "tokenizer", "generation_config"), "name")
    given |= dict.fromkeys(("hf_overrides", "transforms"), '{"a": false}')
    given |= dict.fromkeys(("max_seq_len", "max_batch_size", "max_num_tokens", "world_size", "seed"), "3")
    given |= dict.fromkeys(("kv_cache_tokens", "tokens_per_block", "max_state_checkpoints"), "3")
    given |= {"speculative_config": '{"method": "ngram"}', "free_gpu_memory_fraction": "0.5"}
    given["override_generation_config"] = '{"top_k": 3}'
    given |= {"max_loras": "3", "max_lora_rank": "3", "logprobs_mode": "raw_logits"}
    flags = ["--enable-lora", *(f"--{name.replace('_', '-')}={value}" for name, value in given.items())]
    flags += ["--skip-loading-weights", "--trust-remote-code", "--disable-overlap-scheduler", "--enforce-eager"]
    config, default = served_config(*flags, "--no-enable-prefix-caching"), EngineConfig("model")

    def unchanged(one, other):
        return {name for name, value in vars(one).items() if value == getattr(other, name)}

    assert unchanged(config, default) == {"model", "device", "skip_tokenizer_init"}
    assert unchanged(config.kv_cache_config, default.kv_cache_config) == set()
    assert served_config("--skip-tokenizer-init").skip_tokenizer_init


def test_serve_takes_vllms_flags():
    flags = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 --max-model-len 32k -pp 1"
    with pytest.warns(AutodeployWarning, match=r"--tool-call-parser \(the format is derived from the chat template"):
        config = served_config(*flags.split(), "--no-async-scheduling", "--block-size", "16")
    assert (config.max_seq_len, config.async_scheduling, config.kv_cache_config.tokens_per_block) == (32000, False, 16)
    with pytest.raises(ValueError, match=r"--data-parallel-size must be 1: .*--replicas"):
        served_config("-dp", "2")


def test_a_seed_makes_a_run_repeatable_and_a_model_gives_its_defaults(tiny, plain, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    model.generation_config.update(do_sample=True, top_p=0.9, max_new_tokens=12)
    with LLM.from_engine_args(EngineArgs(model=model, seed=1)) as llm:
        params = llm.get_default_sampling_params()
        assert params == SamplingParams(temperature=1.0, top_p=0.9, max_tokens=12)
        params.temperature = 5.0
        first, second, reseeded = llm.generate([[1]] * 3, [params, params, dataclasses.replace(params, seed=7)])
        with pytest.raises(ValueError, match="no tokenizer"):
            llm.get_tokenizer()
    monkeypatch.setattr(plain.engine_client, "_seeds", None)
    again = plain.generate([1], dataclasses.replace(params, seed=7))
    plain.engine_client.seed_requests(1)
    again += plain.generate([[1]] * 2, params)
    ids = [result.outputs[0].token_ids for result in (reseeded, first, second, *again)]
    assert ids[:3] == ids[3:]
    assert ids[1] != ids[2]
    assert (plain.get_default_sampling_params(), plain.get_tokenizer()) == (SamplingParams(), plain.tokenizer)


def test_a_generation_config_may_forbid_sampling_or_be_wrong():
    def recommended_params(stated):
        return GenerationConfig.chosen("auto", stated, None).params(128)

    stated = {"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1}
    assert recommended_params(stated) == SamplingParams(repetition_penalty=1.1)
    with pytest.raises(CheckpointError, match=r"generation_config\.json, top_p must be"):
        recommended_params({"top_p": 7})
    with pytest.warns(AutodeployWarning, match=r"not applied: num_beams=4$"):
        assert recommended_params({"num_beams": 4, "top_k": 5}) == SamplingParams(top_k=5)


def test_after_a_reset_nothing_is_cached(plain):
    def cached():
        return plain.generate(TokensPrompt(prompt_token_ids=list(range(40))), SHORT)[0].num_cached_tokens

    cached()
    assert (cached(), plain.reset_prefix_cache(), cached(), cached()) == (32, True, 0, 32)


def test_vllms_further_arguments_of_a_call(plain):
    bar = functools.partial(tqdm, file=(shown := io.StringIO()))
    prompt = {"prompt_token_ids": [1], "multi_modal_data": None}
    plain.generate([prompt] * 2, SHORT, use_tqdm=bar, lora_request=None)
    assert "2/2" in shown.getvalue()
    with pytest.raises(ValueError, match="lora_request must be a LoRARequest"):
        plain.chat([{"role": "user", "content": "hi"}], lora_request=object())
    with pytest.raises(ValueError, match=r"generate has no argument 'sampling_param'. Did you mean"):
        plain.generate("a", sampling_param=SHORT)


def test_datasets(plain, tmp_path):
    add_dataset_parser(parser := FlexibleArgumentParser())

    def prompts(*words):
        return [sample.prompt for sample in get_samples(parser.parse_args(words), plain.tokenizer)]

    (path := tmp_path / "questions.jsonl").write_text(
        "".join(json.dumps({"turns": [letter]}) + "\n" for letter in "abc")
    )
    from_file = "--dataset-name=spec_bench", f"--dataset-path={path}"
    assert prompts(*from_file, "--num-prompts=2") == ["[user]a>", "[user]b>"]
    with pytest.warns(AutodeployWarning, match="only 3 prompts"):
        assert prompts(*from_file, "--num-prompts=4", "--skip-chat-template") == ["a", "b", "c"]
    assert len(set(prompts("--num-prompts=3", "--random-input-len=20"))) == 3
    with pytest.raises(ValueError, match="--dataset-name hf is not supported"):
        prompts("--dataset-name=hf")
