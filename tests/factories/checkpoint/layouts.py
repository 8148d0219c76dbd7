"""The ways in which checkpoints lie in their folders, and the comparison of an engine with transformers on one."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from autodeploy import LLM, SamplingParams
from tests.models import edit_config, tiny_model
from tests.tokenizer_kinds import KINDS, VOCAB_SIZE

PROMPT = "say no 世界"
MESSAGES = [{"role": "user", "content": "no é"}]
_MAX_TOKENS = 12


def _add_tensors(file, tensors):
    save_file(load_file(file) | tensors, file, metadata={"format": "pt"})


def _shards(folder, model):
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="150KB")
    return sorted(folder.glob("model-*"))


def shards_with_other_names(folder, model):
    index = folder / "model.safetensors.index.json"
    (folder / "parts").mkdir()
    for shard, name in zip(_shards(folder, model), ("mtp.safetensors", "parts/a.safetensors"), strict=False):
        shard.rename(folder / name)
        index.write_text(index.read_text().replace(shard.name, name))


def a_tensor_in_two_shards(folder, model):
    first, second, *_ = _shards(folder, model)
    _add_tensors(second, load_file(first))


def weights_named_in_the_config(folder, model):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    save_file({"stale": torch.ones(1)}, folder / "model.safetensors")
    edit_config(folder, transformers_weights="tuned.safetensors")


def pickled(folder, model):
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def a_value_head_and_an_mtp_layer(folder, model):
    extra = {name: torch.ones(2) for name in ("v_head.summary.weight", "model.layers.2.enorm.weight", "mtp.fc.weight")}
    _add_tensors(folder / "model.safetensors", extra)
    edit_config(folder, num_nextn_predict_layers=1)


def no_generation_config(folder, model):
    (folder / "generation_config.json").unlink()
    edit_config(folder, eos_token_id=model.generation_config.eos_token_id)


def several_chat_templates(folder, model):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/brief.jinja").write_text("{{ messages[0].content }}")


LAYOUTS = {
    "whole": lambda folder, model: None,
    "sharded": _shards,
    **{
        change.__name__: change
        for change in (
            *(shards_with_other_names, a_tensor_in_two_shards, weights_named_in_the_config, pickled),
            *(a_value_head_and_an_mtp_layer, no_generation_config, several_chat_templates),
        )
    },
}


def save_layout(folder, layout, kind):
    """A model that writes whole characters and, by the seventh token after `PROMPT`, an end token."""
    tokenizer = KINDS[kind]()
    model = tiny_model(vocab_size=VOCAB_SIZE, eos_token_id=2)
    is_text = [token < len(tokenizer) and "\ufffd" not in tokenizer.decode([token]) for token in range(VOCAB_SIZE)]
    model.lm_head.weight.data *= torch.tensor(is_text)[:, None]
    answer = model.generate(torch.tensor([tokenizer.encode(PROMPT)]), min_new_tokens=7, max_new_tokens=7)
    model.generation_config.eos_token_id = [2, int(answer[0, -1])]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    LAYOUTS[layout](folder, model)
    return folder


def _template_names(layout):
    return [None, "brief"] if layout == "several_chat_templates" else [None]


def from_transformers(name, layout):
    """The prompt's ids, the greedy ids, why they end and their text, for a prompt and for conversations."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ends = model.generation_config.eos_token_id
    prompts = [tokenizer.encode(PROMPT)]
    for template in _template_names(layout):
        prompts.append(tokenizer.apply_chat_template(MESSAGES, chat_template=template, return_dict=False))
    results = []
    for prompt in prompts:
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=_MAX_TOKENS, do_sample=False)[0].tolist()
        before, whole = (
            tokenizer.decode(tokens, skip_special_tokens=True)
            for tokens in (prompt, ids[:-1] if ids[-1] in ends else ids)
        )
        results.append([prompt, ids[len(prompt) :], "stop" if ids[-1] in ends else "length", whole[len(before) :]])
    assert results[0][2] == "stop"
    return results


def from_engine(name, layout):
    params = SamplingParams(max_tokens=_MAX_TOKENS)
    with LLM(name, dtype="float32") as llm:
        results = llm.generate(PROMPT, params)
        for template in _template_names(layout):
            results += llm.chat(MESSAGES, params, chat_template=template)
    outputs = [(result.prompt_token_ids, result.outputs[0]) for result in results]
    return [[prompt, out.token_ids, out.finish_reason, out.text] for prompt, out in outputs]


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
