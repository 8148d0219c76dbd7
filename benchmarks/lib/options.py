"""The arguments that benchmarks on a file of prompts share."""

import argparse
from pathlib import Path

from autodeploy.base.flag_values import positive


def parser_for(description: str | None, *, needs_draft: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model")
    parser.add_argument("--draft", required=needs_draft)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--limit", type=positive)
    parser.add_argument("--max-tokens", type=positive, default=96)
    return parser
