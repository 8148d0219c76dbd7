"""The comparison of each generated kernel with its members, on an emulated GPU."""

import pytest

from autodeploy import UnsupportedModelError
from autodeploy.compiler import placement, region_check
from autodeploy.kernels.triton import launch
from autodeploy.kernels.triton.regions import indices, launcher, primitives
from benchmarks.lib import families
from tests.models import save_tiny
from tests.runtime.gpu.emulation import EmulatedDevice, emulated
from tests.runtime.gpu.engine_checks import on_gpu
from tests.tiers import usually_without
from tests.transforms.test_gpu_fusion import step_of

USUAL = "Qwen3.5-0.8B", "gpt-oss-20b", "GLM-4.5-Air"


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    launcher.kernel_of.cache_clear()
    yield
    launcher.kernel_of.cache_clear()


def real_step(family, folder):
    return step_of(families.save_config(folder, families.TWO_LAYERS[family] | {"num_hidden_layers": 2}))


@pytest.mark.parametrize("family", usually_without(set(families.TWO_LAYERS) - set(USUAL), families.TWO_LAYERS))
def test_real_widths_pass_and_the_verdict_is_kept(family, tmp_path, monkeypatch):
    step = real_step(family, tmp_path)
    with emulated():
        region_check.check_regions(EmulatedDevice(0), [step])
    monkeypatch.setattr(launch, "start", lambda *_: pytest.fail("a region ran again"))
    region_check.check_regions(EmulatedDevice(0), [step])


def test_one_wrong_column_of_thousands_is_found(tmp_path, monkeypatch):
    def slightly_wrong(values, place, formula=indices.formula):
        code = formula(values, place)
        return f"tl.where({place} == 4095, 0, {code})" if len(values) == 4096 else code

    step = real_step("Llama-3.1-8B", tmp_path)
    monkeypatch.setattr(indices, "formula", slightly_wrong)
    with emulated(), pytest.raises(UnsupportedModelError, match=r"wrong results for layers.0.input_layernorm\."):
        region_check.check_regions(EmulatedDevice(0), [step])


def test_an_engine_with_a_wrong_kernel_does_not_start(tmp_path, monkeypatch):
    monkeypatch.setattr(primitives, "_tiled", lambda source, like: primitives.Literal(like.width, 1.0))
    with emulated(), pytest.raises(UnsupportedModelError, match="'fuse_regions': False"):
        placement.OnGpu.warms_up = True  # Leaving the emulation restores it.
        on_gpu(save_tiny(tmp_path / "model", num_hidden_layers=1), transforms={"check": False})
