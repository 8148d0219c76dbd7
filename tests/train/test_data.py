"""The user's rows, and the conversations and states that are stored."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch

from autodeploy import LLM, SamplingParams
from autodeploy.compiler.recorder import Recorder
from autodeploy.core.config import EngineConfig, KvCacheConfig
from autodeploy.core.interfaces import FINAL_NORM
from autodeploy.train import train_head
from autodeploy.train.config import TrainConfig
from autodeploy.train.data import shards
from autodeploy.train.data.dataset import Row, read_rows
from autodeploy.train.data.plan import plan
from autodeploy.train.target.teacher import Teacher
from tests.factories.drafters.heads.reference import FINAL, load_model, target_states
from tests.models import random_prompts, save_tiny
from tests.train.runs import SHORT

USER, ANSWER = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}


def rows_of(folder, prompts, **options):
    config = TrainConfig(prompts=prompts, **options)
    teacher = Teacher(folder, config)
    rows = read_rows(config, teacher)
    return [tuple(teacher.tokenizer.decode(part.tolist()) for part in np.split(ids, [start])) for ids, start in rows]


@pytest.mark.parametrize("layout", ["lines", "document", "list"])
def test_every_kind_of_row(teacher, tmp_path, layout):
    records = [
        [USER],
        "hi",
        {"prompt": "hi"},
        {"messages": [USER, ANSWER]},
        {"id": 7, "conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
        {"conversations": [USER, ANSWER, {"role": "user", "content": [{"type": "text", "text": "so"}]}]},
    ]
    text = json.dumps(records, indent=1) if layout == "document" else "\r\n".join(map(json.dumps, records))
    (file := tmp_path / "rows.json").write_text(text, "utf-16")
    asked, answered = ("[user]hi>", ""), ("[user]hi[", "assistant]yo")
    expected = [asked, asked, asked, answered, answered, ("[user]hi[assistant]yo[user]so>", "")]
    assert rows_of(teacher, records if layout == "list" else file) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": " "}', "the prompt is empty"),
        ('{"prompt": "a"', "not valid JSON"),
        ('{"input": "a"}', "expected a string"),
        (json.dumps("a" * 300), "the prompt is too long: it has 307 tokens"),
        (json.dumps({"messages": [USER, ANSWER | {"content": "a" * 300}]}), "the prompt is too long"),
        ('{"messages": []}', "a conversation must be a list of at least one message"),
        ('{"messages": ["hi"]}', "message 1 must be an object"),
        (json.dumps({"messages": [USER, ANSWER | {"content": ""}]}), "message 2 is empty"),
        (json.dumps({"messages": [USER | {"content": 5}]}), "a message's 'content' must be text"),
        (json.dumps({"messages": [ANSWER]}), "the conversation has an answer, but nothing"),
        ('{"conversations": [{"from": "cat", "value": "a"}]}', "message 1 has the role 'cat'"),
    ],
)
def test_a_bad_row_is_named_by_its_line(teacher, tmp_path, caplog, line, message):
    (file := tmp_path / "rows.jsonl").write_text(f'"one"\n\n{line}\n"two"\n')
    with pytest.raises(ValueError, match=f"rows.jsonl, line 3: {message}"):
        train_head(teacher, tmp_path / "head", prompts=file)
    assert not (tmp_path / "head").exists()
    assert len(rows_of(teacher, file, skip_bad_rows=True)) == 2
    assert f"line 3: {message}" in caplog.text


def test_a_sharegpt_rows_system_message_and_a_bad_first_line(teacher, tmp_path):
    row = json.dumps({"system": "be", "tools": "[]", "conversations": [USER]})
    (file := tmp_path / "rows.json").write_text(f"[{{\n{row}\n{row}")
    assert rows_of(teacher, file, skip_bad_rows=True) == [("[system]be[user]hi>", "")] * 2


def test_a_rows_fields_are_used_or_named(teacher, tmp_path, caplog):
    (file := tmp_path / "rows.csv").write_text("system,prompt,max_tokens,answer\nbe, hi ,2,yo\n,so,,\n")
    assert rows_of(teacher, file) == [("[system]be[user] hi >", ""), ("[user]so>", "")]
    both = {"prompt": "a", "system": "be", "messages": [USER | {"role": "system"}, USER]}
    assert rows_of(teacher, [both] * 2)[0] == ("[system]be[system]hi[user]hi>", "")
    assert [f"'{name}' is not used" in caplog.text for name in ("max_tokens", "answer", "prompt")] == [True] * 3


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "deaf"])
def test_a_template_that_takes_no_plain_message(teacher, tmp_path, template):
    (shutil.copytree(teacher, tmp_path / "model") / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match="cannot write its own prompts: the chat template"):
        train_head(tmp_path / "model", tmp_path / "head", **SHORT)


def test_an_item_of_a_document_is_named_by_its_line(teacher, tmp_path):
    (file := tmp_path / "rows.json").write_text(json.dumps([{"prompt": "a"}, {"prompt": ""}], indent=1))
    with pytest.raises(ValueError, match="line 5, item 2: the prompt is empty"):
        rows_of(teacher, file)
    with pytest.raises(ValueError, match="holds 1 usable rows"):
        rows_of(teacher, file, skip_bad_rows=True)


def test_held_out_rows_are_never_trained_on():
    rows = [Row(np.array([number, 0]), 2 - number % 2) for number in range(20)]
    tasks = list(itertools.islice(plan(rows, 0, seed=1), 500))
    held_out, trained = ([int(task.row.ids[0]) for task in tasks if task.held_out == side] for side in (True, False))
    assert (len(held_out), sorted({*held_out, *trained})) == (3, list(range(20)))
    assert not set(held_out) & set(trained)
    assert all((trained.count(number) == 1) == bool(number % 2) for number in trained)
    assert len(list(plan(rows[1::2], 0, seed=1))) == 10
    assert 200 < sum(task.row is None for task in itertools.islice(plan(rows, 0.5, seed=1), 500)) < 300


@pytest.mark.parametrize("given", [None, "prompts", "conversations"])
def test_the_stored_states_are_the_targets(teacher, tmp_path, monkeypatch, given):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 100_000)
    texts = [f"question {number}" for number in range(30)]
    prompts = {None: None, "prompts": texts, "conversations": [[USER | {"content": text}, ANSWER] for text in texts]}
    train_head(teacher, tmp_path, **SHORT | {"prompts": prompts[given], "epochs": 1, "keep_data": True})
    entries, model, llm = (
        shards.read_entries(tmp_path / "training/shards"),
        load_model(teacher),
        LLM(teacher, dtype="auto"),
    )
    assert len({entry.file for entry in entries}) > 3
    assert len({tuple(entry.tokens().tolist()) for entry in entries}) > 0.8 * len(entries)
    for entry in entries[:8]:
        tokens, features, finals = entry.read()
        prompt, answer = tokens[: entry.answer_start].tolist(), tokens[entry.answer_start :].tolist()
        torch.testing.assert_close(
            features.double(), target_states(model, tokens.tolist(), [2, 4, 5]), atol=2e-3, rtol=5e-3
        )
        torch.testing.assert_close(
            finals.double(), target_states(model, tokens.tolist(), [FINAL]), atol=1e-2, rtol=1e-3
        )
        assert llm.tokenizer.decode(prompt).startswith("[user]question" if given else "[user]")
        assert llm.tokenizer.decode(prompt[-1:]) == ("[" if given == "conversations" else ">")
        if given == "conversations" and not entry.held_out:
            assert llm.tokenizer.decode(answer) == "assistant]yo"
        elif entry.held_out:
            assert answer == llm.generate(prompt, SamplingParams(max_tokens=23))[0].outputs[0].token_ids


def test_states_survive_preemption_and_shared_prefixes(teacher):
    target, prompts = Teacher(teacher, TrainConfig()).target, [[5] * 12 + prompt for prompt in random_prompts(6, 1, 8)]

    def states(**options):
        recorder = Recorder(EngineConfig(teacher, max_seq_len=48, **options), target, (2, FINAL_NORM))
        with recorder._engine._lock:
            recordings = [recorder.start(prompt, max_tokens=24) for prompt in prompts]
        return [recording.states() for recording in recordings], sum(
            recording.sequence.metrics.preemptions for recording in recordings
        )

    cramped, preemptions = states(max_num_tokens=7, kv_cache_config=KvCacheConfig(max_tokens=64, tokens_per_block=4))
    assert preemptions > 0
    assert [len(recorded) for recorded in cramped] == [len(prompt) + 23 for prompt in prompts]
    torch.testing.assert_close(cramped, states(max_batch_size=1)[0], atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:.*no native kernel")
def test_a_models_own_scaling_of_its_logits_is_found(teacher, tmp_path):
    for folder, expected in (
        (teacher, 1),
        (save_tiny(tmp_path, "granite", num_hidden_layers=8, logits_scaling=4.0), 0.25),
    ):
        model = Teacher(folder, TrainConfig())
        assert model.logit_scale(model.recorder()) == expected
