"""The check that ends compilation: the compiled model's logits against those of transformers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.compiler.probe import ProbedRow, probe_sequences, run_probe
from autodeploy.compiler.rounding import Rounding
from autodeploy.compiler.trial_adapter import TrialAdapter
from autodeploy.core.interfaces import WeightSource
from autodeploy.factories.checkpoint.keymap import listed
from autodeploy.factories.target.causal_lm import AddHooks, CausalLMFactory
from autodeploy.factories.target.streamed_products import StreamedProducts
from autodeploy.kernels import ops
from autodeploy.kernels.cache_format import CACHE_FORMATS
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import calls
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


def _with_float32_cache(context: Context) -> Context:
    return dataclasses.replace(context, cache_format=CACHE_FORMATS["float32"])


class CompileCheck:
    """Runs transformers at once, on the weights as the packed graph rounds them, and later compares the loaded graph.

    So the two never hold their weights at the same time. Ranks after the first only take part in the steps.
    An FP8 cache's noise would hide most faults, so its graph is checked with a float32 cache first.
    A graph with room for adapters runs a random one, as transformers does.
    """

    def __init__(self, model: CausalLMFactory, packed: GraphModule, context: Context) -> None:
        self.warnings: list[str] = []
        self._model = model
        self._context = context
        self._sequences = probe_sequences(model.vocab_size, model.max_positions)
        self._has_fp8_cache = context.cache_format.is_quantized and bool(calls(packed, ops.attention))
        self._strict_context = _with_float32_cache(context) if context.cache_format.is_quantized else context
        self._rounding = Rounding(packed, self._strict_context)
        self._tolerance = Tolerance(packed, self._rounding)
        self._products = StreamedProducts(context.gpu)
        self._adapter = TrialAdapter(model, packed, context.adapter_room)
        if context.rank:
            return
        self._expected = self._eager_logits(self._rounding.weights)
        if self._rounding.of_activations:  # That of a 16-bit KV cache alone is seldom large enough to be asked for.
            _ = self._noise
        if self._has_fp8_cache:
            with_fp8 = Rounding(packed, context)
            self._fp8_noise = self._noise_of(with_fp8)
            self._clamped = with_fp8.clamped

    def compare(self, loaded: GraphModule, pipeline: Pipeline) -> None:
        gpu_passes = pipeline.enabled(pipeline.gpu)
        with self._adapter.written(loaded) as slot:
            probe = functools.partial(run_probe, loaded, sequences=self._sequences, gpu_passes=gpu_passes, slot=slot)
            rows = self._probed(probe)
            fp8_rows = probe(self._context) if self._has_fp8_cache else []
        if self._context.rank:
            return
        errors = self._errors(rows)
        typical = self._tolerance.typical
        for stage in dict.fromkeys(row.stage for row in rows):
            error = typical(errors[torch.tensor([row.stage == stage for row in rows])])
            allowed = self._tolerance.allowed(error, lambda: typical(self._noise))
            if error > allowed:
                advice = ", or does not survive rounding to its dtype or quantization" * (allowed == _MAX_TOLERANCE)
                if self._context.adapter_room:
                    advice += ", or if it loads without enable_lora, has a layer that cannot take adapters"
                advice += ". `autodeploy check` names the layer and the pass."
                if pipeline.has_own_passes:
                    advice += " If a pass of yours is meant to change them, add 'check': False to transforms."
                raise _wrong(self._model.name, error, allowed, f" {stage}", advice)
        if fp8_rows:
            self._judge_fp8_cache(_rms(self._errors(fp8_rows)))

    def _eager_logits(self, weights: WeightSource, add_rounding: AddHooks = id) -> torch.Tensor:
        def add_hooks(model: Any) -> None:
            add_rounding(model)
            self._adapter.add_hooks(model)

        return self._model.eager_logits(self._sequences, weights, add_hooks, self._products)

    @functools.cached_property
    def _noise(self) -> torch.Tensor:
        return self._noise_of(self._rounding)

    def _noise_of(self, rounding: Rounding) -> torch.Tensor:
        """How far the kernels' rounding moves each row of transformers' own logits."""
        with rounding.imitated() as add_hooks:
            noisy = self._eager_logits(rounding.noisy_weights, add_hooks)
        return _row_errors(noisy, self._expected).flatten()

    def _errors(self, rows: list[ProbedRow]) -> torch.Tensor:
        expected = torch.stack([self._expected[row.sequence, row.position] for row in rows])
        return _row_errors(torch.stack([row.logits for row in rows]), expected)

    def _judge_fp8_cache(self, error: float) -> None:
        """The graph is known to be right. Harm that the same rounding does to transformers is the user's choice."""
        name, advice = self._model.name, "Choose another kv_cache_dtype"
        harm = f"An FP8 KV cache moves the logits of {name} by {error:.0%} of their spread"
        if error > _TOLERANCE + _NOISE_FACTOR * (noise := _rms(self._fp8_noise)):
            raise UnsupportedModelError(f"{harm}, and the same rounding moves transformers' by {noise:.0%}. {advice}")
        if self._clamped:
            self.warnings.append(
                f"{harm}: the keys or values of {listed(self._clamped)} lie far beyond its range, and are clamped. "
                f"{advice}, or a checkpoint with calibrated scales."
            )
        elif error > _MAX_TOLERANCE:
            self.warnings.append(f"{harm}, on random tokens. {advice} if its answers suffer.")

    def _probed(self, probe: Callable[[Context], list[ProbedRow]]) -> list[ProbedRow]:
        """Keys or values beyond float16's range fail only the requests that have them, so they do not fail this."""
        context = self._strict_context
        rows = probe(context)
        if context.cache_format != CACHE_FORMATS["float16"] or all(row.logits.isfinite().all() for row in rows):
            return rows
        rows = probe(_with_float32_cache(context))
        if all(row.logits.isfinite().all() for row in rows):
            self.warnings.append(f"{self._model.name} overflows a float16 KV cache: pass kv_cache_dtype='float32'.")
        return rows
