"""Pads a step's inputs to one of few shapes, and cuts the padding from its results."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.core.asd import AsdLimits
from autodeploy.core.step import Accepted, Logprobs, PassInputs, Proposal, SamplerInputs, StepInputs, StepOutputs
from autodeploy.kernels.ops.sampling import Factors, Row, Rule, Settings

_NO_ROW = Row(request=-1, offset=0, depth=0)
_RULE = Settings._fields.index("rule")


def row_buckets(most: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on, up to `most`."""
    ladder = (size for power in range(most.bit_length()) for size in (2**power, 3 * 2**power // 2))
    return [*(size for size in sorted(set(ladder) - {3, 6, 12}) if size < most), most]


def _rounded(count: int, least: int = 1, factor: int = 2) -> int:
    """`least` times a power of `factor`. Nothing stays nothing."""
    while least < count:
        least *= factor
    return least if count else 0


def _grown(tensor: Tensor, *shape: int, fill: object = 0) -> Tensor:
    """Sizes that are not given stay."""
    values = tensor.numpy()
    if (shape := (*shape, *values.shape[len(shape) :])) == values.shape:
        return tensor
    grown = np.empty(shape, values.dtype)
    grown[:] = fill
    grown[tuple(map(slice, values.shape))] = values
    return torch.from_numpy(grown)


class Variant(NamedTuple):
    """What a graph depends on beside the shapes of its inputs. See `Program`."""

    passes: int
    ranked: int
    tested: int


def variant_of(step: StepInputs) -> Variant:
    plans, tested = step.draft_plans.numpy(), int((step.sampler.settings.numpy()[:, _RULE] == Rule.RATIO_TEST).sum())
    passes = max(int(plans[:, 1].max()), 1) if plans[:, 3].any() or len(step.draft_backlog) else 0
    return Variant(passes, _rounded(int(step.logprob_counts.numpy().max()), 8, 4), _rounded(tested))


class Buckets:
    """`least_pages` is the narrowest page table."""

    def __init__(self, max_rows: int, least_pages: int) -> None:
        self.rows, self._least_pages = row_buckets(max_rows), least_pages

    def pad(self, step: StepInputs) -> StepInputs:
        """Rows of padding belong to no request, and requests of padding have no rows."""
        target, sampler = step.target, step.sampler
        rows, requests = next(size for size in self.rows if size >= len(target.tokens)), _rounded(len(target.spans))
        nodes, given = len(sampler.rows), len(step.prompt_tokens)
        node_rows, given_rows = min(_rounded(nodes or 1, 16, 4), rows), rows * bool(given)

        def by_logits(values: Tensor) -> Tensor:
            padded = _grown(values[:nodes], node_rows + given_rows).clone() if given else _grown(values, node_rows)
            if given:
                padded[node_rows : node_rows + given] = values[nodes:]
            return padded

        def listed(values: Tensor, least: int, fill: int = 0) -> Tensor:
            return _grown(values, _rounded(len(values), least, 4), fill=fill)

        target = PassInputs(
            _grown(target.tokens, rows),
            _grown(target.positions, rows),
            _grown(target.spans, requests, fill=(len(target.tokens), 0, 0, 0)),
            by_logits(target.logit_rows),
            _grown(target.parents, requests, _rounded(target.parents.shape[1], 16, 4), fill=-1),
            _grown(target.pages, requests, _rounded(target.pages.shape[1], self._least_pages, 4), fill=-1),
        )
        sampler = SamplerInputs(
            _grown(sampler.rows, node_rows, fill=_NO_ROW),
            _grown(sampler.suffixes, node_rows, _rounded(sampler.suffixes.shape[1], 1, 32), fill=-1),
            _grown(sampler.settings, requests),
            _grown(sampler.factors, requests),
            listed(sampler.token_lists, 1024),
            listed(sampler.biases, 1024),
            _grown(sampler.masks, node_rows * bool(len(sampler.masks))),
            _grown(sampler.asd_limits, requests),
            listed(sampler.draft_probs, 4),
        )
        drafting = (
            _grown(step.draft_plans, requests),
            listed(step.draft_backlog, 16),
            _grown(step.draft_limits, requests),
        )
        images = listed(step.image_rows, 64, -1), listed(step.image_states, 64)
        return StepInputs(
            target, sampler, by_logits(step.logprob_counts), _grown(step.prompt_tokens, given_rows), *drafting, *images
        )

    def blank(self, rows: int, requests: int) -> StepInputs:
        """A step of padding alone. It costs as much memory as any other with these rows, and writes to no cache."""

        def ints(*shape: int, fill: int = 0) -> Tensor:
            return torch.full(shape, fill)

        tables = ints(requests, 1, fill=-1), ints(requests, 1, fill=-1)
        target = PassInputs(ints(rows), ints(rows), ints(requests, 4), ints(rows), *tables)
        sampler = SamplerInputs(
            torch.tensor([_NO_ROW] * rows),
            ints(rows, 1, fill=-1),
            ints(requests, len(Settings._fields)),
            torch.zeros(requests, len(Factors._fields)),
            ints(1),
            torch.zeros(1),
            torch.zeros(0, 1, dtype=torch.int32),
            torch.zeros(requests, len(AsdLimits._fields)),
            torch.zeros(0, 1),
        )
        drafting = ints(requests, 6), ints(0), torch.zeros(requests, 2)
        step = self.pad(StepInputs(target, sampler, ints(rows), ints(0), *drafting, ints(0), torch.zeros(0, 1)))
        step.target.spans.zero_()
        return step


def trim(outputs: StepOutputs, step: StepInputs) -> StepOutputs:
    """`step` holds the inputs before they were padded."""
    accepted, logprobs, regrets, proposal, features = outputs
    requests, nodes, given = len(step.target.spans), len(step.sampler.rows), len(step.prompt_tokens)
    if given:
        logprobs = Logprobs(*(torch.cat([x[:nodes], x[len(regrets) :][:given]]) for x in logprobs))
    if proposal:
        probabilities = proposal.probabilities
        if len(probabilities):
            tested = int((step.sampler.settings[:, _RULE] == Rule.RATIO_TEST).sum())
            probabilities = probabilities[: len(probabilities) // _rounded(tested) * tested]
        proposal = Proposal(
            proposal.tokens[:requests], proposal.parents[:requests], proposal.scores[:requests], probabilities
        )
    accepted = Accepted(accepted.paths[:requests], accepted.tokens[:requests])
    features = None if features is None else features[: len(step.target.tokens)]
    return StepOutputs(accepted, logprobs, regrets[:nodes], proposal, features)
