"""Drops the rows that need no logits, right after the last op that mixes tokens. The LM head runs on the rest."""

from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import add_input, emit
from autodeploy.transforms.ir.graph import calls, is_static, outputs


def select_logit_rows(module: GraphModule, context: Context) -> int:
    if not (mixers := calls(module, *ops.TOKEN_MIXERS)):
        return 0
    rows = add_input(module, "logit_rows", 1)
    features = outputs(module).get("features")
    # Every node that feeds a mixer or the features runs on all rows. What is left runs on the chosen ones.
    on_all_rows = {*mixers, *module.graph.find_nodes(op="placeholder"), features}
    for node in reversed(module.graph.nodes):
        if node in on_all_rows:
            on_all_rows.update(node.all_input_nodes)
            if isinstance(node.meta["val"], tuple):
                on_all_rows.update(node.users)

    gathered: dict[Node, Node] = {}
    for node in [node for node in module.graph.nodes if node not in on_all_rows]:
        for source in node.all_input_nodes:
            if source in on_all_rows and not is_static(source) and (node.op, source) != ("output", features):
                if source not in gathered:
                    gathered[source] = emit(node, ops.gather_rows, source, rows)
                node.replace_input_with(source, gathered[source])
    return len(gathered)
