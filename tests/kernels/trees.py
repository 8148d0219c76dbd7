"""Arguments for the acceptance ops, by name."""

import functools
import random

import torch

from autodeploy.kernels import ops
from tests.kernels.cases import results

SAMPLE = ops.tree_speculative_sampling_target_only
LINKS = ("retrive_index", "retrive_next_token", "retrive_next_sibling")


def in_order(op, named):
    return [named[spec.name] for spec in op._schema.arguments]


def assert_matches_reference(run, op, args):
    actual, expected = results(functools.partial(run, op), op, args), results(ops.REFERENCES[op], op, args)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    return actual


def random_parents(rng, requests, nodes):
    """Bushy and stringy trees, some of them padded."""
    rows = []
    for _ in range(requests):
        size, reach = rng.choice([nodes, rng.randint(1, nodes)]), rng.choice([1, 3, nodes])
        rows.append(
            [-1] + [rng.randrange(max(node - reach, 0), node) for node in range(1, size)] + [-1] * (nodes - size)
        )
    return torch.tensor(rows)


def problem(parents, candidates, target_probs, steps, generator, index_type=torch.int64):
    requests, nodes = parents.shape
    links = dict(zip(LINKS, ops.build_tree(parents)[1:], strict=True))
    indices = {**links, "candidates": candidates, "target_predict": target_probs.argmax(2)}
    return {
        "predicts": torch.full((requests * nodes,), -1, dtype=torch.int32),
        "accept_index": torch.full((requests, steps), -1, dtype=torch.int32),
        "accept_token_num": torch.full((requests,), -1, dtype=torch.int32),
        **{name: tensor.to(index_type) for name, tensor in indices.items()},
        "uniform_samples": torch.rand(requests, nodes, generator=generator),
        "target_probs": target_probs,
        "draft_probs": torch.zeros_like(target_probs),
        **{"threshold_single": 1.0, "threshold_acc": 1.0, "deterministic": True},
        "uniform_samples_for_final_sampling": torch.rand(requests, generator=generator),
    }


def random_problem(seed):
    """Sizes straddle the 256 threads of a block. A few tokens hold most of the probability, so drafts are accepted."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    requests, nodes = rng.randint(1, 4), rng.choice([1, 2, 7, 20, 64, 300])
    vocabulary = rng.choice([3, 20, 255, 257, 1500])
    likely = torch.randperm(vocabulary, generator=generator)[:3]
    logits = torch.randn(requests, nodes, vocabulary, generator=generator)
    logits[..., likely] += 7
    candidates = likely[torch.randint(3, (requests, nodes), generator=generator)]
    index_type = rng.choice([torch.int32, torch.int64])
    named = problem(
        random_parents(rng, requests, nodes), candidates, logits.softmax(2), rng.randint(1, 9), generator, index_type
    )
    if seed % 3 == 0:
        named |= {"threshold_single": rng.random(), "threshold_acc": rng.random()}
    if seed % 4 == 0:  # Slots may lie anywhere.
        named["retrive_index"] = torch.randperm(requests * nodes, generator=generator).view(requests, nodes)
    return named


def sglang_example():
    """The example that sgl_kernel's users know."""
    certain = torch.tensor([[3, 18, 18, 4, 5, 18], [11, 18, 18, 18, 12, 18]])
    probabilities = torch.nn.functional.one_hot(certain, 20).float()
    chains, generator = torch.arange(-1, 5).repeat(2, 1), torch.Generator().manual_seed(0)
    candidates = torch.tensor([[0, 1, 2, 3, 4, 5], [7, 8, 9, 10, 11, 12]])
    return problem(chains, candidates, probabilities, 4, generator, torch.int32) | {
        "retrive_next_token": torch.tensor([[1, 2, -1, 4, 5, -1], [4, 2, 3, -1, 5, -1]], dtype=torch.int32),
        "retrive_next_sibling": torch.tensor([[-1, 3, -1, -1, -1, -1], [-1, -1, -1, -1, 1, -1]], dtype=torch.int32),
    }
