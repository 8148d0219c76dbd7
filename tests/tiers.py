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
    "runtime/cache/test_prefix_cache.py",
    "runtime/cache/test_manager.py",
    "runtime/test_scheduler.py",
    "runtime/output/test_text.py",
    "runtime/spec_decode/test_engine.py::test_trees_are_wide_alone_and_gone_in_a_crowd",
    "runtime/spec_decode/test_engine.py::test_after_a_pause_the_drafts_are_those_of_an_uncached_pass",
    "runtime/spec_decode/test_planner.py",
    "runtime/spec_decode/test_suffixes.py",
    "runtime/sampling/test_structured.py",
    "runtime/sampling/test_tokens.py",
    "release/test_release.py::test_nothing_public_has_gone",
    "release/test_release.py::test_greedy_and_seeded_token_ids_are_those_of_the_release[llama]",
    # One engine for each kind of drafter.
    *(f"end_to_end/test_property.py::test_every_request_equals_its_solo_run[{seed}]" for seed in range(5)),
    "core/test_arguments.py",
    "runtime/output/test_detokenizer.py",
    "test_layers.py",
    "test_tiers.py",
)

MARKED = {
    "network": (
        "check/test_drafter.py::test_a_trained_head_off_by_one_layer_and_with_a_wrong_rope_base",
        "check/test_drafter.py::test_a_trained_head_with_one_fault_fails_the_command_until_its_setting_is_used",
        "release/test_release.py::test_greedy_and_seeded_token_ids_are_those_of_the_release[HuggingFaceTB/",
        "serve/test_openai.py",
        "train/test_trained_head.py",
        "test_docs.py::test_the_examples_run[tools.md]",
        "export/test_export.py::test_the_example_gives_the_engines_tokens",
        "test_packaging.py",
        "runtime/distributed/test_ranks.py::test_uneven_heads_and_a_trained_head",
        "end_to_end/test_real_models.py",
        "end_to_end/test_scenarios.py::test_scenario_e",
    ),
    "distributed": (
        "runtime/gpu/test_step_check.py::test_ranks_drop_it_together",
        "runtime/gpu/test_runtime.py::test_two_ranks",
        "scale/test_ray.py",
        "serve/remote/test_processes.py::test_two_ranks_end_with_a_server_that_is_killed",
        "serve/remote/test_processes.py::test_two_ranks_fail_the_health_check_when_one_is_lost",
        "serve/remote/test_processes.py::test_two_ranks_under_torchrun",
        "train/test_target_model.py::test_scenario_c",
        "train/test_training.py::test_two_processes_train_the_head_that_one_would",
        "test_docs.py::test_the_examples_run[ranks.md]",
        "test_docs.py::test_the_examples_run[scaling.md]",
        "runtime/distributed/test_ranks.py",
        "end_to_end/test_scenarios.py::test_scenario_b[eagle-deepseek_v3-2]",
        "end_to_end/test_scenarios.py::test_scenario_b[eagle3-llava-2]",
        "end_to_end/test_scenarios.py::test_scenario_b[eagle3-qwen3_moe-2]",
    ),
    "emulated": (
        "kernels/test_table.py::test_a_gpu_step_takes_a_kernel_for_its_format_alone",
        "kernels/triton/test_attention_routes.py::test_fp8_without_its_type",
        "runtime/gpu/test_attention_check.py",
        "runtime/gpu/test_tuning.py",
        "runtime/gpu/test_engine.py",
        "kernels/triton/test_kernels.py",
        "kernels/triton/test_launch_order.py",
        "kernels/test_fused.py::test_the_gpu_kernel_only_rounds_its_plain_result",
        "transforms/test_gpu_fusion.py",
        "compiler/test_region_check.py",
        "end_to_end/architectures/test_fusion.py",
        "runtime/gpu/test_runtime.py",
        "runtime/gpu/test_start_up.py",
        "runtime/gpu/test_step_check.py",
        "kernels/test_other_isas.py::test_every_case_gives_the_same_bits",
    ),
    "packaging": ("test_packaging.py",),
    # Beside those that are marked where they stand.
    "thorough": (
        "end_to_end/architectures/test_families.py::test_a_family[deepseek_v3]",
        "end_to_end/architectures/test_families.py::test_a_family[falcon]",
        "end_to_end/architectures/test_families.py::test_a_family[gemma3_text]",
        "end_to_end/architectures/test_families.py::test_a_family[gpt_neox]",
        "end_to_end/architectures/test_families.py::test_a_family[jamba]",
        "end_to_end/architectures/test_families.py::test_a_family[llama4_text]",
        "end_to_end/architectures/test_families.py::test_a_family[mamba2]",
        "end_to_end/architectures/test_families.py::test_a_family[mistral]",
        "end_to_end/architectures/test_families.py::test_a_family[mixtral]",
        "end_to_end/architectures/test_families.py::test_a_family[phi3]",
        "end_to_end/architectures/test_families.py::test_a_family[phi]",
        "end_to_end/architectures/test_families.py::test_a_family[qwen2_moe]",
        "end_to_end/architectures/test_families.py::test_a_family[qwen3]",
        "runtime/gpu/test_engine.py::test_in_the_interpreter[a_family_matches_transformers-gpt_oss-float32]",
        "runtime/gpu/test_engine.py::test_in_the_interpreter[a_long_prompt_in_bfloat16]",
        "runtime/gpu/test_engine.py::test_in_the_interpreter[speculation_equals_plain_decoding-draft_model]",
        "kernels/triton/test_kernels.py::test_in_the_interpreter[attention_ignores_chunks_and_pages-float16--95]",
        "kernels/triton/test_kernels.py::test_in_the_interpreter[attention_ignores_chunks_and_pages-float8_e4m3fn-0]",
        "kernels/triton/test_kernels.py::test_in_the_interpreter[linear_ignores_the_row_count-float16-False]",
        "kernels/triton/test_kernels.py::test_in_the_interpreter[linear_ignores_the_row_count-int8-False]",
        "kernels/triton/test_kernels.py::test_in_the_interpreter[matches_its_reference-paged_attention-long-16-0]",
        "kernels/triton/test_kernels.py::test_in_the_interpreter[routes_agree_where_runs_grow-0]",
        "runtime/gpu/test_runtime.py::test_two_ranks",
        "factories/drafters/heads/test_drafts.py::test_every_dialect_and_option[eagle3-linear-rope]",
        "factories/drafters/heads/test_drafts.py::test_every_dialect_and_option[eagle3-llama3-rope-old]",
        "factories/drafters/heads/test_drafts.py::test_every_dialect_and_option[eagle3-nvidia-bare]",
        "factories/drafters/heads/test_drafts.py::test_every_dialect_and_option[eagle3-nvidia-wide-layers]",
        "factories/drafters/heads/test_drafts.py::test_every_dialect_and_option[eagle3-qwen3-in-name-only]",
        "factories/drafters/heads/test_drafts.py::test_every_dialect_and_option[eagle3-speculators-qwen3]",
        "factories/drafters/heads/test_exact.py::test_padded_vocabularies[250-eagle",
        "factories/drafters/heads/test_exact.py::test_padded_vocabularies[272-dflash]",
        "factories/drafters/methods/mtp/test_assistant.py::test_its_drafts_are_those_of_an_independent_pass[options1",
        "factories/drafters/methods/mtp/test_loading.py::test_a_quantised_head_keeps_its_codes",
        "factories/checkpoint/quantized/test_safetensors.py::test_two_ranks_give_the_bits_of_one",
        "release/test_release.py::test_greedy_and_seeded_token_ids_are_those_of_the_release[HuggingFaceTB/SmolLM2-360M",
        "runtime/sampling/test_distribution.py::test_a_planted_bias_fails",
        "scale/test_ray.py::test_a_batch_survives_a_killed_replica",
        "serve/remote/test_processes.py::test_two_ranks_end_with_a_server_that_is_killed",
        "serve/remote/test_processes.py::test_two_ranks_under_torchrun",
        "test_docs.py::test_the_examples_run[mtp.md]",
        "test_docs.py::test_the_examples_run[ranks.md]",
        "test_docs.py::test_the_examples_run[scaling.md]",
        "test_docs.py::test_the_examples_run[training.md]",
        "export/test_export.py::test_each_node_of_a_tree_equals_its_own_path[llama4_text]",
        "export/test_export.py::test_the_example_gives_the_engines_tokens",
        "runtime/distributed/test_ranks.py::test_a_lost_rank_gives_an_error[19]",
        "runtime/distributed/test_ranks.py::test_any_number_of_ranks_gives_the_bits_of_one[qwen3-3",
        "runtime/distributed/test_ranks.py::test_under_torchrun_ranks_commit_the_same_tokens_although_one_breaks_ties_otherwise",
        "runtime/distributed/test_ranks.py::test_uneven_heads_and_a_trained_head",
        "end_to_end/test_real_models.py::test_ids_and_logprobs_are_bit_identical[5-8-33-4]",
        "end_to_end/test_real_models.py::test_ids_and_logprobs_are_bit_identical[7-5-128-2]",
        "end_to_end/test_real_models.py::test_penalties_bias_min_tokens_sampling_and_a_schema[shape0]",
        "end_to_end/test_scenarios.py::test_scenario_b[eagle3-llava-2]",
        "end_to_end/test_scenarios.py::test_scenario_b[eagle3-qwen3_moe-2]",
        "end_to_end/test_scenarios.py::test_scenario_e",
        "train/test_run_folder.py::test_a_run_resumes_from_any_phase[head/",
        "train/test_trained_head.py::test_the_engine_accepts_what_the_trainer_counts",
        "train/test_trained_head.py::test_the_wrong_layers_draw_the_warning",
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
