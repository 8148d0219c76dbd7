"""Checks each of a step's generated kernels against the ops that it stands for, and remembers the verdict."""

from collections.abc import Iterable

from torch.fx import GraphModule

from autodeploy.base import progress
from autodeploy.base.errors import UnsupportedModelError
from autodeploy.kernels.triton import features
from autodeploy.runtime.gpu import device_cache
from autodeploy.runtime.gpu.compile_ahead import META, compile_ahead
from autodeploy.runtime.gpu.device import CudaDevice
from autodeploy.transforms.ir.fused_region import fused_region
from autodeploy.transforms.ir.module_names import module_name
from autodeploy.transforms.ir.region_trial import trial_inputs, wrong_outputs


def check_regions(device: CudaDevice, steps: Iterable[GraphModule]) -> None:
    calls = [(fused, node) for step in steps for node in step.graph.nodes if (fused := fused_region(node))]
    distinct = {fused.region: (fused, module_name(node)) for fused, node in reversed(calls)}
    keys = {region: ["region", repr(region)] for region in distinct}
    unchecked = [region for region in distinct if not device_cache.recall(device, keys[region])]
    if not unchecked:
        return

    def rehearse() -> None:
        for fused, _ in map(distinct.__getitem__, unchecked):
            fused.unrounded()(*(x.to(META) for x in trial_inputs(fused)))

    with features.plainly(device.device):  # A race has a check of its own.
        compile_ahead(device.device, "for the fused regions", rehearse)
        with progress.stage("Checking the fused regions", len(unchecked)) as stage:
            for region in stage.each(unchecked):
                fused, name = distinct[region]
                if wrong := wrong_outputs(fused, device.device):
                    raise UnsupportedModelError(
                        f"The kernel that was generated for {name or 'a region'} computes {' and '.join(wrong)} "
                        "wrongly on this GPU. Pass transforms={'fuse_regions': False}, or device='cpu'"
                    )
                device_cache.remember(device, keys[region], value=True)
