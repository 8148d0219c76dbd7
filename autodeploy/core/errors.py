"""Errors and warnings."""


class CheckpointError(ValueError):
    """A model's files are damaged, or do not fit its config."""


class UnsupportedModelError(ValueError):
    """A model cannot be compiled into an engine that would be right."""


class InsufficientMemoryError(ValueError, MemoryError):
    """A model or its KV cache does not fit in memory."""


class PromptTooLongError(ValueError):
    """A prompt leaves no room for an answer."""


class RankError(ConnectionError):
    """A tensor-parallel rank has died, or does not answer."""


class AutodeployWarning(UserWarning):
    """Something works, but not as fast as it could or not quite as asked."""


def summary(error: BaseException) -> str:
    """The first line of another library's error, for quoting in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
