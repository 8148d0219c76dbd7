"""Sets several ranks beside one process: the weights that each holds, the output and the speed, taking turns."""

from types import SimpleNamespace
from typing import Any

import psutil
from torch.fx import GraphModule

from autodeploy import LLM, SamplingParams
from autodeploy.base.flag_values import positive
from autodeploy.cli.rates import rates_of
from autodeploy.compiler.models import compile_model
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.models import open_model
from autodeploy.transforms.ir.context import Context
from benchmarks.lib.options import parser_for
from benchmarks.lib.prompts import encode_prompts, read_prompts


def _weight_bytes(target: CausalLMFactory, rank: int, size: int) -> int:
    ranks: Any = SimpleNamespace(rank=rank, size=size, exchange=lambda value: [value]) if size > 1 else None
    module: GraphModule = compile_model(target, Context(target.weights, ranks=ranks, on_meta=True), "target")[0]
    return sum(buffer.nbytes for buffer in module.buffers())


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--world-size", type=positive, default=2)
    args = parser.parse_args()
    options = {"speculative_config": {"model": args.draft}, "enable_prefix_caching": False}
    with LLM(args.model, world_size=args.world_size, **options) as shared:
        print(
            "Resident, GB:",
            *(f"{process.memory_info().rss / 1e9:.2f}" for process in [psutil.Process(), *psutil.Process().children()]),
        )
        target, engines = open_model(args.model), {1: LLM(args.model, **options), args.world_size: shared}
        shares = (
            _weight_bytes(target, rank, args.world_size) / _weight_bytes(target, 0, 1)
            for rank in range(args.world_size)
        )
        print("Share of the target's weights:", *(f"{share:.1%}" for share in shares))
        results: dict[tuple[int, bool], list[Any]] = {
            (size, drafts): [] for size in engines for drafts in (False, True)
        }
        for ids in encode_prompts(shared, read_prompts(args.prompts)[: args.limit]):
            for (size, drafts), outputs in results.items():
                outputs += engines[size].generate(
                    ids, SamplingParams(max_tokens=args.max_tokens, logprobs=1, speculate=drafts)
                )
    print("| Ranks | Drafts | Decode, tok/s | Same bits as plain on one |\n" + "|---" * 4 + "|")
    for (size, drafts), outputs in results.items():
        equal = sum(
            a.outputs[0].logprobs == b.outputs[0].logprobs for a, b in zip(outputs, results[1, False], strict=True)
        )
        rate = rates_of(outputs).decode_tokens_per_second
        print(f"| {size} | {'yes' if drafts else 'no'} | {rate:.1f} | {equal} of {len(outputs)} |")


if __name__ == "__main__":
    main()
