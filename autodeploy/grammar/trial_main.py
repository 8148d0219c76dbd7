"""The helper process of `trial`. It answers each line of JSON with another, and imports nothing of ours."""

import json
import random
import re
import resource
import signal
import sys
import threading
import time

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

_STACK_BYTES = 2**21  # Less than any thread has that goes on to compile the grammar.
_WALKS, _WALK_STEPS, _WALK_SECONDS = 12, 200, 0.1
_PUNCTUATION = frozenset(b'",:{}[]')
_GBNF_PIECE = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#.*|[\w-]+')
_RENAMED_RULES = {"root": "root-rule", "start": "start-rule"}


def _dead_end(start: LLMatcher) -> str:
    """Takes seeded walks through a grammar, a byte at a time, and describes the first that cannot go on."""
    deadline = time.process_time() + _WALK_SECONDS
    for walk in map(random.Random, range(_WALKS)):
        matcher = start.deep_copy()
        text = bytearray()
        for _ in range(_WALK_STEPS):
            if matcher.is_stopped() or time.process_time() > deadline:
                break
            bits = int.from_bytes(matcher.compute_bitmask(), "little")
            allowed = [byte for byte in range(ord("!"), 255) if bits >> byte & 1]
            allowed = allowed or [byte for byte in range(ord("!")) if bits >> byte & 1]
            if not allowed:
                break
            punctuation = [byte for byte in allowed if byte in _PUNCTUATION]
            text.append(walk.choice(punctuation if punctuation and walk.random() < 0.6 else allowed))
            matcher.consume_token(text[-1])
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            return f"an answer could not go on after {text[-60:].decode(errors='replace')!r} ({reason})"
    return ""


def _problem(tokenizer: LLTokenizer, grammar: str, seconds: float, explore: bool) -> str:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if matcher.is_error():
        return matcher.get_error()
    matcher.deep_copy().compute_bitmask()
    signal.setitimer(signal.ITIMER_PROF, seconds if explore else 0)
    return _dead_end(matcher) if explore else ""


def _under_new_root(gbnf: str) -> str:
    """Frees the name `start`, which Lark needs, and lets a grammar without recursion become a single terminal.

    That is matched exactly, whereas each of several terminals takes as much text as it can.
    """
    renamed = _GBNF_PIECE.sub(lambda piece: _RENAMED_RULES.get(piece[0], piece[0]), gbnf)
    if not re.search(r"^[ \t]*root[ \t]*::=", gbnf, re.MULTILINE):
        raise ValueError("it has no rule named root")
    return f"{renamed}\nroot ::= root-rule\n"


def _from_gbnf(text: str, seconds: float) -> tuple[str, str]:
    """Why it cannot be converted, or else its JSON form. The conversion can take quadratic time."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return "", json.dumps({"grammars": [{"lark_grammar": gbnf_to_lark(_under_new_root(text))}]})
    except RecursionError:
        return "it is nested too deeply", ""
    except Exception as error:  # The converter raises this very class.
        return str(error) or type(error).__name__, ""


def _serve() -> None:
    tokenizer = LLTokenizer("byte")
    _, most_bytes = resource.getrlimit(resource.RLIMIT_DATA)
    print(flush=True)
    for line in sys.stdin:
        grammar, seconds, memory_bytes, explore, is_gbnf = json.loads(line)
        allowed_bytes = memory_bytes if most_bytes == resource.RLIM_INFINITY else min(memory_bytes, most_bytes)
        resource.setrlimit(resource.RLIMIT_DATA, (allowed_bytes, most_bytes))
        problem, converted = _from_gbnf(grammar, seconds) if is_gbnf else ("", "")
        problem = problem or _problem(tokenizer, converted or grammar, seconds, explore)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([problem, converted]), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
