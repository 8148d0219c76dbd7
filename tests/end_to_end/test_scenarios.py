"""What users of vLLM and of transformers do today."""

import pytest
import torch
import transformers

import autodeploy
from autodeploy import LLM, SamplingParams
from tests.end_to_end.architectures.tiny import tiny_of
from tests.factories.drafters.heads.made import FAVOURED, HEADS, favour
from tests.factories.drafters.heads.reference import load_model
from tests.llava import conversation, picture, save_llava
from tests.models import MEDIUM, SMALL, outcome, save_noisy_copy, save_tokenizer
from tests.tiers import thorough


@pytest.mark.parametrize(
    ("method", "kind", "size"),
    [
        ("eagle", "llama", 1),
        ("eagle3", "llama", 1),
        ("eagle3", "qwen3_moe", 2),
        thorough("eagle", "deepseek_v3", 2),
        ("eagle3", "llava", 2),
    ],
)
def test_scenario_b(tmp_path, method, kind, size):
    target, lengths = tmp_path / "target", {"max_position_embeddings": 2048, "num_hidden_layers": 8}
    if kind == "llava":
        save_llava(target, narrow=True, **lengths)
    else:
        model = tiny_of(kind, **lengths)
        model.lm_head.weight.data = favour(model.lm_head.weight.data, FAVOURED)
        model.save_pretrained(target)
        save_tokenizer(target)
    head = HEADS[method].save(tmp_path / "head")
    drafting = {"method": method, "model": str(head), "num_speculative_tokens": 3, "max_model_len": 2048}
    options = {"tensor_parallel_size": size, "max_model_len": 2048, "max_num_batched_tokens": 128}
    llm = LLM(
        model=str(target), trust_remote_code=True, speculative_config=drafting, enable_chunked_prefill=True, **options
    )
    conversations = [
        [{"role": "user", "content": f"Repeat {word} ten times. " * n}] for n, word in enumerate("abcdefgh", 1)
    ]
    conversations += [conversation("What is this?", picture(seed)) for seed in range(3) if kind == "llava"]
    assert llm.config.async_scheduling
    for params in (
        SamplingParams(temperature=0, max_tokens=30),
        SamplingParams(temperature=0.7, seed=1, max_tokens=30),
    ):
        results = llm.chat(conversations, params)
        assert list(map(outcome, results)) == list(
            map(outcome, LLM(target, max_model_len=2048).chat(conversations, params))
        )
        assert sum(result.metrics.accepted for result in results) > 0
    llm.shutdown()


def generate(model, ids, **arguments):
    """The tokens, and the number of the target's passes."""
    passes = []
    with model.register_forward_hook(lambda *_: passes.append(1)):
        out = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **{"do_sample": False, **arguments})
    return out, len(passes)


OURS = {"custom_generate": autodeploy.CUSTOM_GENERATE, "trust_remote_code": True}
RELAXED = {"assistant_asd_budget": 2.0, "assistant_asd_local_ratio": 0.25, "assistant_asd_max_mismatches": 2}


@pytest.fixture(autouse=True)
def module_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))


def test_scenario_e():
    model, draft = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (MEDIUM, SMALL)
    )
    message = [{"role": "user", "content": "Why is the sky blue?"}]
    ids = transformers.AutoTokenizer.from_pretrained(MEDIUM).apply_chat_template(
        message, add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]

    def run(**arguments):
        out, passes = generate(model, ids, assistant_model=draft, max_new_tokens=24, **arguments)
        return out.tolist(), (out.shape[1] - ids.shape[1]) / passes

    native, relaxed = run(), run(**OURS, **RELAXED)
    assert run(**OURS) == run(**OURS, assistant_asd_budget=0) == native
    assert run(**OURS, **RELAXED) == relaxed
    assert relaxed[1] >= native[1]


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    draft = transformers.AutoModelForCausalLM.from_pretrained(
        save_noisy_copy(tiny, tmp_path_factory.mktemp("rough"), 0.012)
    )
    draft.generation_config.update(
        num_assistant_tokens=4, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0
    )
    return load_model(tiny), draft


@pytest.mark.parametrize("budget", [0.5, 3.0])
def test_asd_in_transformers_keeps_to_its_budget_and_leaves_the_scores(pair, budget):
    torch.set_num_threads(1)
    (model, draft), ids = pair, torch.tensor([[5, 6, 7]])
    common = {"assistant_model": draft, "max_new_tokens": 60, "return_dict_in_generate": True, "output_scores": True}
    out, passes = generate(model, ids, assistant_asd_budget=budget, **OURS, **common)
    logits = model(out.sequences[:, :-1]).logits[0, 2:]
    assert budget / 3 < (logits.amax(1) - logits[range(60), out.sequences[0, 3:]]).sum() <= budget
    torch.testing.assert_close(torch.cat(out.scores), logits.float(), atol=1e-4, rtol=0)
    assert budget < 1 or passes < generate(model, ids, **common)[1]
    assert "_get_candidate_generator" not in vars(model)


def test_asd_in_transformers_with_prompt_lookup(pair):
    ids, lookup = torch.tensor([list(range(100))]), {"prompt_lookup_num_tokens": 3, "max_new_tokens": 20}
    loose = {"assistant_asd_budget": 1e3, "assistant_asd_local_ratio": 1e3}
    assert generate(pair[0], ids, **lookup, **OURS, **loose)[1] < generate(pair[0], ids, **lookup)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"do_sample": True}, "greedy"),
        ({"assistant_ensemble_weight": 0.5}, "assistant_ensemble_weight"),
        ({"assistant_model": None}, "needs drafts"),
        *(({name: -1}, name) for name in RELAXED),
        ({"assistant_asd_max_mismatches": 1.5}, "must be an integer"),
        ({"assistant_asd_budget": None}, "need assistant_asd_budget"),
    ],
)
def test_asd_in_transformers_refuses_what_it_cannot_mean(pair, arguments, message):
    with pytest.raises(ValueError, match=message):
        generate(pair[0], torch.tensor([[1]]), **{"assistant_model": pair[1], **OURS, **RELAXED, **arguments})
