"""The commands that run a model's graph without an engine, or look inside one, on a model with an adapter."""

import json

import numpy as np
import pytest
import torch

from autodeploy.cli.main import main
from autodeploy.train import Eagle3TargetModel
from tests.adapters import save_adapter
from tests.check.test_compilation import place, scale_a_module, verdict_of
from tests.export.test_export import run
from tests.factories.checkpoint.test_fine_tunes import saved_base
from tests.models import save_tokenizer

PROMPT = [5, 9, 200, 31, 7]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    base = saved_base(folder / "base", num_hidden_layers=3, max_position_embeddings=256)
    save_tokenizer(folder / "base")
    model = save_adapter(base, folder / "adapter", use_dora=True, target_modules=["v_proj", "up_proj", "lm_head"])
    with torch.no_grad():
        return folder / "adapter", model(torch.tensor([PROMPT])).logits[0]


@pytest.mark.thorough
def test_an_export_has_the_adapter(tuned, tmp_path):
    assert main(["export", str(tuned[0]), "--output", str(tmp_path / "out")]) == 0
    at = np.arange(len(PROMPT))
    inputs = {"positions": at, "logit_rows": at, "past_positions": at[:0], "mask": at[:, None] >= at}
    logits = run(tmp_path / "out/target.onnx", tokens=PROMPT, **inputs)["logits"]
    torch.testing.assert_close(torch.as_tensor(logits), tuned[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["graph", pytest.param("engine", marks=pytest.mark.thorough)])
def test_training_data_has_the_adapter(tuned, backend):
    target = Eagle3TargetModel.from_pretrained(tuned[0], backend=backend)
    target.set_aux_hidden_states_layers([0, 1, 2])
    ids = torch.tensor([PROMPT])
    logits = target.generate_eagle3_data(ids, torch.ones_like(ids), ids).target[0, :-1]
    torch.testing.assert_close(logits, tuned[1][1:], atol=1e-4, rtol=0)


@pytest.mark.thorough
def test_check_finds_the_pass_at_fault(tuned):
    assert verdict_of(tuned[0]).status == "passed"
    fault = {"run": scale_a_module, "name": "layers.1.mlp.down_proj"}
    assert place(verdict_of(tuned[0], transforms={"fault": fault})) == (1, "fault")


def test_inspect_shows_the_room_for_adapters(tuned, capsys):
    assert main(["inspect", str(tuned[0].parent / "base"), "--enable-lora", "--json"]) == 0
    nodes = json.loads(capsys.readouterr().out)["steps"]["step"]
    sites = [node["module"] for node in nodes if node["op"] == "add_lora" and node["module"].startswith("layers.0")]
    assert sites == [
        f"layers.0.{name}" for name in ("self_attn.qkv", "self_attn.o_proj", "mlp.gate_up", "mlp.down_proj")
    ]
