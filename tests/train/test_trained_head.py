"""The head in tests/data, which `autodeploy train` made for SmolLM2-135M-Instruct."""

import pytest
import torch
from safetensors.torch import load_file

from autodeploy import LLM, AutodeployWarning, Eagle3DecodingConfig, KvCacheConfig, SamplingParams
from autodeploy.cli.rates import rates_of
from autodeploy.train.config import TrainConfig
from autodeploy.train.data.shards import Sample, ShardWriter, read_entries
from autodeploy.train.scoring import Scorer
from autodeploy.train.student import Student
from autodeploy.train.target.teacher import Teacher
from tests.end_to_end.test_real_models import QUESTIONS
from tests.models import SMALL, outcome
from tests.paths import TEST_DATA

HEAD = TEST_DATA / "smollm2-135m-eagle3"


def encoded(llm, questions):
    conversations = [[{"role": "user", "content": question}] for question in questions]
    texts = llm.tokenizer.apply_chat_template(conversations, tokenize=False, add_generation_prompt=True)
    return [llm.tokenizer.encode(text) for text in texts]


@pytest.fixture(scope="module")
def llm():
    drafting = Eagle3DecodingConfig(
        max_draft_len=3, speculative_model=HEAD, eagle3_one_model=False, eagle3_layers_to_capture=None
    )
    options = {"disable_overlap_scheduler": True, "max_num_tokens": 64, "world_size": 1}
    with pytest.warns(AutodeployWarning, match="runtime"):
        cache = KvCacheConfig(free_gpu_memory_fraction=0.01)
        return LLM(model=SMALL, runtime="trtllm", kv_cache_config=cache, speculative_config=drafting, **options)


def test_scenario_a2(llm):
    params = SamplingParams(max_tokens=128, top_k=None, temperature=0.0, seed=42)
    for prompt in encoded(llm, ["How do aeroplanes stay in the air?", "Why do leaves change colour in autumn?"]):
        drafted = accepted = 0
        for result in llm.generate_async(prompt, params, streaming=True):
            drafted, accepted = drafted + 3, accepted + len(result.outputs[0].token_ids_diff) - 1
        assert accepted / drafted > 0.1
        assert outcome(result) == outcome(llm.generate(prompt, SamplingParams(max_tokens=128, speculate=False))[0])


def test_the_engine_accepts_what_the_trainer_counts(llm, tmp_path):
    prompts, teacher = encoded(llm, QUESTIONS), Teacher(SMALL, TrainConfig())
    recorder, writer = teacher.recorder(), ShardWriter(tmp_path)
    recordings = [recorder.start(prompt, teacher.stop_ids, max_tokens=96) for prompt in prompts]
    for number, (prompt, recording) in enumerate(zip(prompts, recordings, strict=True)):
        features, finals = recording.states().split([3 * 576, 576], dim=1)
        tokens = torch.tensor(recording.sequence.tokens[:-1], dtype=torch.int32)
        writer.add(number, Sample(tokens, features.bfloat16(), finals.half()), len(prompt), held_out=True)
    writer.flush()
    student, stored = Student(teacher, 1.0), load_file(HEAD / "model.safetensors")
    student.token_ids.copy_(stored["t2d"].nonzero()[:, 0])
    student.load_lm_head()
    for name, tensor in student.trained.items():
        tensor.detach().copy_(stored[name.removeprefix("model.").replace("layers.0.", "midlayer.")])
    chains, accepted = Scorer(student, read_entries(tmp_path), 3).counts()

    results = llm.generate(prompts, SamplingParams(max_tokens=96))
    assert [result.prompt_token_ids + result.outputs[0].token_ids for result in results] == [
        recording.sequence.tokens for recording in recordings
    ]
    rates = rates_of(results)
    assert rates.acceptance_per_position == pytest.approx((accepted / chains).tolist(), abs=0.02)
    assert rates.tokens_per_step > 1.6


def test_the_wrong_layers_draw_the_warning():
    drafting = Eagle3DecodingConfig(max_draft_len=1, speculative_model=HEAD, eagle3_layers_to_capture={0, 1, 2})
    with LLM(SMALL, speculative_config=drafting) as llm, pytest.warns(AutodeployWarning, match="probably mismatched"):
        llm.generate(encoded(llm, QUESTIONS[:6]), SamplingParams(max_tokens=48))
