"""The Triton kernels, compiled ahead of time, and what can be read from the result."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.paths import ROOT

SHARED_KILOBYTES = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # For a block.
ATTENTION = "attention_kernels.attend_together", "attention_kernels.attend_apart"
ON_THE_NEWEST = [
    pytest.param("90-newest", marks=pytest.mark.network),
    pytest.param("89-newest", marks=[pytest.mark.network, pytest.mark.thorough]),
]


@pytest.fixture(scope="module")
def newest_triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, "triton"], check=True)
    return folder


def compile_ahead(request, target, *options):
    capability, _, is_newest = target.partition("-")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    if is_newest:
        environment["PYTHONPATH"] = str(request.getfixturevalue("newest_triton"))
    command = [sys.executable, "-m", "tests.kernels.triton.compile_ahead", capability, *options]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module", params=["80", "89", "90", *ON_THE_NEWEST])
def variants(request):
    return compile_ahead(request, request.param)


def of(variants, kernel, *sources):
    found = [
        variant for variant in variants if variant["kernel"] == kernel and variant["source"] in (sources or ["8B"])
    ]
    assert found
    return found


def products(variants, kind):
    found = of(variants, "matmul._linear", "8B", "96 rows", "formats")
    return [variant for variant in found if variant["layout"]["kind"] == kind]


def check_that_every_kernel_is_there_and_fits(variants):
    sources = {file.stem: file.read_text() for file in (ROOT / "kernels/triton").glob("*.py")}
    declared = {
        f"{stem}.{name}" for stem, text in sources.items() for name in re.findall(r"@\w*kernel.*\ndef (\w+)", text)
    }
    assert {variant["kernel"] for variant in variants} == declared | {"regions.region"}
    assert not [variant for variant in variants if variant["shared"] > 1024 * SHARED_KILOBYTES[variant["target"]]]


def test_every_kernel_compiles_and_fits(variants):
    check_that_every_kernel_is_there_and_fits(variants)


def test_every_kernel_compiles_and_fits_on_blackwell(request):
    """Its products take their operands from tensor memory, so the other tests cannot read their loops."""
    check_that_every_kernel_is_there_and_fits(compile_ahead(request, "100"))


@pytest.mark.thorough
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("target", ["90", "100", "120", pytest.param("90-newest", marks=pytest.mark.network)])
def test_every_format_tile_and_route_compiles_and_fits(request, target):
    """Triton's own faults often show in one variant alone."""
    check_that_every_kernel_is_there_and_fits(compile_ahead(request, target, "--all"))


def test_no_product_or_attention_of_the_large_model_spills(variants):
    """On sm_89 the assembler spills 32 bytes for Q6_K by choice, to fit more programs."""
    sources = "8B", "96 rows", "float32", "routes", *["formats"] * (variants[0]["target"] == 90)
    kernels = "matmul._linear", "kv_cache._write", *ATTENTION, "truncation._weigh"
    assert not [variant for kernel in kernels for variant in of(variants, kernel, *sources) if variant["spilled"]]


def test_experts_do_not_spill(variants):
    assert not [variant for variant in of(variants, "experts._experts", "experts") if variant["spilled"]]


def test_adapters_do_not_spill_and_fetch_their_rows_ahead(variants):
    """Few and many rows use one instruction, in both of their products."""
    shrinking, expanding = (of(variants, f"lora.{name}", "adapters") for name in ("_shrink", "_expand"))
    assert not [variant for variant in shrinking + expanding if variant["spilled"]]
    assert len({(*variant["products"], str(variant["operands"])) for variant in shrinking + expanding}) == 1
    assert all(len(variant["prefetched"]) and variant["copies"] == ["0x10"] for variant in shrinking)


def test_no_program_holds_all_128_queries_of_latent_attention(variants):
    """They would spill 6 kB a thread. The assembler may spill a word or two by choice, to fit more programs."""
    assert all(variant["spilled"] <= 8 for variant in of(variants, "kv_cache._write", "latent"))


def test_from_sm_90_on_each_kernel_waits_once_before_it_could_race(variants):
    for variant in variants:
        if variant["target"] >= 90:
            assert (variant["waits"], variant["races"]) == (1, []), variant["kernel"]
        else:
            assert variant["waits"] == 0, variant["kernel"]


def test_no_atomic_touches_a_float(variants):
    assert {atomic.rpartition(".")[2] for variant in variants for atomic in variant["atomics"]} == {"u32", "b32", "u64"}


@pytest.mark.parametrize("kind", ["coded", "fp8"])
def test_few_and_many_rows_use_the_same_instruction_in_the_same_order(variants, kind):
    """Floats do not: on an H100, neither the instruction nor the order of its operands changed a bit of theirs."""
    found = products(variants, kind)
    if kind == "fp8" and variants[0]["target"] < 89:
        assert not found
        return
    assert {(variant["outputs"], variant["rows"]) for variant in found} >= {(64, 16), (128, 128)}
    assert len({(re.sub(r"n\d+k", "k", *variant["products"]), str(variant["operands"])) for variant in found}) == 1


