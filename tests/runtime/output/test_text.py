import random

import pytest

from autodeploy import SamplingParams
from autodeploy.runtime.output.stop_strings import StopStringChecker


class Pieces:
    """A detokenizer whose tokens are their own text."""

    def add(self, token):
        return token

    def flush(self):
        return ""


@pytest.mark.parametrize("keep_stop", [False, True])
def test_released_pieces_join_to_the_text_before_the_first_stop(keep_stop):
    stopped = 0
    for seed in range(2000):
        rng = random.Random(seed)
        stops, pieces = (
            ["".join(rng.choices("ab", k=rng.randint(*size))) for _ in range(count)]
            for size, count in [((2, 6), 2), ((0, 3), 8)]
        )
        whole = "".join(pieces)
        end, _, expected_stop = min(
            [(whole.find(s) + len(s), -len(s), s) for s in stops if s in whole], default=(len(whole), 0, None)
        )
        text, released, stop = StopStringChecker(Pieces(), stops, keep_stop=keep_stop), "", None
        while pieces and not stop:
            stop = text.add(pieces.pop(0), may_stop=True)
            released += text.release() if rng.random() < 0.7 else ""
        text.finish()
        assert (released + text.release(), stop) == (
            whole[: end - (0 if keep_stop else len(stop or ""))],
            expected_stop,
        )
        stopped += bool(stop)
    assert 500 < stopped < 1900


def test_only_what_may_become_a_stop_is_held_back():
    text, released = StopStringChecker(Pieces(), ["END"], keep_stop=False), []
    for piece in ("aE", "N", "x", "b"):
        text.add(piece, may_stop=True)
        released.append(text.release())
    assert released == ["a", "", "ENx", "b"]


def test_a_stop_string_waits_for_min_tokens_and_can_be_kept(plain):
    def run(**fields):
        out = plain.generate([1], SamplingParams(max_tokens=9, logit_bias={64: 100}, **fields))[0].outputs[0]
        return out.text, len(out.token_ids), out.stop_reason

    assert run(stop="aa") == ("", 2, "aa")
    assert run(stop=["aa"], min_tokens=4) == ("aaa", 5, "aa")
    assert run(stop=["b", "aaa"], include_stop_str_in_output=True) == ("aaa", 3, "aaa")
    assert run(stop_token_ids=[64], include_stop_str_in_output=True) == ("a", 1, 64)
    assert run(stop="a" * 10) == ("a" * 9, 9, None)
