"""Gives each step its trees and its orders for the drafter, and takes in what the step found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.nn import functional

from autodeploy.core.interfaces import Drafter
from autodeploy.core.speculative import DecodingConfig
from autodeploy.core.step import Scored, Tree
from autodeploy.runtime.drafting.calibration import Bias, Calibration
from autodeploy.runtime.drafting.candidates import Candidate, merge, tree_of
from autodeploy.runtime.drafting.meter import StepMeter
from autodeploy.runtime.drafting.planner import Planner, Reader
from autodeploy.runtime.drafting.suffixes import SuffixDrafter, SuffixIndex
from autodeploy.runtime.drafting.watch import DrafterWatch
from autodeploy.runtime.request import Request
from autodeploy.runtime.scheduler import DraftOrder, Scheduler, Work

_NAMED_RULE_DEPTH = 4
_SUFFIX_DRAFTS = 32
_USUAL_ANSWER = 128  # Tokens.


@dataclass
class _Drafts:
    """What is kept for a request that speculates."""

    index: SuffixIndex | None
    bias: Bias = field(default_factory=Bias.for_a_request)
    candidates: Sequence[Candidate] = ()  # For its next step, if it is planned.
    unjudged: list[Candidate] = field(default_factory=list)  # Where its tokens have led in earlier trees.
    first_draft: int | None = None


class Coordinator:
    """Requests under a named rule get drafts that depend on them alone, since their output depends on the drafts."""

    def __init__(
        self, config: DecodingConfig, drafter: Drafter | None, scheduler: Scheduler, vocab_size: int, meter: StepMeter
    ) -> None:
        self._config, self._drafter, self._scheduler = config, drafter, scheduler
        self._vocab_size, self._meter = vocab_size, meter
        self._suffixes = SuffixDrafter(config.suffixes) if config.suffixes else None
        bounds = (drafter.shape.depth, drafter.shape.beam) if drafter else (0, 0)
        self.planner = Planner(*bounds, meter.buckets) if config.is_automatic else None
        self._given_depth = _given_suffix_depth(config, drafter)
        self.watch, self._calibration = DrafterWatch(), Calibration()
        self._drafts: dict[Request, _Drafts] = {}
        self._limit: float = math.inf

    def plan(self, batch: list[Work]) -> list[Work]:
        """Completes what the scheduler chose."""
        self._meter.start(batch)
        for request in [request for request in self._drafts if request.finished]:
            del self._drafts[request]
            if self._suffixes:
                self._suffixes.share(request.tokens)
        self._limit = self._config.depth_limit(len(self._scheduler.running))
        if self.planner:
            self.planner.revise(self._scheduler.demand)
        batch = self._add_drafts(batch, self.planner) if self.planner else [self._within_limit(w) for w in batch]
        return self._add_orders(batch, self._drafter) if self._drafter else batch

    def propose(self, work: Work, new: int, model: Scored | None, probabilities: torch.Tensor | None) -> None:
        """Prepares the next tree of a request that speculates, and has just gained `new` tokens."""
        request = work.request
        if (own := self._drafts.get(request)) is None:
            own = self._drafts[request] = _Drafts(SuffixIndex(request.job.max_length) if self._suffixes else None)
        self.watch.add(request, own.first_draft, request.tokens[-new])
        own.first_draft = model.tree.tokens[1] if model and len(model.chances) > 1 else None
        if request.finished:
            return None
        if self._is_planned(request):
            self._gather(request, own, new, model)
            return request.propose(request.tree)
        tree = model.tree if model else request.tree
        if request.params.acceptance_rule == "exact":
            suffix = self._look_up(request, own, spent=len(tree.tokens) - 1)
            tree = tree.joined(suffix.tree) if suffix else tree
        elif not self._drafter and (suffix := self._look_up(request, own, alone=True)):
            tree = suffix.tree
            if request.params.ratio_test:
                probabilities = functional.one_hot(torch.tensor(tree.tokens), self._vocab_size)[1:].float()
        return request.propose(tree, probabilities)

    def finish(self, batch: list[Work]) -> None:
        """Tells the planner what the step cost."""
        if self.planner:
            self.planner.observe(*self._meter.stop(batch))

    def _is_planned(self, request: Request) -> bool:
        return self.planner is not None and request.params.acceptance_rule == "exact"

    def _look_up(self, request: Request, own: _Drafts, *, spent: int = 0, alone: bool = False) -> Scored | None:
        if not (self._suffixes and own.index and (options := self._config.suffixes)):
            return None
        depth = self._given_depth or (_NAMED_RULE_DEPTH if alone else _SUFFIX_DRAFTS)
        # The last token needs no draft, and the cache need not have room beyond it.
        drafts = min(options.max_total_draft_tokens or depth, request.job.max_length - 1 - len(request.tokens) - spent)
        depth = depth if alone else int(min(depth, self._limit))
        return self._suffixes.draft(own.index, request.tokens, drafts, depth, alone=alone) if depth else None

    def _gather(self, request: Request, own: _Drafts, new: int, model: Scored | None) -> None:
        assert self.planner is not None
        if not self._suffixes and len(request.tokens) >= self._scheduler.prefixes.feeding_limit(request):
            own.candidates = ()
            return
        followed = (node.follow(request.tokens[-new:]) for node in own.unjudged)
        own.unjudged = [node for node in followed if node]
        suffix = self._look_up(request, own)
        own.candidates = merge(request.tokens[-1], model, suffix, self._calibration, own.bias, self.planner.floor)
        own.unjudged.append(own.candidates[0])
        self.planner.outlook.add(own.candidates, with_model=model is not None)
        if model:
            self._meter.has_drafted(new, model.tree)

    def _with_tree(self, work: Work, tree: Tree) -> Work:
        try:
            work.request.propose(tree)
        except BaseException as error:  # A grammar's failure reaches this caller alone.
            work.request.end(error=error)
            return work
        return work._replace(tree=work.request.tree)

    def _within_limit(self, work: Work) -> Work:
        """The tree may have been drafted in a smaller batch."""
        if len(work.tree.tokens) - 1 <= self._limit or work.request.params.acceptance_rule != "exact":
            return work
        kept = [node for node, depth in enumerate(work.tree.depths()) if depth <= self._limit]
        return self._with_tree(work, work.tree.only(kept))

    def _add_drafts(self, batch: list[Work], planner: Planner) -> list[Work]:
        offers = {
            index: [node for node in own.candidates if node.level <= self._limit]
            for index, work in enumerate(batch)
            if self._limit and work.tree.tokens and (own := self._drafts.get(work.request)) and own.candidates
        }
        if not offers:
            return batch
        rows, batch = sum(work.rows for work in batch), list(batch)
        chances = [[node.chance for node in nodes[1:]] for nodes in offers.values()]
        is_steady = not self._meter.is_new and not any(work.chunk for work in batch)
        counts = planner.drafts(chances, rows, self._scheduler.max_num_tokens - rows, is_steady=is_steady)
        for (index, nodes), count in zip(offers.items(), counts, strict=True):
            if count and self._scheduler.make_room(batch[index].request, 1 + count):
                batch[index] = self._with_tree(batch[index], tree_of(nodes, count, self._vocab_size))
        return batch

    def _depths(self, readers: list[Request], drafter: Drafter) -> dict[Request, int]:
        shape = drafter.shape
        named = min(shape.depth, _NAMED_RULE_DEPTH) if self.planner else shape.depth
        exact = [request for request in readers if request.params.acceptance_rule == "exact"]
        depths = [shape.depth] * len(exact)
        if self.planner and self._limit:
            depths = self.planner.depths({request: _as_reader(request, drafter) for request in exact})
        limited = {request: int(min(depth, self._limit)) for request, depth in zip(exact, depths, strict=True)}
        return dict.fromkeys(readers, named) | limited

    def _add_orders(self, batch: list[Work], drafter: Drafter) -> list[Work]:
        prefixes, allowed = self._scheduler.prefixes, self._scheduler.max_num_tokens
        limits = {work.request: prefixes.feeding_limit(work.request) for work in batch}
        depths = self._depths([request for request, limit in limits.items() if len(request.tokens) < limit], drafter)
        ordered = []
        for work in batch:
            request, order = work.request, DraftOrder()
            if depths.get(request) or (request in depths and not prefixes.may_lag(request)):
                missed = max(request.cached - request.draft_cached, 0)
                backlog = min(missed, allowed)
                allowed -= backlog
                self._meter.will_read(backlog + work.chunk)
                limit = limits[request] if backlog == missed else 0
                order = DraftOrder(limit, backlog, depths[request], reads_root=drafter.reads_tokens_alone)
                if self.planner and order.depth:
                    order = self._shaped(order, work, self.planner, drafter)
            ordered.append(work._replace(order=order))
        return ordered

    def _shaped(self, order: DraftOrder, work: Work, planner: Planner, drafter: Drafter) -> DraftOrder:
        if not self._is_planned(work.request):
            return order._replace(is_chain=True)
        may_branch = self._scheduler.make_room(work.request, len(work.tree.tokens), 1 + drafter.shape.fed)
        return order._replace(min_score=planner.min_score, is_chain=not may_branch)


def _given_suffix_depth(config: DecodingConfig, drafter: Drafter | None) -> int | None:
    if config.suffixes and (depth := config.suffixes.max_draft_len or config.max_draft_len):
        return depth
    return drafter.shape.depth if drafter and not config.is_automatic else None


def _as_reader(request: Request, drafter: Drafter) -> Reader:
    length = len(request.tokens)
    to_come = min(request.job.max_length - length, max(length - len(request.job.prompt), _USUAL_ANSWER))
    return Reader(length - request.draft_cached if drafter.reads_tokens_alone else 0, to_come)
