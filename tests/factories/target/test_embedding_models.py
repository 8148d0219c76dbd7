"""An embedding model is refused as such, and a causal model that resembles one is not."""

import json

import pytest
import transformers

from autodeploy.factories.target.models import open_model
from tests.factories.checkpoint.gguf.edits import rewritten
from tests.models import TINY, edit_config, save_tiny, tiny_model


def with_stages(folder, *kinds):
    stages = [{"type": f"sentence_transformers.models.{kind}"} for kind in kinds]
    (folder / "modules.json").write_text(json.dumps(stages))
    return folder


def bare(folder, *, is_tied):
    tiny_model(tie_word_embeddings=is_tied).model.save_pretrained(folder)
    return folder


def encoder(folder, model_type):
    config = transformers.AutoConfig.for_model(model_type, **TINY | {"pad_token_id": 1})
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def like_qwen3_embedding(folder):
    causal = edit_config(bare(folder, is_tied=True), architectures=["LlamaForCausalLM"])
    return with_stages(causal, "Transformer", "Pooling", "Normalize")


EMBEDDING = {
    "bert": lambda folder: encoder(folder, "bert"),
    "no causal class": lambda folder: encoder(folder, "mpnet"),
    "no output layer": lambda folder: bare(folder, is_tied=False),
    "pooled": lambda folder: with_stages(bare(folder, is_tied=True), "Transformer", "Pooling"),
    "pooled under a causal name": like_qwen3_embedding,
    "gguf": lambda folder: rewritten(folder, {"llama.pooling_type": 3}),
}
CAUSAL = {
    "saved without its tied head": lambda folder: bare(folder, is_tied=True),
    "pooled, with an output layer": lambda folder: with_stages(save_tiny(folder), "Transformer", "Pooling"),
    "a reranker": lambda folder: with_stages(save_tiny(folder, tie_word_embeddings=True), "Transformer", "LogitScore"),
}


@pytest.mark.parametrize("kind", EMBEDDING)
def test_an_embedding_model_is_refused_as_such(tmp_path, kind):
    with pytest.raises(ValueError, match=r"is an embedding model .* only generates text"):
        _ = open_model(EMBEDDING[kind](tmp_path)).weights


@pytest.mark.parametrize("kind", CAUSAL)
def test_a_causal_model_loads(tmp_path, kind):
    assert open_model(CAUSAL[kind](tmp_path)).weights.report().sources


def test_the_refusals_advice_loads_a_model_that_does_both(tmp_path):
    with pytest.raises(ValueError, match="hf_overrides") as refusal:
        open_model(like_qwen3_embedding(tmp_path))
    overrides = json.loads(str(refusal.value).partition("hf_overrides=")[2])
    assert open_model(tmp_path, hf_overrides=overrides).weights.report().sources
