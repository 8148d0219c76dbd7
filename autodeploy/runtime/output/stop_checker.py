"""The rules that end a sequence: stop tokens, stop strings, the end of its grammar, and its length."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from autodeploy.runtime.output.stop_strings import StopStringChecker

if TYPE_CHECKING:
    from autodeploy.runtime.request import Request


class Finish(NamedTuple):
    """Why a sequence ended, as in `CompletionOutput`."""

    finish_reason: str
    stop_reason: int | str | None = None


@dataclass
class StopChecker:
    """The next step depends on a stop string, so a sequence that has any is detokenised here, between steps."""

    request: "Request"
    stop_strings: StopStringChecker | None

    def check(self, token: int, length: int, *, ends_grammar: bool) -> Finish | None:
        """Whether the sequence ends with `token`, which has brought it to `length`."""
        request = self.request
        if token in request.stop_tokens:
            # As in vLLM, it is among the ids but by default not in the text.
            if self.stop_strings and request.params.include_stop_str_in_output:
                self.stop_strings.add(token)
            self.flush_text()
            return Finish("stop", request.stop_tokens[token])
        is_last = ends_grammar or length == request.max_length
        if self.stop_strings:
            may_stop = length - len(request.prompt) > (request.params.min_tokens or 0)
            found = self.stop_strings.add(token, may_stop=may_stop)
            if is_last and not found:
                found = self.stop_strings.finish(may_stop=may_stop)
            if found:
                return Finish("stop", found)
        if is_last:
            return Finish("stop" if ends_grammar else "length")
        return None

    def flush_text(self) -> None:
        """Lets go of the text that is held back, since no more tokens will come."""
        if self.stop_strings:
            self.stop_strings.finish()

    def new_text(self) -> str:
        return self.stop_strings.release() if self.stop_strings else ""
