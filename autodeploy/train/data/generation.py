"""Has the target write prompts and answers in large batches, and stores the states that it goes through."""

import itertools
import shutil
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from autodeploy.core.progress import logger
from autodeploy.core.prompts import PromptEncoder
from autodeploy.train.config import TrainConfig
from autodeploy.train.data.dataset import Row
from autodeploy.train.data.plan import Task, plan
from autodeploy.train.data.shards import Sample, ShardWriter, can_train_on, read_entries
from autodeploy.train.data_parallel import Ranks
from autodeploy.train.recorder import Recorder, Recording
from autodeploy.train.run import Run
from autodeploy.train.target.teacher import Teacher

T = TypeVar("T")

_SHARE_OF_TIME = 0.45
_PROMPTS_AHEAD, _ANSWERS_AHEAD = 24, 80
_LONGEST_PROMPT, _OPENING_OF_PLAIN_TEXT = 128, 16
_MARK = "\ue000"


def _ahead(started: Iterable[T], most: int) -> Iterator[T]:
    """Keeps later items running. Their number grows from a few, so that even a short run gets results."""
    queue: deque[T] = deque()
    for count, item in enumerate(started):
        queue.append(item)
        if len(queue) > min(8 + count // 2, most):
            yield queue.popleft()
    while queue:
        yield queue.popleft()


def _around_a_message(teacher: Teacher) -> list[str]:
    encoder = PromptEncoder(teacher.tokenizer, teacher.target.vocab_size, teacher.max_seq_len)
    try:
        text = encoder.encode_chat([{"role": "user", "content": _MARK}], add_generation_prompt=True).text or ""
        if _MARK not in text:
            raise ValueError("the chat template drops a user's plain text")
    except ValueError as error:
        raise ValueError(f"{teacher.target.name} cannot write its own prompts: {error}") from error
    return text.split(_MARK)


class _Author:
    """Given the template up to where the user's text begins, a chat model writes a user's message itself."""

    def __init__(self, teacher: Teacher, recorder: Recorder, config: TrainConfig) -> None:
        self._teacher, self._recorder, self._config = teacher, recorder, config
        tokenizer = teacher.tokenizer
        if teacher.chats and config.own_share:
            parts = _around_a_message(teacher)
            opening, self._closing = (tokenizer.encode(parts[end], add_special_tokens=False) for end in (0, -1))
            longest = _LONGEST_PROMPT
        else:
            opening, self._closing, longest = [], [], _OPENING_OF_PLAIN_TEXT
        first = getattr(tokenizer, "bos_token_id", None)
        self._opening = opening or [min(teacher.stop_ids, default=0) if first is None else first]
        self._longest = min(longest, (teacher.max_seq_len - len(self._opening) - len(self._closing)) // 2)
        if self._longest < 2:
            raise ValueError(f"max_seq_len is {teacher.max_seq_len}, which leaves no room beside the chat template")

    def ask(self, task: Task) -> Recording | None:
        if task.row is not None:
            return None
        stops, lengths = {*self._teacher.stop_ids, *self._closing[:1]}, {"min_tokens": 1, "max_tokens": self._longest}
        return self._recorder.start(
            self._opening, stops, record=False, temperature=1, min_p=0.002, seed=task.seed, **lengths
        )

    def answer(self, task: Task, question: Recording | None) -> tuple[Recording, int]:
        """The running answer, and where it starts."""
        if task.row is not None:
            ids, start = task.row.ids.tolist(), task.row.answer_start
        elif question is not None:
            question.wait()
            start = len(ids := question.request.tokens[:-1] + self._closing)
        room = min(self._config.max_answer_tokens, self._teacher.max_seq_len - len(ids)) if start == len(ids) else 1
        lengths: dict[str, Any] = {"max_tokens": room, "min_tokens": min(room, 2) if len(ids) == 1 else 0}
        stops = self._teacher.stop_ids
        return self._recorder.start(ids or [0], stops, temperature=task.temperature, seed=task.seed, **lengths), start

    def write(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Sample, int]]:
        """In the plan's order. Once the recorder is stopped, what is unfinished comes as far as it got."""
        tasks = itertools.takewhile(lambda _: not self._recorder.stopped, tasks)
        questions = _ahead(((task, self.ask(task)) for task in tasks), _PROMPTS_AHEAD)
        answers = _ahead(((task, *self.answer(task, question)) for task, question in questions), _ANSWERS_AHEAD)
        for task, recording, start in answers:
            states, width = recording.states(), self._teacher.target.layout.hidden_size
            if len(states) >= max(start, 2):
                tokens, limit = torch.tensor(recording.request.tokens[: len(states)]), torch.finfo(torch.float16).max
                finals = states[:, -width:].clamp(-limit, limit).half()
                yield task, Sample(tokens.int(), states[:, :-width].bfloat16(), finals), start


def _has_room(run: Run, teacher: Teacher) -> bool:
    """Whether the disk would still hold a few shards, two training states and the head."""
    width = teacher.target.layout.hidden_size
    needed = 2**28 + 20 * (teacher.draft_vocab_size + 30 * width) * width
    if not (has_room := shutil.disk_usage(run.shards).free > needed):
        logger.warning("The disk of %s is nearly full, so training starts with the data written so far.", run.shards)
    return has_room


def _write_share(
    run: Run, teacher: Teacher, recorder: Recorder, rows: list[Row], config: TrainConfig, ranks: Ranks
) -> None:
    done = {entry.number: entry.length for entry in read_entries(run.shards) if ranks.owns(entry.number)}
    tasks = (task for task in plan(rows, config.own_share, config.seed) if ranks.owns(task.number))
    writer, tokens, count = ShardWriter(run.shards), sum(done.values()), len(done)
    most = (config.max_data_tokens or float("inf")) / ranks.count
    run.logit_scale, allowed = teacher.logit_scale(recorder), _SHARE_OF_TIME * 60 * config.minutes
    timer = threading.Timer(allowed - run.seconds, recorder.stop)
    bar = tqdm(desc="Writing data", unit=" tokens", initial=tokens, disable=None if run.shows_progress else True)
    try:
        timer.start()
        written = _Author(teacher, recorder, config).write(task for task in tasks if task.number not in done)
        while (tokens < most or count < 2) and (item := next(written, None)):
            task, sample, start = item
            writer.add(task.number, sample, start, held_out=task.held_out)
            tokens, count = tokens + len(sample.tokens), count + 1
            bar.set_postfix_str(f"{max(allowed - run.seconds, 0) / 60:.1f} min left at most", refresh=False)
            bar.update(len(sample.tokens))
            if writer.is_full:
                writer.flush()
                run.save()
                if bar.disable:
                    run.say(f"{run.seconds / 60:.1f} min: {tokens:,} tokens written")
                if not _has_room(run, teacher):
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


def write_data(run: Run, teacher: Teacher, rows: list[Row], config: TrainConfig, ranks: Ranks) -> None:
    """Goes on from the shards that exist, until the rows, the token limit or its share of the time runs out."""
    recorders: list[Recorder] = []
    ranks.each(lambda: recorders.append(teacher.recorder()))  # Apart, so that a failure to load ends all at once.
    ranks.each(lambda: _write_share(run, teacher, recorders.pop(), rows, config, ranks))
    if not can_train_on(read_entries(run.shards)):
        raise ValueError(f"minutes={config.minutes:g} was too short for the target to write any data: raise it")
    run.data_seconds = ranks.largest(run.seconds)
    ranks.each(run.save)
