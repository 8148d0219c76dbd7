"""The prompts of a benchmark."""

from pathlib import Path

from autodeploy import LLM
from autodeploy.cli import rows
from autodeploy.text.prompt_rows import PromptRow
from autodeploy.text.record_files import read_records


def read_prompts(path: Path) -> list[str]:
    if prompts := [record.prompt() for record in read_records(path)]:
        return prompts
    raise ValueError(f"{path} holds no prompts")


def encode_prompts(llm: LLM, prompts: list[str]) -> list[list[int]]:
    """As the command encodes them."""
    numbered = [PromptRow(f"prompt {number}", prompt) for number, prompt in enumerate(prompts, 1)]
    return [prompt.token_ids for prompt in rows.encoded(llm.engine_client.encoder, numbered, raw=False)]
