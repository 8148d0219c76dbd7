"""Checks each of a step's generated kernels against the ops that it stands for, and remembers the verdict."""

from collections.abc import Iterable

from torch.fx import GraphModule

from autodeploy.base import progress
from autodeploy.base.errors import UnsupportedModelError
from autodeploy.kernels.ops.region import Region
from autodeploy.kernels.triton import features
from autodeploy.runtime.gpu import device_cache
from autodeploy.runtime.gpu.compile_ahead import META, compile_ahead
from autodeploy.runtime.gpu.device import CudaDevice
from autodeploy.transforms.ir.fused_region import FusedRegion, fused_region
from autodeploy.transforms.ir.region_trial import trial_inputs, wrong_outputs


def check_regions(device: CudaDevice, steps: Iterable[GraphModule]) -> None:
    distinct: dict[Region, FusedRegion] = {}
    for fused in filter(None, (fused_region(node) for step in steps for node in step.graph.nodes)):
        distinct.setdefault(fused.region, fused)
    keys = {region: ["region", repr(region)] for region in distinct}
    unchecked = [region for region in distinct if not device_cache.recall(device, keys[region])]
    if not unchecked:
        return

    def rehearse() -> None:
        for fused in map(distinct.__getitem__, unchecked):
            fused.unrounded()(*(x.to(META) for x in trial_inputs(fused)))

    with features.plainly(device.device):  # A race has a check of its own.
        compile_ahead(device.device, "for the fused regions", rehearse)
        with progress.stage("Checking the fused regions", len(unchecked)) as stage:
            for region in stage.each(unchecked):
                if wrong := wrong_outputs(distinct[region], device.device):
                    raise UnsupportedModelError(
                        f"On this GPU, a generated kernel gives wrong results for {' and '.join(wrong)}. "
                        "Pass transforms={'fuse_regions': False}, or device='cpu'"
                    )
                device_cache.remember(device, keys[region], value=True)
