"""What a graph keeps between steps, over both kinds of layer: attention's pages, and the slots of states."""

from torch.fx import GraphModule

from autodeploy.core.kv_cache_spec import CacheSpec
from autodeploy.kernels import ops
from autodeploy.transforms.cache.paged_attention import kv_cache_specs
from autodeploy.transforms.cache.states import state_specs, stateful_layers
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import calls, named_arguments


def cache_specs(module: GraphModule, context: Context) -> list[CacheSpec]:
    """For a graph that has no caches yet."""
    return [*kv_cache_specs(module, context), *state_specs(module, context)]


def page_table_names(module: GraphModule) -> list[str]:
    """The tables among the inputs of a graph that has its caches."""
    tables = [named_arguments(node)["pages"] for node in calls(module, ops.paged_attention)]
    tables += [named_arguments(node)["slots"] for node in stateful_layers(module)]
    return list(dict.fromkeys(table.name for table in tables))
