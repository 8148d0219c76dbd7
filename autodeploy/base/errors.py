"""Errors and warnings."""

import contextlib
import inspect
import pickle
import traceback
import warnings
from typing import Any

_FIRST_FRAMES = "frames_in_the_first_process"


class CheckpointError(ValueError):
    """A model's files are damaged, or do not fit its config."""


class UnsupportedModelError(ValueError):
    """A model cannot be compiled into an engine that would be right."""


class InsufficientMemoryError(ValueError, MemoryError):
    """A model or its KV cache does not fit in memory."""


class PromptTooLongError(ValueError):
    """A prompt leaves no room for an answer. `num_tokens` is an estimate if it was too long to be tokenised."""

    num_tokens = 0


class RankError(ConnectionError):
    """A tensor-parallel rank has died, or does not answer."""


class NotReadyError(RuntimeError):
    """An engine takes no requests for now: it is asleep, or lacks weights that an update must give."""


class AutodeployWarning(UserWarning):
    """Something works, but not as fast as it could or not quite as asked."""


def warn_caller(message: str) -> None:
    """Warns at the user's line that called into the package, however deep this is."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("autodeploy", "contextlib"):
        frame = frame.f_back
        level += 1
    warnings.warn(message, AutodeployWarning, stacklevel=level)


def summary(error: BaseException) -> str:
    """The first line of another library's error, for quoting in one of ours."""
    if isinstance(error, KeyError) and error.args and " " not in str(error).strip("' "):
        return f"the name {error} is not known"
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def frames_of(error: BaseException) -> str:
    """A traceback with its causes, but without any message or note, which may quote a user's text."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is seen for seen in chain):
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    parts = []
    for link in reversed(chain):
        parts += [vars(link)[_FIRST_FRAMES]] if _FIRST_FRAMES in vars(link) else []
        parts.append("".join(traceback.format_tb(link.__traceback__)) + type(link).__qualname__)
    return "\nThat led to:\n".join(parts)


def portable(error: BaseException) -> BaseException:
    """A copy for another process, with its traceback as a note. One that pickling breaks gets a built-in class."""
    copy = None
    with contextlib.suppress(Exception):
        copy = pickle.loads(pickle.dumps(error))
    if copy is None or str(copy) != str(error):
        kinds = ValueError, OSError, MemoryError, ArithmeticError, ImportError
        copy = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)(str(error))
    if error.__traceback__:
        copy.add_note("In the process that raised it:\n" + "".join(traceback.format_exception(error)).rstrip())
        vars(copy)[_FIRST_FRAMES] = frames_of(error)
    return copy


def embedding_model_error(name: str, sign: str, advice: str = "Give a causal language model") -> UnsupportedModelError:
    message = f"{name} is an embedding model ({sign}), and this engine only generates text. {advice}"
    return UnsupportedModelError(message)


def lacking_name(owner: object, name: str) -> ImportError:
    label = getattr(owner, "__name__", type(owner).__name__)
    return ImportError(f"{label} has no {name}, which autodeploy uses: install an earlier version of its library")


def private_member(owner: object, name: str) -> Any:
    """A private attribute of another library's object, where a new version without it would else pass unnoticed."""
    if not hasattr(owner, name):
        raise lacking_name(owner, name)
    return getattr(owner, name)
