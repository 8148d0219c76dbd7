"""Tiny random models, and helpers for comparing engines."""

import json
import random
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from autodeploy import LLM, DraftTargetDecodingConfig, SamplingParams

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"

TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def tiny_model(model_type="llama", **overrides):
    config = transformers.AutoConfig.for_model(model_type, **{**TINY, **overrides})
    return randomised(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def randomised(model):
    """Every parameter is random, biases and norm scales too, and wide enough that the output does not repeat."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_scale), 0.15, generator=generator)
    return model.eval()


def save_tiny(folder, model_type="llama", dtype=torch.float32, **overrides):
    tiny_model(model_type, **overrides).to(dtype).save_pretrained(folder)
    return folder


def save_tiny_for(tokenizer, folder):
    """A model with this tokenizer, and room for a long chat."""
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048, "eos_token_id": tokenizer.eos_token_id}
    tokenizer.save_pretrained(save_tiny(folder, **sizes))
    return folder


def save_tokenizer(folder, swap=(), merges=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    for a, b in swap:
        alphabet[a], alphabet[b] = alphabet[b], alphabet[a]
    tokens = [*alphabet, *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, list(merges)))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(folder)


def save_edited(source, folder, edit):
    """A copy of a model in which `edit` has changed the dict of tensors."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def edit_config(folder, **fields):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return folder


def save_noisy_copy(source, folder, scale=0.005):
    def add_noise(tensors):
        generator = torch.Generator().manual_seed(1)
        for name in sorted(tensors):
            tensors[name] = tensors[name] + scale * torch.randn(tensors[name].shape, generator=generator)

    return save_edited(source, folder, add_noise)


def speculative(target, draft, length=3, draft_options=None, **options):
    """Suffix drafts are off unless asked for, since they would hide a broken drafter."""
    fields = {"max_draft_len": length, "suffix_drafts": False, **(draft_options or {})}
    config = DraftTargetDecodingConfig(speculative_model=draft, **fields)
    return LLM(target, speculative_config=config, **options)


def random_prompts(count, shortest=1, longest=40, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(256) for _ in range(rng.randint(shortest, longest))] for _ in range(count)]


def outcome(result):
    """All that speculation must leave unchanged. Logprobs compare as exact floats."""
    out = result.outputs[0]
    return out.token_ids, out.text, out.logprobs, out.cumulative_logprob, out.finish_reason, out.stop_reason


def solo(llm, prompts, params):
    each = params if isinstance(params, list) else [params] * len(prompts)
    return [outcome(llm.generate(prompt, settings)[0]) for prompt, settings in zip(prompts, each, strict=True)]


def engine_logprobs(llm, prompt, steps):
    """The generated ids, and the log-probabilities of the whole vocabulary at each of them."""
    params = SamplingParams(max_tokens=steps, ignore_eos=True, logprobs=-1, detokenize=False)
    out = llm.generate(prompt, params)[0].outputs[0]
    return out.token_ids, torch.tensor([[row[token].logprob for token in range(len(row))] for row in out.logprobs])


@torch.no_grad()
def eager_logits(model, prompt, generated):
    """What transformers gives at each generated token, from one uncached pass."""
    return model(torch.tensor([prompt + generated[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :].float()


def assert_matches_transformers(llm, model, tolerance=1e-4):
    [prompt] = random_prompts(1, 21, 21)
    ids, logprobs = engine_logprobs(llm, prompt, 12)
    expected = eager_logits(model, prompt, ids).log_softmax(1)
    torch.testing.assert_close(logprobs, expected, atol=tolerance, rtol=0)
    assert ids == expected.argmax(1).tolist()


def bytes_held(kv_cache):
    return sum(group.pool.num_held * group.spec.page_bytes(kv_cache.page_size) for group in kv_cache.groups)


def as_tensors(arrays):
    """A step's outputs as its graph returns them."""
    if isinstance(arrays, tuple):
        return tuple(map(as_tensors, arrays))
    return None if arrays is None else torch.from_numpy(arrays)


def engine_of(llm):
    return llm.engine_client.engine


def assert_all_pages_free(llm):
    llm.engine_client.wait_until_idle()
    kv_cache = engine_of(llm).kv_cache
    kv_cache.check_integrity()
    assert kv_cache.usage == 0


def check_cache_after_every_step(llm):
    """A failed check fails the requests that are running."""
    engine = engine_of(llm)
    real = engine.step

    def step():
        updates = real()
        try:
            engine.kv_cache.check_integrity()
        except AssertionError as error:
            for update in updates:
                update.error = error
            updates += engine.abort_all(error)
        return updates

    engine.step = step
