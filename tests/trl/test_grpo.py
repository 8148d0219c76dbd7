"""TRL's GRPO trains on the engine's rollouts, in its own process and through a server."""

import pytest
import transformers
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from autodeploy import LLM
from autodeploy.base.errors import AutodeployWarning
from autodeploy.trl import GRPOTrainer
from tests.llava import picture
from tests.models import random_prompts
from tests.serve.hosting import hosted

STEPS = 4
ROUNDING = 1e-4  # Of float32. Weights that are one step old are off by over a hundred times that.
TRUNCATED = {"top_k": 16, "top_p": 0.8}
LORA = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


class Run:
    """Rewards the tokens of the vocabulary's upper half."""

    def __init__(self, model, folder, *, engine_options=None, lora=False, **settings):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, eos_token="!", pad_token="!")
        config = {"use_vllm": True, "vllm_mode": "colocate", "use_cpu": True, "bf16": False, "max_steps": STEPS}
        config |= {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 12}
        config |= {"temperature": 0.7, "learning_rate": 5e-3, "logging_steps": 1, "save_strategy": "no"}
        self.rollouts = []
        self.trainer = GRPOTrainer(
            str(model),
            reward_funcs=self.upper_half,
            args=GRPOConfig(str(folder), **config | settings),
            train_dataset=Dataset.from_dict({"prompt": tokenizer.batch_decode(random_prompts(8, 3, 9))}),
            processing_class=tokenizer,
            peft_config=LoraConfig(**LORA) if lora else None,
            engine_options=engine_options,
        )

    def upper_half(self, completion_ids, **_):
        self.rollouts.append(completion_ids)
        return [sum(token >= 128 for token in ids) / len(ids) for ids in completion_ids]

    def train(self, **options):
        self.trainer.train(**options)
        gaps = self.logged("sampling/sampling_logp_difference/max")
        assert len(gaps) == STEPS and max(gaps) < ROUNDING
        assert min(self.logged("grad_norm")) > 0
        return self

    def logged(self, name):
        return [entry[name] for entry in self.trainer.state.log_history if name in entry]


@pytest.fixture(scope="module")
def plain_run(tiny, tmp_path_factory):
    return Run(tiny, tmp_path_factory.mktemp("grpo"), save_strategy="steps", save_steps=2).train()


def test_drafts_and_sleep_change_no_rollout(plain_run, tiny, tiny_draft, tmp_path):
    drafting = {"speculative_config": {"model": tiny_draft, "max_draft_len": 3, "suffix_drafts": False}}
    run = Run(tiny, tmp_path, engine_options=drafting, vllm_enable_sleep_mode=True).train()
    assert run.rollouts == plain_run.rollouts
    llm = run.trainer.llm
    assert (llm.weights_version, llm.is_sleeping()) == (STEPS, True)
    assert next(metric.value for metric in llm.get_metrics() if metric.name.endswith("num_accepted_tokens")) > 0


def test_a_resumed_run_has_the_same_rollouts(plain_run, tiny, tmp_path):
    run = Run(tiny, tmp_path).train(resume_from_checkpoint=f"{plain_run.trainer.args.output_dir}/checkpoint-2")
    assert run.rollouts == plain_run.rollouts[2:]


def test_a_lora_is_trained_in_one_process_on_truncated_draws(tiny, tmp_path):
    Run(tiny, tmp_path, lora=True, **TRUNCATED).train()


@pytest.mark.parametrize("lora", [False, True])
def test_through_a_server(tiny, tmp_path, lora):
    options = {"dtype": "float32", "logprobs_mode": "processed_logprobs", "enable_lora": lora}
    with LLM(tiny, **options) as llm, hosted(llm, api_key="secret", trainer_dir=tmp_path) as endpoint:
        address = f"http://trl:secret@127.0.0.1:{endpoint.port}"
        settings = {"vllm_mode": "server", "vllm_server_base_url": address, **(TRUNCATED if lora else {})}
        runs = [Run(tiny, tmp_path, lora=lora, **settings) for _ in range(2)]
        first, second = (run.train().rollouts for run in runs)
        assert first == second
        assert llm.weights_version == (0 if lora else 2 * STEPS)
    assert not list(tmp_path.glob(".policy-*"))


def test_a_small_server_is_not_flooded_and_an_updated_base_is_warned_of(tiny, tmp_path):
    options = {"dtype": "float32", "logprobs_mode": "processed_logprobs", "enable_lora": True, "max_batch_size": 2}
    with LLM(tiny, **options) as llm, hosted(llm, api_key="secret", trainer_dir=tmp_path, max_queue=2) as endpoint:
        llm.update_weights(tiny)
        address = f"http://trl:secret@127.0.0.1:{endpoint.port}"
        with pytest.warns(AutodeployWarning, match="restart the server"):
            trainer = Run(tiny, tmp_path, lora=True, vllm_mode="server", vllm_server_base_url=address).trainer
        completions = trainer.vllm_generation.generate([[1, 2, 3]] * 32, None, num_generations=4)[1]
        assert len(completions) == 32
        with pytest.raises(ValueError, match="rollouts cannot have images"):
            trainer.vllm_generation.generate([[1, 2, 3]], [[picture(0)]], num_generations=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_vllm": False}, "set use_vllm=True"),
        ({"generation_kwargs": {"seed": 1}}, "rollouts equal"),
        ({"generation_kwargs": {"n": 2}}, "wrong prompts"),
        ({"generation_kwargs": {"logprobs": 2}}, "best token's logprob"),
        ({"top_k": 8, "generation_kwargs": {"top_k": 0}}, "top_k must be positive"),
        ({"vllm_tensor_parallel_size": 2}, "vllm_mode='server'"),
        ({"vllm_mode": "server", "engine_options": {"seed": 1}}, "engine_options are for"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(tiny, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        Run(tiny, tmp_path, **settings)
