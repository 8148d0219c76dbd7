"""Greedy speculative decoding in onnxruntime, from `autodeploy export MODEL --draft EAGLE3_HEAD --output FOLDER`.

python examples/onnx_speculation.py FOLDER "Why is the sky blue?"
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import transformers


class Model:
    """A graph and its cache. The rows here form chains; for a tree, `mask` would show each node its ancestors."""

    def __init__(self, path: Path) -> None:
        self._session, self.length = onnxruntime.InferenceSession(path), 0
        caches = [
            graph_input
            for graph_input in self._session.get_inputs()
            if graph_input.name.startswith(("past_key", "past_value"))
        ]
        self._cache = {cache.name: np.zeros((cache.shape[0], 0, cache.shape[2]), np.float32) for cache in caches}

    def run(self, tokens: list[int], logits: int, **inputs: Any) -> dict[str, Any]:
        """Continues from `length`, which forgets any later entries, with logits for that many last rows."""
        positions = np.arange(self.length, self.length + len(tokens))
        inputs |= {name: past[:, : self.length] for name, past in self._cache.items()}
        inputs |= {"tokens": np.array(tokens), "positions": positions, "past_positions": np.arange(self.length)}
        inputs |= {"mask": positions[:, None] >= np.arange(positions[-1] + 1)}
        values = self._session.run(None, inputs | {"logit_rows": np.arange(len(tokens))[-logits:]})
        outputs = dict(zip((output.name for output in self._session.get_outputs()), values, strict=True))
        self._cache = {name: outputs[name.replace("past", "present")] for name in self._cache}
        self.length += len(tokens)
        return outputs


def generate(folder: Path, prompt: list[int], max_tokens: int = 64, depth: int = 3) -> tuple[list[int], int]:
    """The answer, and how many of its tokens were drafts."""
    manifest = json.loads((folder / "export.json").read_text())
    stops, switches = manifest["eos_token_ids"], manifest.get("rope_switches", [])
    target, head = Model(folder / "target.onnx"), Model(folder / "draft.onnx")
    project = onnxruntime.InferenceSession(folder / "draft_input.onnx")
    tokens, drafts, accepted = list(prompt), list[int](), 0
    while True:
        if len(tokens) - 1 in switches:  # Longrope changes its frequencies here, which makes the cache stale.
            target.length = 0
        start = target.length
        rows = tokens[start:] + drafts
        lengths = {"rope_lengths": np.full(len(rows), len(tokens))} if switches else {}
        verified = target.run(rows, 1 + len(drafts), **lengths)
        for token, draft in zip(verified["logits"].argmax(1).tolist(), [*drafts, None], strict=True):
            tokens.append(token)
            accepted += token == draft
            if token in stops or len(tokens) == len(prompt) + max_tokens:
                return tokens[len(prompt) :], accepted
            if token != draft or len(tokens) - 1 in switches:
                break
        # The head pairs the target's state at each kept row with the token after it, then goes on from its own states.
        target.length, head.length, drafts = len(tokens) - 1, start, []
        [hidden] = project.run(None, {"features": verified["features"][: target.length - start]})
        for _ in range(depth):
            drafted = head.run(drafts[-1:] or tokens[start + 1 :], 1, hidden=hidden)
            drafts.append(int(drafted["token_ids"][drafted["logits"][0].argmax()]))
            hidden = drafted["next_hidden"]


if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
    chat = tokenizer.apply_chat_template([{"role": "user", "content": sys.argv[2]}], add_generation_prompt=True)
    answer, drafted = generate(Path(sys.argv[1]), chat["input_ids"])
    print(f"{tokenizer.decode(answer, skip_special_tokens=True)}\n\n{drafted} of {len(answer)} tokens were drafts")
