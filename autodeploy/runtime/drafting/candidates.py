"""Merges the trees of a model and of the suffix index into one, with a calibrated chance for each node."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from autodeploy.core.step import Scored, Tree
from autodeploy.runtime.drafting.calibration import Bias, Calibration, Estimate


@dataclass(slots=True, eq=False)
class Candidate:
    """`chance` is that of its whole path. `alone` is the same by the suffix index alone, and `claimed` by the model.

    It has no link to its parent: cycles would bring on full garbage collections, which stall every request.
    """

    token: int
    level: int = 0
    chance: float = 1.0
    alone: float = 1.0
    claimed: float = 1.0
    in_model: int | None = None  # Its node in each source's tree.
    in_suffix: int | None = None
    estimates: Sequence[Estimate] = ()
    children: list["Candidate"] = field(default_factory=list)

    def follow(self, tokens: Sequence[int]) -> "Candidate | None":
        """Learns from the tokens that came after it. Returns where they lead, if any draft there is still to be judged.

        A draft is right if it equals the target's token, so one that was never verified teaches just as much.
        """
        node: Candidate | None = self
        for token in tokens:
            children, node = node.children if node else (), None
            for child in children:
                node = child if child.token == token else node
                for estimate in child.estimates:
                    estimate.learn(was_right=child.token == token)
        return node if node and node.children else None


def _children(scored: Scored | None) -> dict[int | None, dict[int, int]]:
    """For each node that has children, their nodes by token."""
    children: dict[int | None, dict[int, int]] = {}
    for node, (token, parent) in enumerate(zip(*scored.tree, strict=True)) if scored else ():
        children.setdefault(parent, {})[token] = node
    return children


def merge(
    root: int, model: Scored | None, suffix: Scored | None, calibration: Calibration, request: Bias, floor: float
) -> list[Candidate]:
    """The root, then the drafts, likeliest first. Those less likely than `floor` are left without their children."""
    model_children, suffix_children = _children(model), _children(suffix)
    nodes = [Candidate(root, in_model=0, in_suffix=0)]
    for parent in nodes:
        if parent.chance < floor:
            continue
        ours, theirs = model_children.get(parent.in_model, {}), suffix_children.get(parent.in_suffix, {})
        total = 0.0
        for rank, token in enumerate(ours | theirs):
            child = Candidate(token, parent.level + 1, 0, 0, 0, ours.get(token), theirs.get(token))
            estimates, by_model, by_suffix = [], 0.0, 0.0
            if model and child.in_model:
                claimed = model.chances[child.in_model]
                estimates.append(calibration.of_model(claimed, child.level, is_first=rank == 0))
                by_model, child.claimed = estimates[-1].chance, parent.claimed * claimed
            if suffix and child.in_suffix:
                estimates.append(calibration.of_suffix(suffix.chances[child.in_suffix], request))
                by_suffix = estimates[-1].chance
            if ours and theirs:
                estimates.append(calibration.of_both(by_model, by_suffix))
            child.estimates, child.chance, child.alone = estimates, estimates[-1].chance, parent.alone * by_suffix
            total += child.chance
            parent.children.append(child)
        for child in parent.children:
            child.chance *= parent.chance / max(total, 1)  # At most one of them is right.
        nodes += parent.children
    return sorted(nodes, key=lambda node: (-node.chance, node.level))


def tree_of(nodes: Sequence[Candidate], drafts: int, vocab_size: int) -> Tree:
    """The root and the first `drafts` of what `merge` returned. If those are too few, blind guesses are added."""
    nodes = nodes[: 1 + drafts]
    parent_of = {child: place for place, node in enumerate(nodes) for child in node.children}
    tokens, parents = [node.token for node in nodes], [-1, *(parent_of[node] for node in nodes[1:])]
    if missing := 1 + drafts - len(nodes):
        taken = {child.token for child in nodes[0].children}
        tokens += itertools.islice((token for token in reversed(range(vocab_size)) if token not in taken), missing)
        parents += [0] * (len(tokens) - len(nodes))
    return Tree(tokens, parents)
