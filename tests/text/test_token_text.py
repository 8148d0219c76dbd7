"""Answers, logprobs, offsets and grammars agree on what tokens spell, with each kind of tokenizer."""

import json
import random

import pytest

from autodeploy import LLM, SamplingParams
from autodeploy.runtime.output.detokenizer import Detokenizer
from autodeploy.serve.offsets import TextOffsets
from autodeploy.text.token_text import TokenText
from tests.models import save_tiny
from tests.serve.hosting import COMPLETE, hosted
from tests.tokenizer_kinds import KINDS, VOCAB_SIZE


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    tokenizer = KINDS[request.param]()
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


@pytest.fixture(scope="module")
def llm(tokenizer, tmp_path_factory):
    with LLM(save_tiny(tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE), tokenizer=tokenizer) as engine:
        yield engine


def token_for(tokenizer, text):
    [token] = {tokenizer.get_vocab().get(text.replace(" ", space)) for space in "▁Ġ"} - {None}
    return token


def test_any_split_of_a_text_into_prompt_and_answer(tokenizer):
    token_text = TokenText(tokenizer)
    for rng in map(random.Random, range(300)):
        words = rng.choices(["say", " no", "no", " ", "  ", "世界", " €", "é", "\n"], k=rng.randint(1, 14))
        ids = tokenizer.encode("".join(words))
        cuts = [at for at in range(1, len(ids) + 1) if "\ufffd" not in tokenizer.decode(ids[:at])]
        prompt = ids[: rng.choice(cuts)]
        answer = ids[len(prompt) :]
        before, whole = (tokenizer.decode(tokens, skip_special_tokens=True) for tokens in (prompt, ids))

        detokenizer = Detokenizer(token_text, prompt, skip_special_tokens=True)
        text = "".join(map(detokenizer.add, answer)) + detokenizer.flush()
        assert before + text == whole
        if len(prompt) > 1:  # The first space of a whole text is the tokenizer's own.
            spelled = list(map(token_text.bytes_of, answer))
            assert b"".join(spelled).decode() == text
            offsets = TextOffsets(token_text, prompt, 0, skip_special_tokens=True)
            starts = [len(b"".join(spelled[:at]).decode(errors="ignore")) for at in range(len(answer))]
            assert list(map(offsets.add, answer)) == starts


def test_logprobs_keep_a_tokens_space(llm, tokenizer):
    [ranked] = llm.generate("say", SamplingParams(max_tokens=1, logprobs=-1))[0].outputs[0].logprobs
    texts = [" no", "no", " ", "</s>", "<think>"]
    assert [ranked[token_for(tokenizer, text)].decoded_token for text in texts] == texts
    assert ranked[VOCAB_SIZE - 1].decoded_token == ""


def test_the_servers_table_of_logprobs(llm, tokenizer):
    bias = {token_for(tokenizer, " no"): 100}
    body = {"prompt": "say no", "max_tokens": 2, "logprobs": VOCAB_SIZE, "echo": True, "logit_bias": bias}
    with hosted(llm, max_logprobs=VOCAB_SIZE) as server:
        [choice] = server.ask(COMPLETE, body)[1]["choices"]
    table = choice["logprobs"]
    assert choice["text"] == "say no no no"
    assert (table["tokens"][-3:], table["text_offset"][:2], table["text_offset"][-3:]) == (
        [" no"] * 3,
        [0, 0],
        [3, 6, 9],
    )
    [ranked] = llm.generate("say no", SamplingParams(max_tokens=1, logprobs=-1))[0].outputs[0].logprobs
    for letter in "asyno":  # With byte fallback, two tokens spell each.
        alike = [entry.logprob for entry in ranked.values() if entry.decoded_token == letter]
        assert table["top_logprobs"][-2][letter] == max(alike)


@pytest.mark.parametrize("text", ["no say  no", " no世界", "<think>no</think> €"])
def test_a_grammar_spells_its_text(llm, text):
    assert llm.generate("say", SamplingParams(regex=text))[0].outputs[0].text == text


def test_a_grammar_never_takes_a_special_token_for_its_text(llm, tokenizer):
    if "<" in tokenizer.decode(tokenizer.encode("a<")[1:], skip_special_tokens=True):
        out = llm.generate("say", SamplingParams(json_schema={"const": "</s><s>"}))[0].outputs[0]
        assert json.loads(out.text) == "</s><s>"
    else:
        with pytest.raises(ValueError, match="json_schema or regex"):
            llm.generate("say", SamplingParams(regex="</s>"))
