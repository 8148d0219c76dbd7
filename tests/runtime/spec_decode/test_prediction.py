"""A request's prediction is a source of suffix drafts, and nothing else."""

import dataclasses
import shutil

import pytest
import transformers

from autodeploy import LLM, NGramDecodingConfig, SamplingParams
from autodeploy.cli.main import main
from autodeploy.core.sampling import MAX_PREDICTION_LENGTH
from autodeploy.runtime.client import EngineClient
from benchmarks.lib.served import events
from tests.models import engine_of, outcome, speculative
from tests.serve.hosting import CHAT, COMPLETE, MESSAGES, hosted

PROMPT = "Say it"
# Only the first 94 tokens are whole characters, and so survive the way through text. The answer seldom repeats itself.
FIELDS = {"max_tokens": 80, "temperature": 2, "seed": 1, "logit_bias": dict.fromkeys(range(94, 256), -100)}
PARAMS = SamplingParams(logprobs=1, trace=True, **FIELDS)


def predicted(text, **fields):
    return dataclasses.replace(PARAMS, prediction=text, **fields)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, speculative_config=NGramDecodingConfig(max_draft_len=7, is_public_pool=False)) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(plain):
    return plain.generate(PROMPT, PARAMS)[0]


@pytest.fixture(scope="module")
def answer(expected):
    return expected.outputs[0].text


def test_it_drafts_from_the_first_token_on(llm, expected, answer):
    unaided, result = llm.generate([PROMPT] * 2, [PARAMS, predicted(answer)])
    assert outcome(unaided) == outcome(result) == outcome(expected)
    assert result.trace[0].tokens == expected.outputs[0].token_ids[:8]
    assert (unaided.metrics.steps > 70, result.metrics.steps) == (True, 11)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text[:30] + "é" * 3 + text[36:],
        lambda text: text[:30] + "é" * 20 + text[30:],
        lambda text: text[:30] + text[33:],
        lambda text: text[3:],
        lambda text: "é" * 20 + text,
        lambda text: text[40:] + text[:40],
    ],
    ids=["replaced", "inserted", "deleted", "without its start", "after a preamble", "reordered"],
)
def test_it_finds_its_way_back_after_an_edit(llm, expected, answer, edit):
    [result] = llm.generate(PROMPT, predicted(edit(answer)))
    assert outcome(result) == outcome(expected)
    assert result.metrics.steps <= 21


@pytest.mark.parametrize("text", ["", "Nothing like it at all. " * 5])
def test_a_useless_one_changes_nothing(llm, expected, text):
    assert outcome(llm.generate(PROMPT, predicted(text))[0]) == outcome(expected)


def test_every_sample_drafts_from_it(llm, plain):
    [greedy] = plain.generate(PROMPT, predicted(None, temperature=0))[0].outputs
    [result] = llm.generate(PROMPT, predicted(greedy.text, temperature=1e-6, n=2))
    assert [output.token_ids for output in result.outputs] == [greedy.token_ids] * 2
    assert result.metrics.accepted > 2 * 55


@pytest.mark.parametrize("has_drafter", [False, True])
def test_the_planner_takes_its_drafts(tiny, tiny_draft, expected, answer, has_drafter):
    llm = LLM(tiny, speculative_config={"model": tiny_draft} if has_drafter else "auto")
    [result] = llm.generate(PROMPT, predicted(answer))
    assert outcome(result) == outcome(expected)
    assert result.metrics.steps < 20


def test_it_never_reaches_the_pool(tiny, answer):
    llm = LLM(tiny, speculative_config=NGramDecodingConfig(max_draft_len=7, is_public_pool=True))
    llm.generate(PROMPT, predicted(answer, max_tokens=20))
    [after] = llm.generate(PROMPT, PARAMS)
    # The pool has the 20 tokens that were answered, and not the 60 that were only predicted.
    assert 10 < after.metrics.accepted < 25
    assert not engine_of(llm).spec_decode._suffixes._indexes


