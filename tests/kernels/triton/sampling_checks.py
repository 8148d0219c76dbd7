"""Sampling on a vocabulary of several blocks, and acceptance in one launch. Each check takes a device."""

import math
import random

import torch

from autodeploy.kernels import ops, table
from autodeploy.kernels.ops.sampling import Factors, Needs, Row, Rule, Settings
from autodeploy.kernels.ops.verify import accept_trees
from autodeploy.kernels.triton.vocabulary import Blocks
from tests.kernels.cases import ints, results

_WIDTH = 2501  # Two blocks and a part of one.


def _logits(rows, width=_WIDTH):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0)) * 3


def _on_gpu(op, args, device, **told):
    moved = [arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args]
    return [result.cpu() for result in results(lambda *given: table.run(op, table.GPU, *given, **told), op, moved)]


def _assert_matches_its_reference(op, args, device):
    """Its integers must be equal."""
    for actual, expected in zip(_on_gpu(op, args, device), results(ops.REFERENCES[op], op, args), strict=True):
        atol, rtol = (1e-5, 2e-6) if actual.is_floating_point() else (0, 0)
        torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, equal_nan=True)


def _assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def _awkward_logits():
    x = _logits(8)
    assert Blocks.of(x)[1:3] == (1024, 3)
    x[0, [2500, 1024, 1023, 2048]] = 20  # A tie across all blocks.
    x[1, 1030:1070] += 30  # One block holds all that is ranked.
    x[2, 2500] = math.nan
    x[3] = -math.inf
    x[4, :2498] = -math.inf  # Fewer are possible than are ranked.
    x[5, 1500] = math.inf
    x[6] = -x[6].abs()
    x[6, [7, 2100]] = torch.tensor([-0.0, 0.0])
    x[7, :1024] -= 200  # A block's weight vanishes beside the row's.
    return x


def rankings_join_their_blocks(count, device):
    x = _awkward_logits()
    counts = ints([count, count, 2, 2, count, 1, 3, 1])
    token_map = torch.arange(_WIDTH).flip(0)
    _assert_matches_its_reference(ops.top_logprobs, (x, counts, False), device)
    _assert_matches_its_reference(ops.rank_drafts, (x[:, :2100], token_map[:2100], count), device)


def a_token_is_chosen_and_scored_across_blocks(device):
    x = _awkward_logits()
    _assert_matches_its_reference(ops.argmax, (x,), device)
    tokens = ints([2048, 5, 0, 0, 1100, 0]), ints([2100, 3])
    _assert_matches_its_reference(ops.token_logprobs, (x, ints([1] * 8), *tokens, False), device)


def logits_are_reported_in_place_of_logprobs(device):
    x = _awkward_logits()
    for count in (5, 33):
        _assert_matches_its_reference(ops.top_logprobs, (x, ints([count] * 8), True), device)
    tokens = ints([2048, 5, 0, 0, 1100, 0]), ints([2100, 3])
    _assert_matches_its_reference(ops.token_logprobs, (x, ints([1] * 8), *tokens, True), device)


def processed_rows_are_kept_across_blocks(centred, device):
    """Only a row with a count changes. The last processed one is padding, and a prompt's row follows."""
    temperatures = [0.7, 1e-38, 1, 1, 2, 1, 0, 1]
    rows = ints([Row(request, 0, 0) for request in (*range(7), -1)])
    tables = ints([[0] * len(Settings._fields)] * 8), torch.tensor(list(map(Factors, temperatures)))
    args = _logits(9), _awkward_logits(), rows, *tables, ints([1] * 7 + [0, 1]), centred
    _assert_matches_its_reference(ops.keep_processed, args, device)


def a_real_vocabulary_is_ranked(device):
    """Qwen3.5's, whose blocks are longer, with a tie between the first and the last."""
    x = _logits(1, 248320)
    x[0, [248319, 9]] = 16
    _assert_matches_its_reference(ops.argmax, (x,), device)
    ids, logprobs = _on_gpu(ops.top_logprobs, (x, ints([3]), False), device)
    assert ids.tolist() == [[9, 248319, int(x.topk(3).indices[0, 2])]]
    torch.testing.assert_close(logprobs, x.double().log_softmax(1).gather(1, ids).float(), atol=2e-6, rtol=0)


def logprobs_ignore_the_batch_and_its_widest_request(device):
    x = _logits(3)
    ids, logprobs = _on_gpu(ops.top_logprobs, (x[2:], ints([3]), False), device)
    for ranked in (8, 32, 128):
        together = _on_gpu(ops.top_logprobs, (x, ints([0, 8, 3]), False), device, ranked=ranked)
        _assert_same_bits([result[2:, :3] for result in together], [ids, logprobs])
    scored = _on_gpu(ops.token_logprobs, (x, ints([0, 1, 1]), ints([0, 0]), ids[:, 1], False), device)
    _assert_same_bits([result[2] for result in scored], [logprobs[0, 1], ints(2)])


