"""Data generation: the target generates prompts and answers in large batches, and its hidden states are stored."""

import itertools
import shutil
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from autodeploy.base.log import logger
from autodeploy.compiler.recorder import Recorder, Recording
from autodeploy.train.config import TrainConfig
from autodeploy.train.data.dataset import Row
from autodeploy.train.data.plan import Task, plan
from autodeploy.train.data.shards import Sample, ShardWriter, can_train_on, read_entries
from autodeploy.train.data_parallel import DataParallelGroup
from autodeploy.train.run import Run
from autodeploy.train.target.teacher import Teacher

T = TypeVar("T")

_TIME_FRACTION = 0.45
_PROMPTS_AHEAD = 24
_ANSWERS_AHEAD = 80
_MAX_PROMPT_TOKENS = 128
_MAX_PLAIN_PROMPT_TOKENS = 16
_MARK = "\ue000"


def _prefetch(started: Iterable[T], limit: int) -> Iterator[T]:
    """Yields items while keeping up to `limit` later ones started.

    That number grows from a few, so that even a short run gets results.
    """
    queue: deque[T] = deque()
    for count, item in enumerate(started):
        queue.append(item)
        if len(queue) > min(8 + count // 2, limit):
            yield queue.popleft()
    while queue:
        yield queue.popleft()


def _template_parts(teacher: Teacher) -> list[str]:
    """The chat template's text before and after a user's message."""
    try:
        text = teacher.encoder.encode_chat([{"role": "user", "content": _MARK}], add_generation_prompt=True).text or ""
        if _MARK not in text:
            raise ValueError("the chat template drops a user's plain text")
    except ValueError as error:
        raise ValueError(f"{teacher.target.name} cannot write its own prompts: {error}") from error
    return text.split(_MARK)


class _Generator:
    """Generates conversations with the target.

    Given the template up to where the user's text begins, a chat model writes a user's message itself.
    """

    def __init__(self, teacher: Teacher, recorder: Recorder, config: TrainConfig) -> None:
        self._teacher = teacher
        self._recorder = recorder
        self._config = config
        tokenizer = teacher.tokenizer
        if teacher.has_chat_template and config.synthetic_fraction:
            parts = _template_parts(teacher)
            prefix, self._suffix = (tokenizer.encode(parts[end], add_special_tokens=False) for end in (0, -1))
            max_tokens = _MAX_PROMPT_TOKENS
        else:
            prefix = []
            self._suffix = []
            max_tokens = _MAX_PLAIN_PROMPT_TOKENS
        bos = getattr(tokenizer, "bos_token_id", None)
        self._prefix = prefix or [min(teacher.stop_ids, default=0) if bos is None else bos]
        self._max_prompt_tokens = min(max_tokens, (teacher.max_seq_len - len(self._prefix) - len(self._suffix)) // 2)
        if self._max_prompt_tokens < 2:
            raise ValueError(f"max_seq_len is {teacher.max_seq_len}, which leaves no room beside the chat template")

    def start_prompt(self, task: Task) -> Recording | None:
        """Starts generating a task's prompt; `None` if the task already has one."""
        if task.row is not None:
            return None
        stops = {*self._teacher.stop_ids, *self._suffix[:1]}
        lengths = {"min_tokens": 1, "max_tokens": self._max_prompt_tokens}
        return self._recorder.start(
            self._prefix, stops, record=False, temperature=1, min_p=0.002, seed=task.seed, **lengths
        )

    def start_answer(self, task: Task, question: Recording | None) -> tuple[Recording, int]:
        """Starts generating a task's answer. Returns the request, and the index of the answer's first token."""
        if task.row is not None:
            ids = task.row.ids.tolist()
            start = task.row.answer_start
        elif question is not None:
            question.wait()
            ids = question.sequence.tokens[:-1] + self._suffix
            start = len(ids)
        room = min(self._config.max_answer_tokens, self._teacher.max_seq_len - len(ids)) if start == len(ids) else 1
        lengths: dict[str, Any] = {"max_tokens": room, "min_tokens": min(room, 2) if len(ids) == 1 else 0}
        stops = self._teacher.stop_ids
        return self._recorder.start(ids or [0], stops, temperature=task.temperature, seed=task.seed, **lengths), start

    def generate(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Sample, int]]:
        """Yields the conversations in plan order. Once the recorder is stopped, unfinished ones come truncated."""
        tasks = itertools.takewhile(lambda _: not self._recorder.stopped, tasks)
        questions = _prefetch(((task, self.start_prompt(task)) for task in tasks), _PROMPTS_AHEAD)
        answers = _prefetch(
            ((task, *self.start_answer(task, question)) for task, question in questions), _ANSWERS_AHEAD
        )
        for task, recording, start in answers:
            states = recording.states()
            width = self._teacher.target.layout.hidden_size
            if len(states) >= max(start, 2):
                tokens = torch.tensor(recording.sequence.tokens[: len(states)])
                limit = torch.finfo(torch.float16).max
                finals = states[:, -width:].clamp(-limit, limit).half()
                yield task, Sample(tokens.int(), states[:, :-width].bfloat16(), finals), start


def _has_disk_space(run: Run, teacher: Teacher) -> bool:
    """Whether the disk would still hold a few shards, two training states and the head."""
    width = teacher.target.layout.hidden_size
    needed = 2**28 + 20 * (teacher.draft_vocab_size + 30 * width) * width
    if not (has_room := shutil.disk_usage(run.shards).free > needed):
        logger.warning("The disk of %s is nearly full, so training starts with the data written so far.", run.shards)
    return has_room


def _generate_on_rank(
    run: Run, teacher: Teacher, recorder: Recorder, rows: list[Row], config: TrainConfig, ranks: DataParallelGroup
) -> None:
    done = {entry.number: entry.length for entry in read_entries(run.shards) if ranks.owns(entry.number)}
    tasks = (task for task in plan(rows, config.synthetic_fraction, config.seed) if ranks.owns(task.number))
    writer = ShardWriter(run.shards)
    tokens = sum(done.values())
    count = len(done)
    max_tokens = (config.max_data_tokens or float("inf")) / ranks.world_size
    run.logit_scale = teacher.logit_scale(recorder)
    max_seconds = _TIME_FRACTION * 60 * config.minutes
    timer = threading.Timer(max_seconds - run.seconds, recorder.stop)
    bar = tqdm(desc="Generating data", unit=" tokens", initial=tokens, disable=None if run.shows_progress else True)
    try:
        timer.start()
        written = _Generator(teacher, recorder, config).generate(task for task in tasks if task.number not in done)
        while (tokens < max_tokens or count < 2) and (item := next(written, None)):
            task, sample, start = item
            writer.add(task.number, sample, start, held_out=task.held_out)
            tokens += len(sample.tokens)
            count += 1
            bar.set_postfix_str(f"{max(max_seconds - run.seconds, 0) / 60:.1f} min left at most", refresh=False)
            bar.update(len(sample.tokens))
            if writer.is_full:
                writer.flush()
                run.save()
                if bar.disable:
                    run.log(f"{run.seconds / 60:.1f} min: {tokens:,} tokens generated")
                if not _has_disk_space(run, teacher):
                    break
        writer.flush()
    except KeyboardInterrupt:
        writer.flush()
        run.save()
        raise
    finally:
        timer.cancel()
        recorder.stop()
        bar.close()


def generate_data(run: Run, teacher: Teacher, rows: list[Row], config: TrainConfig, ranks: DataParallelGroup) -> None:
    """Generates data, after any existing shards, until the rows, the token limit or its time runs out."""
    recorders: list[Recorder] = []
    ranks.run_on_all(lambda: recorders.append(teacher.recorder()))  # Separate, so a load failure stops all ranks.
    ranks.run_on_all(lambda: _generate_on_rank(run, teacher, recorders.pop(), rows, config, ranks))
    if not can_train_on(read_entries(run.shards)):
        raise ValueError(f"minutes={config.minutes:g} was too short for the target to write any data: raise it")
    run.data_seconds = ranks.all_reduce_max(run.seconds)
    ranks.run_on_all(run.save)
