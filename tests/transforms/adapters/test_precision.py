"""The type in which a CPU holds adapters."""

import pytest
import torch

from autodeploy import LLM
from autodeploy.transforms.adapters.tables import TABLES
from tests.adapters import save_adapter
from tests.models import outcome, tiny_model
from tests.transforms.adapters.test_requests import error_of, run


@pytest.mark.parametrize(
    ("dtype", "held", "tolerance"), [("auto", torch.float16, 1e-2), ("float32", torch.float32, 2e-4)]
)
def test_it_follows_dtype_beside_16_bit_weights(tmp_path, dtype, held, tolerance):
    base = tiny_model().bfloat16()
    base.save_pretrained(tmp_path / "base")
    reference = save_adapter(tmp_path / "base", tmp_path / "lora").float()
    options = {"dtype": dtype, "kv_cache_dtype": "float32"}
    llm = LLM(tmp_path / "base", enable_lora=True, **options)
    assert {site.up.dtype for site in llm.graphs["target"].meta[TABLES].sites if not site.is_lookup} == {held}
    result = run(llm, tmp_path / "lora")
    assert error_of(result, reference) < tolerance < error_of(run(llm), reference) / 100
    assert outcome(result) == outcome(run(LLM(tmp_path / "base", adapter=tmp_path / "lora", **options)))
