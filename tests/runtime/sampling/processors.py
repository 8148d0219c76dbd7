"""What a request's settings do to a row of logits, by transformers' own logits processors."""

import torch
import transformers

SETTINGS = [
    {"temperature": 0.8},
    {"top_k": 5},
    {"top_p": 0.7},
    {"temperature": 1.5, "min_p": 0.2},
    {"temperature": 1.3, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
    {"repetition_penalty": 1.8},
    {"temperature": 0.3, "repetition_penalty": 0.5, "frequency_penalty": 0.7, "presence_penalty": -0.4},
    {"logit_bias": {7: 5.0, "9": 5.5, 11: -torch.inf}, "frequency_penalty": 1.0},
    {"temperature": 1.0, "logit_bias": {3: 4.0}, "stop_token_ids": [3], "min_tokens": 9},
]


def is_sampled(params):
    return bool(params.temperature or params.top_k or params.top_p)


def processed(logits, prompt, generated, params):
    ids, x = torch.tensor([prompt + generated]), logits[None].clone()
    for token, bias in (params.logit_bias or {}).items():
        x[0, token] += bias
    if len(generated) < (params.min_tokens or 0):
        x[0, params.stop_token_ids] = -torch.inf
    x = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty or 1.0)(ids, x)
    counts = torch.tensor(generated, dtype=torch.int64).bincount(minlength=len(logits))
    x -= counts * (params.frequency_penalty or 0) + (counts > 0) * (params.presence_penalty or 0)
    warpers = [transformers.TemperatureLogitsWarper(params.temperature or 1.0)]
    warpers += [transformers.MinPLogitsWarper(params.min_p)] if params.min_p else []
    warpers += [transformers.TopKLogitsWarper(params.top_k)] if params.top_k else []
    warpers += [transformers.TopPLogitsWarper(params.top_p)] if params.top_p else []
    return (transformers.LogitsProcessorList(warpers)(ids, x) if is_sampled(params) else x)[0]
