"""The check that ends compilation: the compiled model's logits against those of transformers."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch.fx import GraphModule

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.base.log import logger
from autodeploy.compiler.probe import ProbedRow, probe_sequences, run_probe
from autodeploy.compiler.rounding import Rounding
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.kernels import ops
from autodeploy.kernels.cache_format import CACHE_FORMATS
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import calls
from autodeploy.transforms.pipeline import Pass
from autodeploy.transforms.settings import Pipeline

# Errors are root mean squares, as a share of the logits' spread.
_TOLERANCE = 2e-3
# Where kernels round activations or the KV cache, the error may be this many times what that rounding does to
# transformers, up to a limit.
_NOISE_FACTOR = 3
_MAX_TOLERANCE = 0.25


def _row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Weights that hold NaN are no fault of the compiler's, and are reported when a request meets them.

    But if transformers alone gives no finite logit, nothing vouches for the graph's.
    """
    finite = expected.isfinite()
    if not finite.any():
        return torch.full(expected.shape[:-1], torch.inf if actual.isfinite().all() else 0.0)
    errors = (actual - expected).where(finite, 0).square().mean(-1).sqrt() / expected[finite].std().clamp_min(1e-30)
    return errors.nan_to_num(torch.inf, torch.inf)


def _rms(errors: torch.Tensor) -> float:
    return float(errors.square().mean().sqrt())


class WrongLogitsError(UnsupportedModelError):
    """`finding` is the message without its advice."""

    finding = ""


def _wrong(name: str, error: float, allowed: float, place: str = "", advice: str = "") -> WrongLogitsError:
    finding = (
        f"its compiled logits differ from transformers' by {error:.2%} of their spread{place}, "
        f"and {allowed:.2%} is allowed"
    )
    wrong = WrongLogitsError(
        f"{name} would be wrong: {finding}. It probably mixes tokens outside its cache, or ignores position_ids{advice}"
    )
    wrong.finding = finding
    return wrong


class Tolerance:
    """How far the logits of a graph, whose weights are packed, may be from transformers'."""

    def __init__(self, packed: GraphModule, rounding: Rounding) -> None:
        self._is_lossy = rounding.is_lossy
        # Rounding sends a few tokens to other experts, whereas a fault spoils most rows.
        self._takes_median = rounding.is_lossy and bool(calls(packed, ops.packed_expert_linear))

    def typical(self, row_errors: torch.Tensor) -> float:
        return float(row_errors.median()) if self._takes_median else _rms(row_errors)

    def allowed(self, error: float, noise: Callable[[], float]) -> float:
        """`noise` is how far rounding moves transformers' own logits. It is asked for only if the error needs it."""
        if error <= _TOLERANCE or not self._is_lossy:
            return _TOLERANCE
        return min(_TOLERANCE + _NOISE_FACTOR * noise(), _MAX_TOLERANCE)


def check_against_eager(name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    """For a graph that computes in float32, on the same weights."""
    if (error := _rms(_row_errors(actual, expected))) > _TOLERANCE:
        raise _wrong(name, error, _TOLERANCE)


class CompileCheck:
    """Runs transformers at once, on the weights as the packed graph rounds them, and later compares the loaded graph.

    So the two never hold their weights at the same time. Ranks after the first only take part in the steps.
    """

    def __init__(self, model: CausalLMFactory, packed: GraphModule, context: Context) -> None:
        self._model = model
        self._context = context
        self._sequences = probe_sequences(model.vocab_size, model.max_positions)
        self._rounding = Rounding(packed, context)
        self._tolerance = Tolerance(packed, self._rounding)
        if not context.rank:
            self._expected = model.eager_logits(self._sequences, self._rounding.weights)
            if self._rounding.of_activations:  # That of the KV cache alone is seldom large enough to be asked for.
                _ = self._noise

    @functools.cached_property
    def _noise(self) -> torch.Tensor:
        """How far the kernels' rounding moves each row of transformers' own logits."""
        with self._rounding.imitated():
            noisy = self._model.eager_logits(self._sequences, self._rounding.noisy_weights)
        return _row_errors(noisy, self._expected).flatten()

    def compare(self, loaded: GraphModule, pipeline: Pipeline) -> None:
        rows = self._probed(loaded, pipeline.enabled(pipeline.gpu))
        if self._context.rank:
            return
        expected = torch.stack([self._expected[row.sequence, row.position] for row in rows])
        errors = _row_errors(torch.stack([row.logits for row in rows]), expected)
        typical = self._tolerance.typical
        for stage in dict.fromkeys(row.stage for row in rows):
            error = typical(errors[torch.tensor([row.stage == stage for row in rows])])
            allowed = self._tolerance.allowed(error, lambda: typical(self._noise))
            if error > allowed:
                advice = ", or does not survive rounding to its dtype or quantization" * (allowed == _MAX_TOLERANCE)
                advice += ". `autodeploy check` names the layer and the pass."
                if pipeline.has_own_passes:
                    advice += " If a pass of yours is meant to change them, add 'check': False to transforms."
                raise _wrong(self._model.name, error, allowed, f" {stage}", advice)

    def _probed(self, loaded: GraphModule, gpu_passes: list[Pass]) -> list[ProbedRow]:
        """Keys or values beyond float16's range fail only the requests that have them, so they do not fail this."""
        context = self._context
        rows = run_probe(loaded, context, self._sequences, gpu_passes)
        if context.cache_format != CACHE_FORMATS["float16"] or all(row.logits.isfinite().all() for row in rows):
            return rows
        context = dataclasses.replace(context, cache_format=CACHE_FORMATS["float32"])
        rows = run_probe(loaded, context, self._sequences, gpu_passes)
        if all(row.logits.isfinite().all() for row in rows):
            logger.warning("%s overflows a float16 KV cache: pass kv_cache_dtype='float32'.", self._model.name)
        return rows
