"""Reads the prompts of a file."""

from pathlib import Path

from autodeploy.text.record_files import read_records


class FilePrompt(str):
    """A prompt with its `place` in the file, for later error messages."""

    place: str

    @classmethod
    def at(cls, text: str, place: str) -> str:
        prompt = cls(text)
        prompt.place = place
        return prompt


def read_prompts(path: Path) -> list[str]:
    if prompts := [FilePrompt.at(record.prompt(), record.place) for record in read_records(path)]:
        return prompts
    raise ValueError(f"{path} holds no prompts")
