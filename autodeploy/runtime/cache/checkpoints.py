"""Where a sequence's recurrent state is worth saving for the prefix cache. The choice never changes a token."""

from autodeploy.runtime.request import Sequence

# Chat templates drop the reasoning, and the tokens that opened it, from earlier turns. So the next turn's prompt may
# part from this one's a little before its end.
_MARGINS = 8, 0, 32
_MIN_STRIDE = 1024
_MOST_STRIDES = 4


def wanted_checkpoints(sequence: Sequence, page_size: int, num_shared_pages: int) -> list[int]:
    """Numbers of pages, the most useful first. `num_shared_pages` is how far earlier sequences had the same tokens."""
    reusable = len(sequence.request.prompt) - 1  # The last token always runs, for its logits.
    prompt_end = [(reusable - margin) // page_size for margin in _MARGINS]
    latest = (sequence.row.length - 1) // page_size
    stride = max(_MIN_STRIDE, 1 << (reusable // _MOST_STRIDES).bit_length())
    strides = [length // page_size for length in range(stride, reusable, stride)]
    return list(dict.fromkeys([num_shared_pages, *prompt_end, latest, latest + 1, *strides]))
