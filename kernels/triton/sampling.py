"""From logits to what a request draws from."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.ops.sampling import Needs
from autodeploy.kernels.triton import tables as t
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Count, Value, implements, kernel, lanes, launch, stride
from autodeploy.kernels.triton.ranking import INF, is_finite, value_of
from autodeploy.kernels.triton.tables import described
from autodeploy.kernels.triton.truncation import truncate
from autodeploy.kernels.triton.vocabulary import Blocks, best_keys, block_columns, load_block, row_key, this_row
from triton.language import constexpr

_IN_PROMPT = constexpr(2**30)
_LARGEST = constexpr(torch.finfo(torch.float32).max)
_ADJUSTED_AT_ONCE = 256  # Rows, each of which has room for a count for every token.
_MOST_SHARES = 8  # Of a row that is adjusted. The program of each reads all of the request's tokens.
_MOST_LISTED = 2048  # The tokens that it reads at once.


@kernel
def _restrict(
    out: Value, logits: Value, rows: Value, masks: Value, token_map: Value, mask_words: Count, STRIDE: constexpr,
    BLOCKS: constexpr,
) -> None:  # fmt: skip
    """`out` may be `logits`. A step without grammars has no `mask_words`, and runs the same binary."""
    wait_for_inputs()
    row, columns = this_row(), block_columns(BLOCKS)
    x, _ = load_block(logits, STRIDE, BLOCKS)
    is_inside = columns < BLOCKS.width
    if token_map is not None:
        x = tl.where(tl.load(token_map + columns, is_inside) < 0, -INF, x)
    if masks is not None:
        mask = tl.load(rows + row * t.ROW + t.MASK)
        words = tl.load(masks + mask * mask_words + columns // 32, is_inside & (mask >= 0) & (mask_words > 0), -1)
        x = tl.where((words >> columns % 32) & 1 == 0, -INF, x)
    tl.store(out + row * BLOCKS.width + columns, x, is_inside)


@triton.jit
def _columns_of(
    tokens: Value, columns: Value, KNOWN: constexpr, WIDTH: constexpr, SHARES: constexpr
) -> tuple[Value, Value]:
    """Each token's column, and whether it has one in this program's share of them."""
    found = tokens
    if columns is not None:
        found = tl.load(columns + found, (found >= 0) & (found < KNOWN), -1)
    return found.to(tl.int32), (found >= 0) & (found < WIDTH) & (found.to(tl.int32) % SHARES == tl.program_id(1))


@triton.jit
def _penalised(values: Value, seen: Value, numbers: Value) -> Value:
    repetition, count = tl.load(numbers + t.REPETITION), seen & (_IN_PROMPT - 1)
    values = tl.where(values > 0, values / repetition, values * repetition)
    return values - tl.where(count > 0, tl.load(numbers + t.FREQUENCY) * count + tl.load(numbers + t.PRESENCE), 0.0)


@kernel
def _adjust(
    out: Value, marks: Value, rows: Value, suffixes: Value, settings: Value, factors: Value, token_lists: Value,
    biases: Value, columns: Value, suffix_length: Count, KNOWN: constexpr, WIDTH: constexpr, SHARES: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """Biases, the minimum length and penalties. It touches only the columns of the tokens that are listed.

    Penalties go over the history three times: to clear its tokens' marks, to count them, and to take each count once.
    """
    wait_for_inputs()
    row, lane = this_row(), tl.arange(0, BLOCK)
    record, setting, numbers, _ = described(rows, settings, factors, row)
    if tl.load(record + t.REQUEST) < 0:
        return
    x, marks, tokens = out + row * WIDTH, marks + row * WIDTH, token_lists + tl.load(setting + t.FIRST_ID)
    biased, stops, history = tl.load(setting + t.BIASED), tl.load(setting + t.STOPS), tl.load(setting + t.HISTORY)
    for start in range(0, biased, BLOCK):
        at = start + lane
        found, is_found = _columns_of(tl.load(tokens + at, at < biased, -1), columns, KNOWN, WIDTH, SHARES)
        bias = tl.load(biases + tl.load(setting + t.FIRST_BIAS) + at, is_found)
        raised = tl.load(x + found, is_found) + bias
        tl.debug_barrier()
        tl.store(x + found, raised, is_found)
    tl.debug_barrier()
    if tl.load(setting + t.LENGTH) + tl.load(record + t.OFFSET) < tl.load(setting + t.MIN_LENGTH):
        for start in range(0, stops, BLOCK):
            at = start + lane
            found, is_found = _columns_of(tl.load(tokens + biased + at, at < stops, -1), columns, KNOWN, WIDTH, SHARES)
            tl.store(x + found, -INF, is_found)
    if history > 0:
        prompt, length = tl.load(setting + t.PROMPT_LENGTH), history + suffix_length
        committed, suffix = tokens + biased + stops, suffixes + row * suffix_length
        for sweep in tl.static_range(3):
            for start in range(0, length, BLOCK):
                at = start + lane
                drafted = tl.load(suffix + (at - history), (at >= history) & (at < length), -1)
                seen_tokens = tl.where(at < history, tl.load(committed + at, at < history), drafted)
                found, is_found = _columns_of(seen_tokens, columns, KNOWN, WIDTH, SHARES)
                if sweep == 0:
                    tl.store(marks + found, 0, is_found)
                elif sweep == 1:
                    tl.atomic_or(marks + found, _IN_PROMPT, is_found & (at < prompt), sem="relaxed")
                    tl.atomic_add(marks + found, 1, is_found & (at >= prompt), sem="relaxed")
                else:
                    seen = tl.atomic_xchg(marks + found, 0, is_found, sem="relaxed")
                    is_first = is_found & (seen != 0)
                    tl.store(x + found, _penalised(tl.load(x + found, is_first, 0.0), seen, numbers), is_first)
            tl.debug_barrier()


@implements(ops.process_logits, sized_by="needs")
def process_logits(
    logits: Tensor,
    rows: Tensor,
    suffixes: Tensor,
    settings: Tensor,
    factors: Tensor,
    token_lists: Tensor,
    biases: Tensor,
    masks: Tensor | None,
    token_map: Tensor | None,
    columns: Tensor | None,
    needs: Needs = Needs.ALL,
) -> Tensor:
    """Either of `logits` and `rows` may have the more padding.

    The result is a copy only if the step `needs` the raw logits, and would otherwise change them.
    """
    count, width, blocks = min(len(logits), len(rows)), logits.shape[1], Blocks.of(logits)
    words = masks.shape[1] if masks is not None and len(masks) else 0
    is_restricted = words or token_map is not None
    is_changed = is_restricted or len(token_lists) or needs & (Needs.NOISE | Needs.TRUNCATION)
    # Later kernels see one stride and alignment either way, since another might compile to sums in another order.
    is_copied = is_changed and (needs & Needs.RAW_LOGITS or stride(logits) != width or logits.storage_offset())
    out = logits.new_empty(count, width) if is_copied else logits[:count]
    if is_copied or is_restricted:
        tensors = out, logits, rows, masks, token_map
        launch(_restrict, (count, blocks.number), *tensors, words, stride(logits), BLOCKS=blocks)
    if len(token_lists):
        marks = out.new_empty(min(count, _ADJUSTED_AT_ONCE), width, dtype=torch.int32)
        tables = settings, factors, token_lists, biases, columns
        shares, block = min(blocks.lanes, _MOST_SHARES), min(lanes(width, 32), _MOST_LISTED)
        sizes = suffixes.shape[1], 0 if columns is None else len(columns), width, shares, block
        for start in range(0, count, _ADJUSTED_AT_ONCE):
            part = out[start : start + _ADJUSTED_AT_ONCE]
            row_arguments = part, marks, rows[start:], suffixes[start:]
            launch(_adjust, (len(part), shares), *row_arguments, *tables, *sizes, num_warps=max(block // 128, 1))
    if needs & Needs.TRUNCATION:
        truncate(out, rows, settings, factors)
    return out


@kernel
def _keep_processed(
    logits: Value, processed: Value, best: Value, rows: Value, settings: Value, factors: Value, counts: Value,
    STRIDE: constexpr, PROCESSED_STRIDE: constexpr, CENTRED: constexpr, BLOCKS: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    row, columns = this_row(), block_columns(BLOCKS)
    if tl.load(counts + row) > 0:
        x = load_block(processed, PROCESSED_STRIDE, BLOCKS)[0]
        temperature, peak = described(rows, settings, factors, row)[3], value_of(row_key(best, BLOCKS))
        if (temperature > 0) & is_finite(peak):
            divided = tl.div_rn(x - peak if CENTRED else x, temperature)
            x = tl.where(is_finite(x), tl.minimum(tl.maximum(divided, -_LARGEST), _LARGEST), x)
        tl.store(logits + row * STRIDE + columns, x, columns < BLOCKS.width)


@implements(ops.keep_processed, sized_by="needs")
def keep_processed(
    logits: Tensor, processed: Tensor, rows: Tensor, settings: Tensor, factors: Tensor, counts: Tensor, centred: bool,
    needs: Needs = Needs.ALL,
) -> None:  # fmt: skip
    """`processed` is `logits` itself in a greedy step that has nothing to process."""
    if needs & Needs.LOGPROBS:
        blocks = Blocks.of(logits)
        tensors = logits, processed, best_keys(processed), rows, settings, factors, counts
        sizes = stride(logits), stride(processed), centred, blocks
        launch(_keep_processed, (len(processed), blocks.number), *tensors, *sizes)
