"""Write a model, and its drafter, as ONNX files in standard ops."""

import argparse
import importlib.util
from pathlib import Path

from autodeploy.cli import options
from autodeploy.compat.options import engine_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")


def run(args: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise ValueError("export needs onnx and onnxruntime: pip install 'autodeploy[onnx]'")
    from autodeploy.export.folder import export_folder

    for file in export_folder(engine_config(args.model, options.llm_options(args) | {"device": "cpu"}), args.output):
        print(file)
    return 0
