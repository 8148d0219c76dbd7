"""What every quantised model must do."""

import contextlib

import torch

from autodeploy import SamplingParams
from autodeploy.kernels import ops
from autodeploy.transforms.ir.graph import arguments, calls
from tests.factories.drafters.heads.probe import DYNAMIC
from tests.models import eager_logits, engine_logprobs, outcome, random_prompts, speculative


def formats_in(llm, graph="target"):
    """The format of each GEMM, in the graph's order."""
    gemms = calls(llm.graphs[graph], ops.packed_linear, ops.packed_expert_linear)
    return [arguments(node)[2 if node.target is ops.packed_linear else 3] for node in gemms]


def _round_to_8_bits(_, inputs):
    width = inputs[0].shape[-1]
    groups = torch.nn.functional.pad(inputs[0], (0, -width % 32)).unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((groups / scales).round() * scales).flatten(-2)[..., :width]


def assert_close_to_transformers(llm, model):
    """Activations of 8 bits move the logits a little, and now and then make a token take another expert.

    Sharp attention magnifies that, so the measure is how far the same rounding moves transformers' own logits.
    """
    [prompt] = random_prompts(1, 40, 40)
    ids, logprobs = engine_logprobs(llm, prompt, 12)
    expected = eager_logits(model, prompt, ids).log_softmax(1)
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(_round_to_8_bits))
        rounded = eager_logits(model, prompt, ids).log_softmax(1)
    assert (logprobs - expected).std(1).median() < 2 * (rounded - expected).std(1).median()


def drafting_for_itself(model, **options):
    return speculative(model, model, 3, DYNAMIC, max_num_tokens=23, **options)


def assert_speculation_is_exact(llm):
    """A batch with drafts against each request alone without, to the bit."""
    prompts = random_prompts(4, 3, 30)
    fields = [{"max_tokens": 16, "ignore_eos": True, "logprobs": 2, "temperature": n % 2, "seed": n} for n in range(4)]
    together = llm.generate(prompts, [SamplingParams(**settings) for settings in fields])
    assert sum(result.metrics.accepted for result in together) > 16
    for prompt, settings, result in zip(prompts, fields, together, strict=True):
        assert outcome(result) == outcome(llm.generate(prompt, SamplingParams(speculate=False, **settings))[0])


def with_weights(model, weights):
    """The model, with what a `WeightSource` reads."""
    for name, parameter in model.named_parameters():
        parameter.copy_(weights.read(name).to(torch.float32, copy=True))
    return model
