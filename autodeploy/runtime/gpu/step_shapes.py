"""The steps that an engine can meet: the largest, which size its memory, and the common ones, captured at start-up."""

from collections.abc import Iterator
from typing import NamedTuple

from autodeploy.core.step_inputs import Axis
from autodeploy.runtime.gpu.buckets import Variant, row_buckets


class StepShape(NamedTuple):
    sizes: dict[Axis, int]
    variant: Variant


class StepLimits(NamedTuple):
    max_rows: int
    max_sequences: int
    max_pages: int
    max_tree_size: int
    tree_size: int  # That of the drafter's full tree.
    depth: int  # That at which the drafter starts.
    trees_vary: bool

    def largest(self, rows: int) -> dict[Axis, int]:
        """The step of so many rows that takes the most memory, and launches all that a request can ask for."""
        sequences = min(self.max_sequences, rows)
        sizes = {Axis.ROWS: rows, Axis.SEQUENCES: sequences, Axis.PAGES: self.max_pages}
        sizes |= {Axis.NODES: min(sequences * self.max_tree_size, rows), Axis.TREE_SIZE: self.max_tree_size}
        return sizes | dict.fromkeys((Axis.PROMPT_ROWS, Axis.LISTED_TOKENS, Axis.BIASES, Axis.MASKS), 1)

    def common(self, most_rows: int) -> Iterator[StepShape]:
        """Decoding at every batch size, and the prefill of one request: greedy, sampled or with top-p.

        Some share a bucket, and a greedy prefill has the graph of a sampled one.
        """
        most_rows = min(most_rows, self.max_rows)
        for samples, truncates in (False, False), (True, False), (True, True):
            plain = Variant(self.depth, 0, 0, truncates, samples, has_named_rules=False, has_drafts=False)
            for rows in row_buckets(most_rows):
                sizes = {Axis.ROWS: rows, Axis.SEQUENCES: 1, Axis.NODES: 1}
                yield StepShape(sizes, plain._replace(samples=samples or rows > 1))
            for sequences in range(1, min(self.max_sequences, most_rows) + 1):
                for size in self._tree_sizes(sequences):
                    if (rows := sequences * size) <= most_rows:
                        sizes = {Axis.ROWS: rows, Axis.SEQUENCES: sequences, Axis.NODES: rows, Axis.TREE_SIZE: size}
                        yield StepShape(sizes, plain._replace(has_drafts=size > 1))
                        if self.trees_vary and size == 1:  # The drafter may sit out.
                            yield StepShape(sizes, plain._replace(passes=0))

    def _tree_sizes(self, sequences: int) -> list[int]:
        """Even a fixed tree shrinks as its request nears the end."""
        if sequences == 1:
            return row_buckets(self.tree_size)
        return [1 if self.trees_vary else self.tree_size]
