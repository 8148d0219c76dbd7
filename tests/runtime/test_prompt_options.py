import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from autodeploy import LLM, SamplingParams
from autodeploy.text.prompts import PromptEncoder

SHORT = SamplingParams(max_tokens=1)
QUESTION = [{"role": "user", "content": "hi"}]


def test_a_salt_divides_the_prefix_cache_and_the_suffix_pool(tiny, tiny_draft):
    drafting = {"model": tiny_draft, "max_draft_len": 1, "suffix_drafts": {"max_draft_len": 8}}
    with LLM(tiny, speculative_config=drafting) as llm:
        prompts = [{"prompt_token_ids": range(40), "cache_salt": salt} for salt in ("a", "a", "b", None, None, "c")]
        results = [llm.generate(prompt, SamplingParams(max_tokens=20, trace=True))[0] for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == [0, 32, 0, 0, 32, 0]
    assert [result.trace == results[0].trace for result in results] == [True, True, True, True, False, True]
    assert all(result.outputs == results[0].outputs for result in results)


@pytest.mark.parametrize("salt", ["", 3, "a" * 1025], ids=["empty", "number", "long"])
def test_a_bad_salt_is_refused(plain, salt):
    with pytest.raises(ValueError, match=r"^cache_salt must be"):
        plain.generate({"prompt": "a", "cache_salt": salt})


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, 5),
        ({"truncate_prompt_tokens": -1}, 127),
        ({"truncation": True, "max_length": 7}, 7),
        ({"truncation": True}, 127),
    ],
)
def test_truncation_keeps_the_end(plain, options, kept):
    text = " ".join(map(str, range(100)))
    ids = plain.tokenizer.encode(text)
    results = plain.generate([text, ids, "x" * 10**7 + text], SHORT, tokenization_kwargs=options)
    assert [result.prompt_token_ids for result in results] == [ids[-kept:]] * 3
    assert results[0].prompt == text[-kept:]
    [result] = plain.chat([{"role": "user", "content": "x" * 10**6 + text}], SHORT, tokenization_kwargs=options)
    assert result.prompt == f"{text}>"[-kept:]


def test_truncation_tokenises_only_a_bounded_end():
    class Sparse:
        """One token for a text of any length."""

        def encode(self, text, **_):
            assert len(text) <= 2**18
            return [1]

    with pytest.raises(ValueError, match="too long: it has 10000000 characters"):
        PromptEncoder(Sparse(), 256, 128).encode("x" * 10**7, truncate_prompt_tokens=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"truncate_prompt_tokens": count}, "truncate_prompt_tokens must be") for count in (0, -2, 129, 1.5)),
        ({"add_special_tokens": "no"}, "add_special_tokens must be"),
        ({"max_length": 3}, "needs truncation=True"),
        ({"truncation_side": "right"}, "truncation_side must be"),
        ({"padding": True}, "has no argument 'padding'"),
    ],
)
def test_a_bad_tokenization_option_is_named(plain, options, message):
    with pytest.raises(ValueError, match=message):
        plain.generate("a", tokenization_kwargs=options)


def test_special_tokens_are_added_to_text_but_not_to_a_chat(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="first $A", special_tokens=[("first", 7)])
    encoder = PromptEncoder(tokenizer, 256, 128)
    assert encoder.encode("hi").token_ids == [7, *encoder.encode("hi", add_special_tokens=False).token_ids]
    bare = encoder.encode_chat(QUESTION).token_ids
    assert encoder.encode_chat(QUESTION, add_special_tokens=True).token_ids == [7, *bare]
