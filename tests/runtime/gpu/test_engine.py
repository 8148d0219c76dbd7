"""The engine on an emulated GPU."""

import pytest

from benchmarks.gpu_check.section import watching_fallbacks
from benchmarks.lib.families import TWO_LAYERS
from tests.runtime.gpu import engine_checks, real_widths, weight_checks
from tests.runtime.gpu.emulation import emulated
from tests.tiers import usually_without

CHECKS = engine_checks.CHECKS | weight_checks.CHECKS
SAMPLE = "Qwen3-30B-A3B", "Qwen3.5-0.8B", "gpt-oss-20b", "gemma-4"
WITH_OTHER_WEIGHTS = "adapters_share_a_batch-bfloat16", "an_update_equals_a_new_engine-int4", "sleep_loses_nothing-2"
SLOW = [
    *(name for name in weight_checks.CHECKS if name not in WITH_OTHER_WEIGHTS),
    *(f"a_mode_of_logprobs_matches_the_cpu-{mode}" for mode in ("raw_logits", "processed_logits")),
    "speculation_equals_plain_decoding-eagle",
    "speculation_equals_plain_decoding-dflash",
    "speculation_equals_plain_decoding-dspark",
    "speculation_equals_plain_decoding-peagle",
    "a_confidence_reaches_the_planner",
    "longrope_switches_as_on_the_cpu",
    "a_family_matches_transformers-gpt2-float16",
    "a_family_matches_transformers-jamba-float32",
    "a_hybrid_runs_ahead-True",
    "speculation_equals_plain_decoding-mtp",
    "speculation_equals_plain_decoding-assistant",
    *(f"a_kind_of_model_decodes_exactly-{kind}" for kind in ("hybrid", "mamba2", "gguf/qwen35-moe-fused.gguf")),
    *(f"a_batch_with_drafts_equals_its_solo_runs-{name}" for name in TWO_LAYERS if name not in SAMPLE),
]


@pytest.mark.parametrize("name", usually_without(SLOW, CHECKS))
def test_in_the_interpreter(name, tmp_path):
    fallbacks = []
    with emulated(), watching_fallbacks(fallbacks.append):
        CHECKS[name](tmp_path, 1)
    assert not fallbacks


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["bfloat16", "bfloat16+adapters"])
def test_the_check_at_real_widths_passes_at_tiny_ones(tmp_path, form):
    with emulated():
        real_widths.a_crowd_equals_its_solo_runs("Llama-3.1-8B", form, tmp_path, 1)
