"""The states that a hybrid model's graph takes and returns, until passes replace them with ops that mix tokens."""

from torch.fx import GraphModule, Node

from autodeploy.transforms.ir.graph import outputs


def state_inputs(module: GraphModule, kind: str = "") -> list[Node]:
    """The kinds are "conv" and "recurrent". Each one's next value is the output of the same name."""
    return [node for node in module.graph.find_nodes(op="placeholder") if node.name.startswith(f"state_{kind}")]


def drop_states(module: GraphModule, states: list[Node]) -> list[Node]:
    """Removes the states from the inputs and outputs. Returns those that something else still reads."""
    names = {state.name for state in states}
    module.graph.output_node().args = ({name: node for name, node in outputs(module).items() if name not in names},)
    if states:
        module.graph.eliminate_dead_code()
    still_read = [state for state in states if state.users]
    for state in states:
        if not state.users:
            module.graph.erase_node(state)
    return still_read
