"""Compares the drafts in results' traces with an independent drafter's."""


def assert_drafts_follow(results, logits_after):
    """Each node's children are the best tokens of `logits_after(tokens up to the root, drafts down to that node)`."""
    for result in results:
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        length = len(result.prompt_token_ids) + 1
        for tree in result.trace:
            _assert_tree_follows(tree, tokens[:length], logits_after)
            length += 1 + len(tree.accepted)
    accepted = [len(tree.accepted) for result in results for tree in result.trace[:-1]]
    assert max(accepted) > 0 and min(accepted) < 3, "the steps must follow both accepted and rejected drafts"


def _assert_tree_follows(tree, tokens, logits_after):
    paths = [[]]
    for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
        paths.append([*paths[parent], token])
    for node in set(tree.parents[1:]):
        children = {token for token, parent in zip(tree.tokens, tree.parents, strict=True) if parent == node}
        best = logits_after(tokens, paths[node]).topk(len(children)).indices
        assert children == set(best.tolist()), f"at length {len(tokens)}, after the drafts {paths[node]}"
