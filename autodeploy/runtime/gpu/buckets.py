"""Pads a step's inputs to one of few shapes, each of which gets a CUDA graph, and cuts the padding from its results."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from autodeploy.core.asd import AsdLimits
from autodeploy.core.step import Accepted, Logprobs, Proposal, StepOutputs
from autodeploy.core.step_inputs import INPUT_SPECS, Axis, DraftLimits, DraftRow, Span, StepInputs, spec_of
from autodeploy.kernels.ops.follow_on import Follow
from autodeploy.kernels.ops.recurrent import FIRST_CHECKPOINT
from autodeploy.kernels.ops.sampling import Factors, Needs, Rule, Settings


def row_buckets(most: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on, up to `most`.

    From 512 on, each row of padding costs as much as a real one, so they rise by 256, or later by an eighth.
    """
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512]
    while sizes[-1] < most:
        sizes.append(sizes[-1] + max(256, 2 ** (sizes[-1].bit_length() - 1) // 8))
    return [*(size for size in sizes if size < most), most]


def _rounded(count: int, least: int = 1, factor: int = 2) -> int:
    """`least` times a power of `factor`. Nothing stays nothing."""
    while least < count:
        least *= factor
    return least if count else 0


def _num_tested(step: StepInputs) -> int:
    """The sequences under rejection sampling."""
    return int((step.column("settings", Settings, "rule") == Rule.RATIO_TEST).sum())


def _truncates(step: StepInputs) -> bool:
    """Whether any sequence samples with top-k, top-p or min-p."""
    factors = Factors(*step.factors.T)
    is_cut = (step.column("settings", Settings, "top_k") > 0) | (factors.top_p < 1) | (factors.min_p > 0)
    return bool(np.any(is_cut & (factors.temperature > 0)))


def _has_named_rules(step: StepInputs) -> bool:
    """ASD with no mismatches is the exact rule."""
    is_asd = step.column("asd_limits", AsdLimits, "max_mismatches") > 0
    return bool(np.any(is_asd | (step.column("settings", Settings, "rule") != Rule.EXACT)))


def _most_following(step: StepInputs, name: str) -> int:
    """The largest value in a column of `follows`, among the sequences that the device has yet to complete."""
    if step.follows is None:
        return 0
    return int(step.column("follows", Follow, name).max(where=step.column("follows", Follow, "source") >= 0, initial=0))


class Variant(NamedTuple):
    """What a graph depends on beside the shapes of its inputs. See `Program`."""

    passes: int
    ranked: int
    tested: int
    truncates: bool
    samples: bool = True
    has_named_rules: bool = True
    has_drafts: bool = True

    def sizes(self, *, keeps_logits: bool) -> dict[str, int]:
        """What launchers are told. Without `keeps_logits`, only the logprobs read the logits after sampling has."""
        wanted = {
            Needs.NOISE: self.samples,
            Needs.TRUNCATION: self.truncates,
            Needs.NAMED_RULES: self.has_named_rules,
            Needs.RATIO_TEST: self.tested,
            Needs.LOGPROBS: self.ranked,
            Needs.RAW_LOGITS: self.ranked or keeps_logits,
        }
        return self._asdict() | {"needs": Needs(sum(need for need, is_wanted in wanted.items() if is_wanted))}


def variant_of(step: StepInputs) -> Variant:
    """A step that prefills counts as one that samples, so that greedy prompts need no graphs of their own."""
    passes = 0
    if step.column("draft_plans", DraftRow, "max_draft_seq_len").any() or len(step.draft_backlog):
        passes = max(int(step.column("draft_plans", DraftRow, "depth").max()), 1)
    spans = Span(*step.spans.T)
    prefills = np.any(spans.first_index < spans.tree_start)
    return Variant(
        passes,
        ranked=_rounded(max(int(step.logprob_counts.max()), _most_following(step, "num_ranked")), 8, 4),
        tested=_rounded(_num_tested(step)),
        truncates=_truncates(step),
        samples=bool(prefills or step.column("factors", Factors, "temperature").any()),
        has_named_rules=_has_named_rules(step),
        has_drafts=bool(np.any(spans.first_index + spans.num_rows > spans.tree_start + 1)),
    )


Shapes = tuple[tuple[str, tuple[int, ...]], ...]
"""Each input's name and shape."""


def _shapes_of(arrays: Mapping[str, np.ndarray]) -> Shapes:
    return tuple([(name, array.shape) for name, array in arrays.items()])


def _axis_sizes(shapes: Shapes) -> dict[Axis | None, int]:
    sizes: dict[Axis | None, int] = defaultdict(int)
    for name, shape in shapes:
        for axis, size in zip(spec_of(name).axes, shape, strict=True):
            sizes[axis] = max(sizes[axis], size)
    return sizes


def _grown_shapes(shapes: Shapes, sizes: Mapping[Axis, int]) -> dict[str, tuple[int, ...]]:
    """Of the inputs that need padding."""
    grown = {}
    for name, shape in shapes:
        wanted = tuple(sizes[axis] if axis else size for axis, size in zip(spec_of(name).axes, shape, strict=True))
        if wanted != shape:
            grown[name] = wanted
    return grown


def _padded(step: StepInputs, grown_shapes: Mapping[str, tuple[int, ...]]) -> StepInputs:
    """Rows of padding belong to no sequence, and sequences of padding have no rows."""
    arrays = step.named()
    num_nodes = len(step.nodes)
    for name, shape in grown_shapes.items():
        spec, values = spec_of(name), arrays[name]
        grown = arrays[name] = np.empty(shape, values.dtype)
        grown[:] = Span(len(step.tokens), 0, 0, 0) if name == "spans" else spec.padding
        if spec.axes[0] is Axis.LOGIT_ROWS and len(values) > num_nodes:  # Its two parts are padded apart.
            grown[:num_nodes] = values[:num_nodes]
            grown[grown_shapes.get("nodes", step.nodes.shape)[0] :][: len(values) - num_nodes] = values[num_nodes:]
        else:
            grown[tuple(map(slice, values.shape))] = values
    padded = StepInputs.from_named(arrays)
    padded.follows = step.follows
    return padded


class Buckets:
    """The sizes that each axis is padded to. `least_pages` is the narrowest page table.

    Unless an engine `has_drafts`, its trees keep their one node, from which attention knows that no row is a draft.
    """

    def __init__(self, max_rows: int, least_pages: int, *, has_drafts: bool = True) -> None:
        self.rows = row_buckets(max_rows)
        # The least size, and the factor from one size to the next.
        self._ladders = {
            Axis.SEQUENCES: (1, 2),
            Axis.TREE_SIZE: (16 if has_drafts else 1, 4),
            Axis.TREE_DEPTH: (1, 32),
            Axis.PAGES: (max(least_pages, FIRST_CHECKPOINT), 4),  # Kernels read the earlier columns of any state table.
            Axis.LISTED_TOKENS: (1024, 4),
            Axis.BIASES: (1024, 4),
            Axis.TESTED_DRAFTS: (4, 4),
            Axis.BACKLOG: (16, 4),
            Axis.IMAGE_ROWS: (64, 4),
        }
        self._last: tuple[Shapes, dict[str, tuple[int, ...]]] = (), {}  # Most steps have the shapes of the one before.

    def pad(self, step: StepInputs) -> StepInputs:
        shapes = _shapes_of(step.named())
        if shapes != self._last[0]:
            self._last = shapes, _grown_shapes(shapes, self._bucket(_axis_sizes(shapes)))
        return _padded(step, self._last[1])

    def blank(self, sizes: Mapping[Axis, int], page_tables: Iterable[str]) -> StepInputs:
        """A step of padding alone. It costs as much memory as any other of these sizes, and writes to no cache."""
        row_types: dict[str, Any] = {"spans": Span, "settings": Settings, "factors": Factors, "asd_limits": AsdLimits}
        row_types |= {"draft_plans": DraftRow, "draft_limits": DraftLimits}
        values: dict[str, Any] = {name: [] for name in (*INPUT_SPECS, *page_tables)}
        values |= {name: [[0] * len(row_type._fields)] for name, row_type in row_types.items()}
        step = StepInputs.from_lists(values)
        shapes = _shapes_of(step.named())
        least = _axis_sizes(shapes)
        least.update(sizes.items())
        return _padded(step, _grown_shapes(shapes, self._bucket(least)))

    def _bucket(self, sizes: Mapping[Axis | None, int]) -> dict[Axis, int]:
        bucket = {axis: _rounded(sizes[axis], *ladder) for axis, ladder in self._ladders.items()}
        bucket[Axis.ROWS] = next(size for size in self.rows if size >= sizes[Axis.ROWS])
        bucket[Axis.NODES] = min(_rounded(sizes[Axis.NODES] or 1, 16, 4), bucket[Axis.ROWS])
        bucket[Axis.MASKS] = bucket[Axis.NODES] if sizes[Axis.MASKS] else 0
        bucket[Axis.PROMPT_ROWS] = bucket[Axis.ROWS] if sizes[Axis.PROMPT_ROWS] else 0
        bucket[Axis.LOGIT_ROWS] = bucket[Axis.NODES] + bucket[Axis.PROMPT_ROWS]
        return bucket


def unpad(outputs: StepOutputs, step: StepInputs) -> StepOutputs:
    """`step` holds the inputs before they were padded."""
    accepted, logprobs, regrets, proposal, hidden_states = outputs
    sequences = len(step.spans)
    nodes = len(step.nodes)
    if prompt_rows := len(step.prompt_tokens):
        logprobs = Logprobs(*(np.concatenate([x[:nodes], x[len(regrets) :][:prompt_rows]]) for x in logprobs))
    if proposal:
        trees = [table[:sequences] for table in proposal[:3]]
        probabilities = proposal.probabilities
        if len(probabilities):
            tested = _num_tested(step)
            probabilities = probabilities[: len(probabilities) // _rounded(tested) * tested]
        proposal = Proposal(trees[0], trees[1], trees[2], probabilities)
    accepted = Accepted(accepted.paths[:sequences], accepted.tokens[:sequences])
    if hidden_states is not None:
        hidden_states = hidden_states[: len(step.tokens)]
    return StepOutputs(accepted, logprobs, regrets[:nodes], proposal, hidden_states)
