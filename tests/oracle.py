"""Hooks around an engine's step: a recorder, and a drafter that knows the answer."""

import copy

import numpy as np

from tests.models import engine_of


def record_steps(llm):
    """Returns a list that receives the inputs of every step."""
    engine, steps = engine_of(llm), []
    real = engine.runner.execute

    def step(inputs):
        steps.append(copy.deepcopy(inputs))
        return real(inputs)

    engine.runner.execute = step
    return steps


def record_offers(llm):
    """Returns a list that receives a sequence's tokens, its next drafts and the drafter's probability for each."""
    drafts, offers = engine_of(llm).spec_decode.drafts, []
    real = drafts.renew

    def renew(batch, *args):
        findings = real(batch, *args)
        for sequence, has_looked in zip(batch.sequences, batch.has_looked, strict=True):
            if has_looked and sequence.row.num_candidates > 1:
                offers.append((sequence.tokens, drafts.tree(sequence), drafts.nodes(sequence)["model_prob"].tolist()))
        return findings

    drafts.renew = renew
    return offers


def install_oracle(llm, sequences, grow, spare_nodes=12):
    """Replaces the drafts of an engine that has a drafter.

    `sequences` are whole reference outputs, prompts included, that differ in their first token. `grow(future)`
    gets a request's true next tokens, and returns the `(token, parent)` of each node after the root.
    """
    engine, by_first_token = engine_of(llm), {sequence[0]: sequence for sequence in sequences}
    real = engine.runner.execute

    def step(inputs):
        outputs = real(inputs)
        tokens, parents = (np.full((len(inputs.spans), 1 + spare_nodes), -1) for _ in range(2))
        for row, sequence in enumerate(engine.in_flight):
            known = by_first_token[sequence.tokens[0]]
            at = len(sequence.tokens) - 1 + int((outputs.accepted.paths[row] >= 0).sum())
            if at < len(known):
                nodes = [(known[at], -1), *grow(known[at + 1 :])]
                tokens[row, : len(nodes)], parents[row, : len(nodes)] = np.array(nodes).T
        proposal = outputs.proposal._replace(tokens=tokens, parents=parents, scores=np.zeros(tokens.shape, np.float32))
        return outputs._replace(proposal=proposal)

    engine.runner.execute = step


def chain(tokens):
    return [(token, parent) for parent, token in enumerate(tokens)]


def wrong(token):
    return (token + 1) % 256


def last_branch(future, depth=4):
    """Three children at each level, of which the last is right."""
    nodes, parent = [], 0
    for token in future[:depth]:
        nodes += [(wrong(token), parent), (wrong(wrong(token)), parent), (token, parent)]
        parent = len(nodes)
    return nodes
