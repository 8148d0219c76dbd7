import argparse

from autodeploy.cli.rows import rows_from


def read_prompts(path):
    """What the command makes of `--prompts path`."""
    return [row.prompt for row in rows_from(argparse.Namespace(prompt=None, prompts=path, limit=None))]
