"""Adapters for the tiny Llama, and what PEFT answers with them."""

import torch

from tests import adapters

PROMPT = [5, 6, 7, 8]
GREEDY = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 1, "return_token_ids": True}


def save_adapter(base, folder, seed, rank=4):
    """Returns the tokens that PEFT gives for `GREEDY`."""
    model = adapters.save_adapter(base, folder, rank, seed)
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False)[0, len(PROMPT) :].tolist()


def ids_from(client, model=None):
    reply = client.post("/v1/completions", json=GREEDY | {"model": model})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["token_ids"]


def refusal(reply):
    return reply.status_code, reply.json()["error"]["message"]