def test_a_token_that_the_model_lacks_is_never_drafted(tiny, expected, answer, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(shutil.copytree(tiny, tmp_path, dirs_exist_ok=True))
    tokenizer.add_tokens(["<beyond>"])
    tokenizer.save_pretrained(tmp_path)
    llm = LLM(tmp_path, speculative_config=NGramDecodingConfig(max_draft_len=7))
    [result] = llm.generate(PROMPT, predicted(f"{answer[:4]}<beyond>{answer[4:]}"))
    assert outcome(result) == outcome(expected)
    assert result.trace[0].tokens[:4] == expected.outputs[0].token_ids[:4]
    assert max(token for entry in result.trace for token in entry.tokens) < 256


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prediction": [1, 2]}, "must be a string; got list"),
        ({"prediction": "a" * (MAX_PREDICTION_LENGTH + 1)}, "262,145 characters, and the limit is 262,144"),
        ({"prediction": "a\ud800"}, "not valid Unicode at character 1"),
        ({"prediction": "a", "speculate": False}, "speculate=False"),
        ({"prediction": "a", "asd_budget": 1}, "under asd_budget it would"),
    ],
)
def test_a_bad_one_is_refused(fields, message):
    with pytest.raises(ValueError, match=f"^prediction .*{message}"):
        SamplingParams(**fields)


def test_an_engine_that_cannot_use_it_says_so(tiny, tiny_draft, plain, llm):
    for engine, text, message in (
        (plain, "a", "needs suffix drafts"),
        (speculative(tiny, tiny_draft), "a", "needs suffix drafts"),
        (LLM(tiny, speculative_config="auto", skip_tokenizer_init=True), "a", "has no tokenizer"),
        (llm, "a" * 129, "129 tokens, and the limit is max_seq_len, 128"),
    ):
        with pytest.raises(ValueError, match=message):
            engine.generate([1, 2], SamplingParams(prediction=text))


def test_the_bench_command_leaves_it_out_of_the_plain_side(tiny):
    flags = ["--draft=auto", "--prompt=a", "--max-tokens=4", '--sampling-params={"prediction": "abc"}']
    assert main(["bench", str(tiny), *flags]) == 0


@pytest.fixture(scope="module")
def server(llm):
    with hosted(llm) as endpoint:
        yield endpoint


def test_the_server_takes_openais_field(server):
    body = FIELDS | {"messages": MESSAGES}
    _, unaided = server.ask(CHAT, body)
    text = unaided["choices"][0]["message"]["content"]
    parts = [{"type": "text", "text": part} for part in (text[:9], text[9:])]
    for content in (text, parts):
        status, given = server.ask(CHAT, body | {"prediction": {"type": "content", "content": content}})
        assert (status, given["choices"]) == (200, unaided["choices"])
        counts = {"accepted_prediction_tokens": 69, "rejected_prediction_tokens": 0}
        assert given["usage"]["completion_tokens_details"] == counts
    body |= {"prediction": {"type": "content", "content": text[:20] + "é" * 9}}
    with server.sent(CHAT, body | {"stream": True, "stream_options": {"include_usage": True}}) as connection:
        counts = list(events(connection.getresponse()))[-1]["usage"]["completion_tokens_details"]
    assert (15 < counts["accepted_prediction_tokens"] < 25, counts["rejected_prediction_tokens"] > 0) == (True, True)


@pytest.mark.parametrize(
    ("prediction", "prompts", "message"),
    [
        ("a", 1, "valid dictionary"),
        ({"type": "file", "content": "a"}, 1, "'content'"),
        ({"type": "content"}, 1, "required"),
        ({"type": "content", "content": [{"type": "image_url", "text": "a"}]}, 1, "'text'"),
        ({"type": "content", "content": [{}] * 10_001}, 1, "10,000 parts"),
        ({"type": "content", "content": "a" * 2**20}, 1, "the limit is 262,144"),
        ({"type": "content", "content": "a" * 129}, 1, "max_seq_len"),
        ({"type": "content", "content": "a" * 2**11}, 200, "characters in all prompts"),
    ],
)
def test_the_server_refuses_a_bad_one_by_name(server, prediction, prompts, message):
    status, body = server.ask(COMPLETE, {"prompt": ["x"] * prompts, "prediction": prediction})
    assert (status, body["error"]["param"]) == (400, "prediction")
    assert message in body["error"]["message"]


def test_a_rank_without_an_engine_takes_a_prediction_as_rank_0_does(llm):
    """Under torchrun every rank checks the request, and then waits for the answer of rank 0."""
    follower = EngineClient(None, llm.engine_client.input_processor)
    [sequence] = follower.prepare(follower.encoder.encode(PROMPT), predicted("text"), streaming=False).sequences
    assert sequence.request.prediction
