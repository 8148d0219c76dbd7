"""Compares the drafts in results' traces with an independent drafter's."""


def assert_drafts_follow(results, logits_after, *, share_astray=0):
    """Each node's children are the best tokens of `logits_after(tokens up to the root, drafts down to that node)`.

    Where kernels round activations, a near tie may go the other way: `share_astray` of the nodes may differ.
    """
    nodes = {}
    for number, result in enumerate(results):
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        length = len(result.prompt_token_ids) + 1
        for tree in result.trace:
            for path, children in _children_after_each_path(tree):
                best = logits_after(tokens[:length], path).topk(len(children)).indices
                nodes[f"request {number} at length {length}, after the drafts {path}"] = children == set(best.tolist())
            length += 1 + len(tree.accepted)
    astray = [where for where, follows in nodes.items() if not follows]
    assert len(astray) <= share_astray * len(nodes), f"{len(astray)} of {len(nodes)} differ, first in {astray[0]}"
    accepted = [len(tree.accepted) for result in results for tree in result.trace[:-1]]
    assert max(accepted) > 0 and min(accepted) < 3, "the steps must follow both accepted and rejected drafts"


def _children_after_each_path(tree):
    paths = [[]]
    for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
        paths.append([*paths[parent], token])
    for node in set(tree.parents[1:]):
        yield paths[node], {token for token, parent in zip(tree.tokens, tree.parents, strict=True) if parent == node}
