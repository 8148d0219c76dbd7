"""Which tests each make target runs, and which carry each marker. An entry is the start of a test's id in tests/."""

import pytest

# `make test-fast` runs these on the best instruction set, less any that carry one of MARKED's markers.
FAST = (
    "kernels/test_acceptance.py",
    "kernels/test_bad_arguments.py",
    "kernels/test_invariance.py",
    "kernels/test_ops.py::test_the_table_covers_every_kernel",
    "kernels/test_ops.py::test_kernel_matches_its_reference",
    "transforms/test_fuse.py",
    "transforms/test_lower.py",
    "transforms/test_recognise.py",
    "runtime/test_cache.py",
    "runtime/test_cache_manager.py",
    "runtime/test_scheduler.py",
    "runtime/test_text.py",
    "spec_decode/test_engine.py::test_trees_are_wide_alone_and_gone_in_a_crowd",
    "spec_decode/test_engine.py::test_after_a_pause_the_drafts_are_those_of_an_uncached_pass",
    "spec_decode/test_planner.py",
    "spec_decode/test_suffixes.py",
    "sampling/test_structured.py",
    "sampling/test_tokens.py",
    "release/test_release.py::test_nothing_public_has_gone",
    "release/test_release.py::test_greedy_and_seeded_token_ids_are_those_of_the_release[llama]",
    # One engine for each kind of drafter.
    *(f"test_property.py::test_every_request_equals_its_solo_run[{seed}]" for seed in range(5)),
    "test_arguments.py",
    "test_detokenizer.py",
    "test_layers.py",
    "test_tiers.py",
)

MARKED = {
    "network": (
        "release/test_release.py::test_greedy_and_seeded_token_ids_are_those_of_the_release[HuggingFaceTB/",
        "serve/test_openai.py",
        "train/test_trained_head.py",
        "test_export.py::test_the_example_gives_the_engines_tokens",
        "test_packaging.py",
        "test_ranks.py::test_uneven_heads_and_a_trained_head",
        "test_real_models.py",
        "test_scenarios.py::test_scenario_e",
    ),
    "distributed": (
        "gpu/test_runtime.py::test_two_ranks",
        "serve/test_ray.py",
        "train/test_target_model.py::test_scenario_c",
        "train/test_training.py::test_two_processes_train_the_head_that_one_would",
        "test_docs.py::test_the_examples_run[ranks.md]",
        "test_docs.py::test_the_examples_run[scaling.md]",
        "test_ranks.py",
        "test_scenarios.py::test_scenario_b[eagle-deepseek_v3-2]",
        "test_scenarios.py::test_scenario_b[eagle3-llava-2]",
        "test_scenarios.py::test_scenario_b[eagle3-qwen3_moe-2]",
    ),
    "emulated": (
        "gpu/test_engine.py",
        "gpu/test_kernels.py",
        "gpu/test_runtime.py",
        "kernels/test_other_isas.py::test_every_case_gives_the_same_bits",
    ),
    "packaging": ("test_packaging.py",),
    # Beside those that are marked where they stand.
    "thorough": (
        "architectures/test_families.py::test_a_family[deepseek_v3]",
        "architectures/test_families.py::test_a_family[falcon]",
        "architectures/test_families.py::test_a_family[mixtral]",
        "architectures/test_families.py::test_a_family[phi]",
        "architectures/test_families.py::test_a_family[qwen3]",
        "architectures/test_families.py::test_a_family[qwen2_moe]",
        "gpu/test_engine.py::test_in_the_interpreter[a_long_prompt_in_bfloat16]",
        "gpu/test_engine.py::test_in_the_interpreter[speculation_equals_plain_decoding-draft_model]",
        "gpu/test_runtime.py::test_two_ranks",
        "quantized/test_safetensors.py::test_two_ranks_give_the_bits_of_one",
        "release/test_release.py::test_greedy_and_seeded_token_ids_are_those_of_the_release[HuggingFaceTB/SmolLM2-360M",
        "serve/test_ray.py::test_a_batch_survives_a_killed_replica",
        "mtp/test_assistant.py::test_its_drafts_are_those_of_an_independent_pass[options1",
        "mtp/test_loading.py::test_a_quantised_head_keeps_its_codes",
        "test_docs.py::test_the_examples_run[mtp.md]",
        "test_docs.py::test_the_examples_run[scaling.md]",
        "test_export.py::test_the_example_gives_the_engines_tokens",
        "test_ranks.py::test_any_number_of_ranks_gives_the_bits_of_one[qwen3-3",
        "test_ranks.py::test_under_torchrun_ranks_commit_the_same_tokens_although_one_breaks_ties_otherwise",
        "test_ranks.py::test_uneven_heads_and_a_trained_head",
        "test_scenarios.py::test_scenario_b[eagle3-qwen3_moe-2]",
        "train/test_trained_head.py::test_the_engine_accepts_what_the_trainer_counts",
        "train/test_training.py::test_two_processes_train_the_head_that_one_would",
    ),
}


def thorough(*values):
    """A case that only `make test-all` runs: a slow one, beside which a quicker one takes the same path."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def usually_without(slow, cases):
    assert set(slow) <= set(cases)
    return [thorough(case) if case in slow else case for case in cases]


def file_of(entry):
    return entry.partition("::")[0]


def is_among(item, entries):
    return item.nodeid.removeprefix("tests/").startswith(entries)


def is_fast(item, best_isa):
    isa = item.callspec.params.get("isa", best_isa) if hasattr(item, "callspec") else best_isa
    is_marked = any(item.get_closest_marker(marker) for marker in MARKED)
    return is_among(item, FAST) and isa == best_isa and not is_marked