def test_generated_kernels_do_not_spill_at_real_widths(variants):
    found = of(variants, "regions.region", "8B", "regions")
    assert len(found) > (50 if variants[0]["target"] == 90 else 10)
    assert not [variant for variant in found if variant["spilled"]]


def test_generated_kernels_and_recurrences_only_ever_add_two_values(variants):
    """No layout can then change a bit, though one follows the inputs' alignment and the results' types."""
    found = [variant for variant in variants if variant["kernel"].startswith(("regions.", "recurrence"))]
    assert {terms for variant in found for terms in variant["sums"]} == {2}


def test_a_bias_or_a_tail_never_becomes_the_start_of_the_accumulator(variants):
    """Other tiles and the libraries add it last."""
    assert [variant["starts_from_zero"] for variant in of(variants, "matmul._linear", "one turn")] == [True, True]


def test_activations_are_rounded_to_fp8_in_one_step(variants):
    assert not [variant for variant in variants if variant["roundings_to_float16"]]


def test_sums_of_fp8_move_to_float32_within_the_loop(variants):
    """The assembler unrolls a few of these loops wholly."""
    looping = [variant for variant in products(variants, "fp8") if variant["loop"]["instructions_a_weight"]]
    assert bool(looping) == (variants[0]["target"] >= 89)
    assert not [variant for variant in looping if not variant["loop"]["float_additions"]]


def test_no_loop_of_a_product_waits_for_its_own_loads(variants):
    for variant in of(variants, "matmul._linear", "8B", "96 rows", "formats"):
        assert variant["prefetched"] and not variant["loop"]["waiting_loads"], variant


def attention(variants, *sources):
    return [variant for variant in variants if variant["kernel"] in ATTENTION and variant["source"] in sources]


@pytest.mark.parametrize("sources", [("8B", "routes"), ("fp8 cache",)])
def test_attention_fetches_keys_and_values_ahead_in_vectors(variants, sources):
    found = attention(variants, *sources)
    assert {variant["kind"] for variant in found} >= {"rows", "chains"}
    for variant in found:
        assert not [load for load in variant["loads"] if load.endswith(("8", "16"))]
        if variant["kernel"].endswith("together") or variant["kind"] == "rows":
            assert {tile.partition("x!")[0] for tile in variant["prefetched"]} == {"4", "128x64", "64x128"}
            assert variant["copies"] == ["0x10", "0x4"]  # The second is for the page table.


def test_latent_attention_shares_each_tile_between_64_heads(variants):
    """Both warp groups share each product. A new Triton could undo that, or the early copies, without a word."""
    if variants[0]["target"] != 90:
        pytest.skip("other GPUs take a wide head in slices")
    [variant] = attention(variants, "whole latent")
    assert variant["warp_groups"] == ["4, 2"] and variant["fetches_first"] and variant["spilled"] <= 64
    assert {tile.partition("x!")[0] for tile in variant["prefetched"]} == {"4", "512x64", "64x64"}
    assert max(other["spilled"] for other in attention(variants, "heads of 256")) <= 192


def test_every_route_of_attention_gives_the_tensor_cores_its_operands_in_one_order(variants):
    found = attention(variants, "8B", "routes", "fp8 cache", "heads of 256", "whole latent")
    assert {width for variant in found for _, width in variant["operands"]} == {"2"}


def test_decoded_weights_never_pass_through_shared_memory(variants):
    of_experts = [v for v in of(variants, "experts._experts", "experts") if v["layout"]["kind"] == "coded"]
    for variant in products(variants, "coded") + of_experts:
        assert variant["loop"]["instructions_a_weight"] > 2 and not variant["loop"]["shared_stores"], variant
        assert variant["loop"]["from_registers"] == (variant["target"] >= 90)


def test_no_operand_in_registers_is_in_flight_across_a_turn(variants):
    assert not [variant for variant in variants if variant["loop"] and variant["loop"]["in_flight"]]


def test_decoding_four_bits_takes_at_most_four_instructions_a_weight(variants):
    """With the loop's own. IQ4 and NF4 look each byte of a weight up in a table, which takes a little more."""
    if variants[0]["target"] != 90:
        pytest.skip("the count is for Hopper's instructions")
    decoding = [v for v in products(variants, "coded") if (v["layout"]["bits"], v["rows"]) == (4, 16)]
    assert {variant["layout"]["codes"] for variant in decoding} >= {"uint4", "e2m1", "nf4"}
    for variant in decoding:
        most = 4.75 if variant["layout"]["codes"] in ("iq4", "nf4") else 4
        assert variant["loop"]["instructions_a_weight"] <= most, variant


def test_96_rows_fill_the_chip(variants):
    """An H100 has 132 multiprocessors."""
    floats, coded = of(variants, "matmul._linear", "96 rows")
    assert min(floats["programs"], coded["programs"]) >= 128


def test_states_stay_in_registers(variants):
    """The few shared bytes serve sums over the requests."""
    found = [variant for variant in variants if variant["source"] == "states"]
    assert found and not [variant for variant in found if variant["spilled"] or variant["shared"] > 16]
