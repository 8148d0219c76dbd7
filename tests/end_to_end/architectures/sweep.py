"""Tries every causal LM type in transformers, and writes the support table. It fails if any is wrong.

python -m tests.end_to_end.architectures.sweep --update docs/reference/models.md
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from autodeploy import AutodeployWarning, UnsupportedModelError
from autodeploy.base.errors import summary
from tests.end_to_end.architectures.tiny import tiny_of
from tests.end_to_end.architectures.trial import assert_equals_transformers, assert_speculation_is_exact

MARK = "<!-- The sweep writes everything below. -->\n"
WORKS, SLOW, REFUSED, UNTRIED, WRONG = "Works", "Works, with slow ops", "Refused", "Not tried", "WRONG"


def _reason(error, folder):
    text = summary(error).replace(f"{folder} ", "").replace(folder, "the model")
    return re.sub(r": its compiled logits differ .*? spread\. It", ": it", text).split(". ")[0][:200].rstrip(".")


def attempt(model_type):
    """The type, its verdict and the reason."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        os.environ["AUTODEPLOY_CACHE"], folder = f"{scratch}/cache", f"{scratch}/model"
        try:
            model = tiny_of(model_type)
            model.save_pretrained(folder)
            with torch.no_grad():
                if not model(input_ids=torch.arange(2, 62)[None], use_cache=False).logits.isfinite().all():
                    raise ValueError("its logits are not finite")
        except Exception as error:
            return (
                model_type,
                UNTRIED,
                f"transformers cannot run its shrunken default config ({_reason(error, folder)})",
            )
        try:
            assert_equals_transformers(folder, model)
            assert_speculation_is_exact(folder)
        except UnsupportedModelError as error:
            return model_type, REFUSED, _reason(error, folder)
        except Exception as error:
            return model_type, WRONG, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    slow = [
        str(warning.message).rpartition(": ")[2]
        for warning in caught
        if warning.category is AutodeployWarning and "kernel" in str(warning.message)
    ]
    return (model_type, SLOW, slow[0]) if slow else (model_type, WORKS, "")


def table(results):
    groups = defaultdict(list)
    for model_type, verdict, reason in sorted(results):
        groups[verdict, reason].append(f"`{model_type}`")
    verdicts = (WORKS, SLOW, REFUSED, UNTRIED, WRONG)
    counts = {verdict: sum(found == verdict for _, found, _ in results) for verdict in verdicts}
    lines = [
        f"Of the {len(results)} types in transformers {transformers.__version__}, "
        f"{counts[WORKS]} work on native kernels alone, {counts[SLOW]} work with slow ops,\n"
        f"{counts[REFUSED]} are refused, {counts[UNTRIED]} could not be tried, and {counts[WRONG]} are wrong.",
        "\n| Result | Why | Types |\n|---|---|---|",
    ]
    for (verdict, reason), types in sorted(
        groups.items(), key=lambda item: (verdicts.index(item[0][0]), -len(item[1]))
    ):
        lines.append(f"| {verdict} | {reason.replace('|', '/').replace('<', '&lt;')} | {', '.join(types)} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--update", type=Path, metavar="PAGE")
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    with multiprocessing.get_context("fork").Pool() as pool:
        for result in pool.imap_unordered(attempt, args.types):
            print(*result, sep="\t", file=sys.stderr, flush=True)
            results.append(result)
    if args.update:
        args.update.write_text(f"{args.update.read_text().partition(MARK)[0]}{MARK}\n{table(results)}")
    else:
        print(table(results))
    return any(verdict == WRONG for _, verdict, _ in results)


if __name__ == "__main__":
    sys.exit(main())
