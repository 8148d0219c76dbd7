"""Tensor parallelism, in real processes on the loopback interface. Run as a module, this is one rank under torchrun."""

import datetime
import gc
import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from autodeploy import LLM, RankError, SamplingParams
from autodeploy.compiler.models import compile_model
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.transforms import Context, emit, outputs
from tests.end_to_end.architectures.tiny import tiny_of
from tests.end_to_end.architectures.trial import TREE
from tests.models import SMALL, engine_of, outcome, random_prompts, save_edited, solo, speculative
from tests.paths import TEST_DATA
from tests.tiers import thorough
from tests.train.runs import torchrun

PROMPTS = random_prompts(4)
PARAMS = [
    SamplingParams(max_tokens=16, logprobs=2, temperature=0.8 * (n % 2), seed=n, ignore_eos=True) for n in range(4)
]


def other_ranks():
    alive = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [process for process in alive if "autodeploy.compiler.rank_main" in process.cmdline()]


@pytest.mark.parametrize(
    ("model_type", "size", "overrides"),
    [
        (
            "qwen3",
            3,
            {"hidden_size": 96, "num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True},
        ),
        ("gpt_oss", 2, {"intermediate_size": 40}),
        thorough("falcon", 2, {}),  # It has one key head.
    ],
)
def test_any_number_of_ranks_gives_the_bits_of_one(tmp_path, model_type, size, overrides):
    tiny_of(model_type, **overrides).save_pretrained(tmp_path)
    with speculative(tmp_path, tmp_path, 3, TREE, world_size=size, max_num_tokens=19) as llm:
        results = llm.generate(PROMPTS, PARAMS)
        assert len(other_ranks()) == size - 1
    assert not other_ranks()
    assert list(map(outcome, results)) == solo(LLM(tmp_path), PROMPTS, PARAMS)
    assert sum(result.metrics.accepted for result in results) > 20


def test_uneven_heads_and_a_trained_head():
    drafting = {"model": TEST_DATA / "smollm2-135m-eagle3", "max_draft_len": 3}
    chat, params = [{"role": "user", "content": "Why is the sky blue?"}], SamplingParams(max_tokens=24, logprobs=2)
    with LLM(SMALL, tensor_parallel_size=2, speculative_config=drafting) as llm, LLM(SMALL) as alone:
        [result] = llm.chat(chat, params)
        assert outcome(result) == outcome(alone.chat(chat, params)[0])
    assert result.metrics.accepted > 3


def test_each_rank_holds_half(tmp_path):
    tiny_of("llama", intermediate_size=128, tie_word_embeddings=True).save_pretrained(tmp_path)
    target, sizes = CausalLMFactory(tmp_path), []
    for ranks in (None, *(SimpleNamespace(rank=rank, size=2, exchange=lambda value: [value]) for rank in range(2))):
        module, _ = compile_model(target, Context(target.weights, ranks=ranks, on_meta=True), "target")
        sizes.append(sum(buffer.nbytes for buffer in module.buffers()))
    assert all(0.5 <= size / sizes[0] < 0.6 for size in sizes[1:])


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_gives_an_error(tiny, monkeypatch, harm):
    with LLM(tiny, world_size=2) as llm:
        real, steps = engine_of(llm).runner.local.run, []
        monkeypatch.setattr(
            "autodeploy.runtime.distributed.group.STEP_TIMEOUT",
            datetime.timedelta(seconds=3 if harm == signal.SIGSTOP else 3000),
        )

        def step(*inputs):
            steps.append(1)
            if len(steps) == 3:
                other_ranks()[0].send_signal(harm)
            return real(*inputs)

        engine_of(llm).runner.local.run = step
        for _ in range(2):
            with pytest.raises(RankError, match="lost another rank"):
                llm.generate(PROMPTS, PARAMS)
    assert not other_ranks()


def test_pings_go_on_after_the_targets_pass(tiny):
    with LLM(tiny, world_size=2) as llm:
        runner, pinged = engine_of(llm).runner, threading.Event()
        real_step, real_send = runner.local.run, runner._ranks.send
        runner._ranks.send = lambda message: (real_send(message), pinged.set())

        def slow_step(*inputs):
            outputs = real_step(*inputs)
            pinged.clear()
            assert pinged.wait(60)
            return outputs

        runner.local.run = slow_step
        assert len(llm.generate(PROMPTS[0], SamplingParams(max_tokens=2))[0].outputs[0].token_ids) == 2


def test_ranks_end_with_their_engine_and_with_their_process(tiny):
    llm = LLM(tiny, world_size=2)
    del llm
    gc.collect()
    assert not other_ranks()
    program = f"import autodeploy, os; llm = autodeploy.LLM({str(tiny)!r}, world_size=2); os._exit(0)"
    # The other rank holds the same pipe, so this returns only once that has gone too.
    subprocess.run([sys.executable, "-c", program], capture_output=True, check=True, timeout=200)


def fail_on_rank_one(module, context):
    if context.rank == 1:
        os._exit(3)


def test_a_start_that_fails_leaves_nothing_behind(tiny):
    with pytest.raises(RankError):
        LLM(tiny, world_size=2, transforms={"fail": fail_on_rank_one})
    with pytest.raises(ValueError, match="must be importable"):
        LLM(tiny, world_size=2, transforms={"local": lambda module, context: 0})
    assert not other_ranks()


def nudge(module, context):
    """Rank 1 sees the last token of each tie as the better."""
    output, logits = module.graph.output_node(), outputs(module)["logits"]
    ramp = emit(
        output, torch.ops.aten.linspace.default, 0, 1e-3 * context.rank, 256, val=torch.empty(256, device="meta")
    )
    output.replace_input_with(logits, emit(output, torch.ops.aten.add.Tensor, logits, ramp))
    return 1


def one_rank(folder):
    rank, expected = int(os.environ["RANK"]), solo(LLM(folder), PROMPTS, PARAMS)
    assert max(expected[0][0]) < 128
    with speculative(folder, folder, 3, TREE, world_size=2, transforms={"nudge": nudge}) as llm:
        assert not other_ranks()
        assert list(map(outcome, llm.generate(PROMPTS, PARAMS))) == expected
        if rank:
            with pytest.raises(ValueError, match="other input than rank 0"):
                llm.generate([1])
            with pytest.raises(RuntimeError, match="only rank 0"):
                llm.generate_async([1])
        else:
            llm.generate([2], PARAMS[0])
            assert outcome(llm.generate_async(PROMPTS[0], PARAMS[0]).result()) == expected[0]
    with pytest.raises(ValueError, match="These sizes work: 1, 2"):
        LLM(folder, world_size=3)
    print(f"rank {rank} agrees")


def test_under_torchrun_ranks_commit_the_same_tokens_although_one_breaks_ties_otherwise(tiny, tmp_path):
    save_edited(tiny, tmp_path, lambda tensors: tensors["lm_head.weight"][128:].copy_(tensors["lm_head.weight"][:128]))
    assert torchrun("-m", __name__, tmp_path).stdout.count("agrees") == 2


if __name__ == "__main__":
    one_rank(sys.argv[1])
