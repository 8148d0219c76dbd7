"""The trainer, `inspect` and ONNX export on a quantised target."""

import pytest
import torch

from autodeploy import LLM, SamplingParams
from autodeploy.cli.main import main
from autodeploy.factories.target.models import open_model
from autodeploy.train import Eagle3TargetModel
from tests.export.test_export import prefill, run
from tests.factories.checkpoint.quantized import checks
from tests.factories.checkpoint.quantized.originals import DATA, gguf_original
from tests.models import eager_logits, random_prompts

FILE = DATA / "gguf" / "gemma3.gguf"


@pytest.fixture(scope="module")
def dequantized():
    return checks.with_weights(gguf_original("gemma3"), open_model(FILE).weights)


def test_inspect_shows_the_stored_format(capsys):
    assert main(["inspect", str(FILE), "--after", "pack_weights"]) == 0
    assert "uint8,zero=128,scale=float16" in capsys.readouterr().out


def test_an_export_holds_the_dequantised_weights(dequantized, tmp_path, caplog):
    assert main(["export", str(FILE), "--output", str(tmp_path)]) == 0
    assert "are dequantised" in caplog.text
    assert (tmp_path / "tokenizer.json").is_file()
    path, [prompt] = tmp_path / "target.onnx", random_prompts(1, 9, 9)
    inputs = {"tokens": [5], "positions": [9], "past_positions": range(9), "logit_rows": [0], "mask": [[True] * 10]}
    logits = torch.from_numpy(run(path, prefill(path, prompt), **inputs)["logits"])
    torch.testing.assert_close(logits, eager_logits(dequantized, [*prompt, 5], [0]), atol=1e-4, rtol=0)


def test_the_trainers_back_ends_read_it_or_say_why_not(dequantized):
    ids = torch.tensor(random_prompts(1, 12, 12))
    expected = dequantized(ids).logits[:, 1:]
    for backend, share in (("graph", 1e-4), ("engine", 0.1)):
        target = Eagle3TargetModel.from_pretrained(str(FILE), torch_dtype=torch.float32, device="cpu", backend=backend)
        target.set_aux_hidden_states_layers([0, 2, 4])
        data = target.generate_eagle3_data(input_ids=ids, attention_mask=ids >= 0, loss_mask=ids >= 0)
        assert (data.target[:, :-1] - expected).std() < share * expected.std()
    with pytest.raises(ValueError, match="backend='hf' loads through transformers"):
        Eagle3TargetModel.from_pretrained(str(FILE), backend="hf").set_aux_hidden_states_layers([0, 2, 4])


def test_a_head_trained_on_it_drafts_for_it(tmp_path):
    prompts, head = tmp_path / "prompts.txt", tmp_path / "head"
    prompts.write_text("".join(f"Question {number}\n" for number in range(60)))
    short = ["--max-data-tokens", "1500", "--max-answer-tokens", "24", "--epochs", "40", "--max-seq-len", "64"]
    short += ["--layers", "0", "2", "4"]
    assert main(["train", str(FILE), "--output", str(head), "--prompts", str(prompts), *short]) == 0
    with LLM(FILE, speculative_config={"model": head, "max_draft_len": 2, "suffix_drafts": False}) as llm:
        chats = [[{"role": "user", "content": f"Question {number}"}] for number in range(8)]
        drafted, plain = (llm.chat(chats, SamplingParams(max_tokens=24, speculate=on)) for on in (True, False))
    assert [result.outputs for result in drafted] == [result.outputs for result in plain]
    assert sum(result.metrics.accepted for result in drafted) > 8
