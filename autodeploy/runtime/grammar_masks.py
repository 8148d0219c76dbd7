"""Gives a step's tree nodes the masks of their sequences' grammars."""

import numpy as np

from autodeploy.core.step import Tree
from autodeploy.core.step_inputs import StepInputs
from autodeploy.kernels.ops.sampling import Row
from autodeploy.runtime.batch import Batch, places_of
from autodeploy.runtime.constraint import ALL_TOKENS, Constraint, Masks, masks_of, pruned
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.spec_decode.manager import SpecDecodeManager


def _masks(batch: Batch, trees: dict[int, Tree], *, may_drop: bool) -> dict[int, Masks | BaseException]:
    results: dict[int, Masks | BaseException] = {}
    constraints: dict[int, Constraint] = {}
    for place in trees:
        try:
            constraint = batch.sequences[place].constraint
            assert constraint is not None
            constraints[place] = constraint
        except BaseException as error:  # Even a panic in the grammar's library reaches this caller alone.
            results[place] = error
    masks = masks_of(list(constraints.values()), [trees[place] for place in constraints], may_drop=may_drop)
    return results | dict(zip(constraints, masks, strict=True))


def drop_forbidden_drafts(batch: Batch, spec_decode: SpecDecodeManager) -> None:
    """Spares the step their rows. It needs the trees, so it is only for a step that follows on from none."""
    num_nodes = batch.num_nodes.tolist()
    places = [place for place, sequence in batch.watched if sequence.row.has_grammar and num_nodes[place] > 1]
    trees = {place: spec_decode.tree_of(batch, place) for place in places}
    batch.masks = _masks(batch, trees, may_drop=True) if trees else {}
    for place, masks in batch.masks.items():
        if not isinstance(masks, BaseException):
            ratio_test = batch.sequences[place].params.ratio_test
            kept = pruned(trees[place], masks, keep_first_forbidden=ratio_test)
            spec_decode.keep_nodes(batch, place, kept)
            batch.masks[place] = {new: masks[node] for new, node in enumerate(kept) if node in masks}


def fill_masks(batch: Batch, inputs: StepInputs) -> list[tuple[Sequence, BaseException]]:
    """Writes `inputs.masks`, once the trees in `inputs` are final. Returns the sequences whose grammar has failed."""
    num_nodes = batch.num_nodes.tolist()
    first_nodes = (batch.num_nodes.cumsum() - batch.num_nodes).tolist()
    mask_rows = inputs.column("nodes", Row, "mask").tolist()  # `has_grammar` may have changed since these were written.
    places = [place for place, _ in batch.watched if num_nodes[place] and mask_rows[first_nodes[place]] >= 0]
    wanted = {place for place in places_of(batch.are_current()) if place not in batch.masks}
    tokens, parents = inputs.column("nodes", Row, "token").tolist(), inputs.parents[:, : max(num_nodes)].tolist()
    trees = {
        place: Tree(
            tokens[first_nodes[place] : first_nodes[place] + num_nodes[place]], parents[place][: num_nodes[place]]
        )
        for place in places
        if place in wanted
    }
    words = inputs.masks.view(np.uint32)
    results = batch.masks | _masks(batch, trees, may_drop=False)
    failures = []
    for place in places:
        masks = results.get(place, {})
        if isinstance(masks, BaseException):
            failures.append((batch.sequences[place], masks))
            masks = {}
        for node in range(num_nodes[place]):
            words[first_nodes[place] + node] = masks.get(node, ALL_TOKENS)
    return failures