def _sampling():
    """A row for each request. All have biases, a forbidden stop, and a history whose tokens repeat in each block."""
    requests = [
        (Rule.EXACT, 0, Factors(0, 1, 0, 1.3, 0.5, -0.25)),
        (Rule.EXACT, 2, Factors(0.7, 0.99)),
        (Rule.RATIO_TEST, 0, Factors(1.5, 1, 0, 0.8, 0.01)),
    ]
    history = random.Random(0).choices([3, 8, 11, 1024, 1500, 2500, *range(2000, 2400)], k=2100)
    lists, biases = ints([8, 2499, 1500, *history]), torch.tensor([4.0, -2.0])
    lengths = len(history), 700, len(history) + 9
    settings = ints([Settings(5, 0, rule, top_k, *lengths, 0, 0, 2, 1, len(history)) for rule, top_k, _ in requests])
    factors = torch.tensor([numbers for *_, numbers in requests])
    rows, suffixes = ints([Row(request, 2, 2) for request in range(3)]), ints([[3, 77, -1]] * 3)
    return rows, suffixes, settings, factors, lists, biases, None, None, None


def settings_and_noise_reach_every_block(device):
    rows, _, settings, factors, *_ = tables = _sampling()
    _assert_matches_its_reference(ops.process_logits, (_logits(3), *tables), device)
    processed = ops.REFERENCES[ops.process_logits](_logits(3), *tables)
    for drafting in (False, True):
        _assert_matches_its_reference(ops.add_noise, (processed, rows, settings, factors, None, drafting), device)


def _assert_truncates_as_its_reference(requests, device):
    """Each request is a row of logits, its top-k and its factors. The same entries must be left."""
    logits = torch.stack([x for x, _, _ in requests])
    rows, suffixes = ints([Row(request, 0, 0) for request in range(len(logits))]), ints([[-1]] * len(logits))
    settings = ints([Settings(*[0] * len(Settings._fields))._replace(top_k=top_k) for _, top_k, _ in requests])
    factors = torch.tensor([numbers for *_, numbers in requests])
    args = logits, rows, suffixes, settings, factors, ints([]), torch.empty(0), None, None, None
    _assert_same_bits(_on_gpu(ops.process_logits, args, device), [ops.REFERENCES[ops.process_logits](*args)])


def thresholds_are_found_among_near_and_equal_logits(device):
    [x] = _logits(1)
    crowded = 100 + x / 8  # Hundreds share the bits that are settled by blocks.
    masked = x.where(torch.arange(_WIDTH) % 500 == 0, -math.inf)
    requests = [
        (crowded, 300, Factors(1)),
        (crowded, 0, Factors(1, 0.5)),
        (-crowded, 900, Factors(0.7, 0.6)),
        (x.round(), 20, Factors(1, 0.95)),
        (x, 1, Factors(1, 0.5)),
        (x, 400, Factors(2, 0.9, 0.05)),
        (masked, 50, Factors(1)),
        (masked, 50, Factors(3, 0.8)),
        (x.where(x < 9, math.nan), 5, Factors(1, 0.5)),
    ]
    _assert_truncates_as_its_reference(requests, device)


def a_row_is_truncated_when_too_many_are_gathered(device):
    [x] = _logits(1, 17000)
    crowded = 100.25 + (x * 2).round() / 256
    _assert_truncates_as_its_reference([(crowded, 0, Factors(1, 0.5)), (x, 16900, Factors(1, 0.7))], device)


def logits_are_overwritten_only_where_nobody_needs_them(device):
    tables = [None if tensor is None else tensor.to(device) for tensor in _sampling()]
    logits = _logits(3).to(device)
    copy = table.run(ops.process_logits, table.GPU, logits, *tables, needs=Needs.NOISE | Needs.RAW_LOGITS)
    _assert_same_bits(logits.cpu(), _logits(3))
    in_place = table.run(ops.process_logits, table.GPU, logits, *tables, needs=Needs.NOISE)
    _assert_same_bits([in_place, logits], [copy, copy])


def one_launch_accepts_as_the_four_ops_do(width, device):
    """Over two tokens, so that paths are long and siblings are alike. The target may also have failed to choose."""
    rng = random.Random(width)
    tokens, chosen, spans, parents = [], [], [], []
    for prefill, nodes in [(3, 1), (0, width), (2, 0), (0, 0), *[(0, rng.randint(1, width)) for _ in range(8)]]:
        spans.append([len(tokens), prefill + nodes, 5, 5 + prefill + (4 if nodes == 0 else 0)])
        tokens += rng.choices(range(2), k=prefill + nodes)
        chosen += rng.choices([-1, 0, 1], [1, 9, 9], k=nodes)
        parents.append([rng.randrange(node // 3, node) if 0 < node < nodes else -1 for node in range(width)])
    args = tuple(map(ints, (tokens, chosen, spans, parents)))
    paths, _ = expected = accept_trees(*args)
    assert (paths >= 0).sum(1).max() >= min(width, 4)
    _assert_same_bits(_on_gpu(accept_trees, args, device), list(expected))


CASES = [
    (rankings_join_their_blocks, 5),
    (rankings_join_their_blocks, 33),
    (a_token_is_chosen_and_scored_across_blocks,),
    (logits_are_reported_in_place_of_logprobs,),
    (processed_rows_are_kept_across_blocks, False),
    (processed_rows_are_kept_across_blocks, True),
    (a_real_vocabulary_is_ranked,),
    (logprobs_ignore_the_batch_and_its_widest_request,),
    (settings_and_noise_reach_every_block,),
    (thresholds_are_found_among_near_and_equal_logits,),
    (a_row_is_truncated_when_too_many_are_gathered,),
    (logits_are_overwritten_only_where_nobody_needs_them,),
    (one_launch_accepts_as_the_four_ops_do, 1),
    (one_launch_accepts_as_the_four_ops_do, 16),
    (one_launch_accepts_as_the_four_ops_do, 70),
]
"""Each check, and its settings."""
