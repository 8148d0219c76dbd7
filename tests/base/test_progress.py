"""What a long stage shows. No test waits for a time: each waits until something has been written."""

import io
import logging
import sys
import threading

import pytest

from autodeploy import LLM
from autodeploy.base import progress
from autodeploy.base.log import logger
from tests.models import save_tiny
from tests.train.runs import torchrun


class Screen(io.StringIO):
    is_terminal = False

    def __init__(self):
        super().__init__()
        self._written = threading.Condition()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        with self._written:
            self._written.notify_all()
            return super().write(text)

    def shows(self, text):
        with self._written:
            return self._written.wait_for(lambda: text in self.getvalue(), timeout=60)


@pytest.fixture
def impatient(monkeypatch):
    """Returns what takes over stderr, which pytest sets anew after the fixtures."""
    for name, seconds in [("_QUIET_SECONDS", 0), ("_LINE_SECONDS", 0.001), ("_BAR_SECONDS", 0.001)]:
        monkeypatch.setattr(progress, name, seconds)

    def take_stderr():
        monkeypatch.setattr(sys, "stderr", screen := Screen())
        return screen

    return take_stderr


def is_displaying():
    return any(thread.name == "autodeploy-progress" for thread in threading.enumerate())


def test_a_pipe_gets_lines_that_say_how_far_a_stage_is(impatient):
    screen = impatient()
    with progress.stage("Loading", total=4) as stage:
        for done in stage.each(range(4)):
            assert screen.shows(f"Loading: {done / 4:.0%} after ")
    with progress.stage("Exporting"):
        assert screen.shows("Exporting: ")
    assert "\r" not in screen.getvalue() and not is_displaying()


def test_a_terminal_gets_a_bar_which_is_then_erased(impatient):
    screen = impatient()
    screen.is_terminal = True
    with progress.stage("Loading", total=4) as stage:
        stage.advance(3)
        assert screen.shows("\rLoading:  75%|")
    assert "\n" not in screen.getvalue() and screen.getvalue().endswith(" \r")


def test_a_short_stage_is_quiet(impatient, monkeypatch):
    screen = impatient()
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    with progress.stage("Loading"):
        assert is_displaying()
    assert screen.getvalue() == ""


def test_an_inner_stage_takes_the_place_of_the_outer_until_it_ends_or_fails(impatient):
    screen = impatient()
    with progress.stage("Outer", total=2) as outer:
        with pytest.raises(KeyError), progress.stage("Inner"):
            outer.advance()
            assert screen.shows("Inner: ")
            assert sum(thread.name == "autodeploy-progress" for thread in threading.enumerate()) == 1
            raise KeyError
        assert screen.shows("Outer: 50%")
    assert not is_displaying()


def test_the_loggers_level_or_a_later_rank_silences_it(caplog):
    with caplog.at_level(logging.WARNING, logger.name), progress.stage("Loading"):
        assert not is_displaying()
    with progress.only_if(False), progress.only_if(True), progress.stage("Loading"):
        assert not is_displaying()
    with caplog.at_level(logging.WARNING), progress.stage("Loading"):  # The root's level is that by default.
        assert is_displaying()


def test_each_part_of_a_first_start_is_a_stage_that_reaches_its_total(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    model, stages = save_tiny(tmp_path / "model"), []
    monkeypatch.setattr(progress, "_show", lambda shown, *_: stages.append(shown))
    LLM(model)
    shares = {stage.description.replace(str(model), "it"): stage.share for stage in stages}
    assert shares["Exporting it"] == 0
    assert shares["Running the passes on it"] == shares["Running it in transformers"] == 1
    assert shares["Loading the target's weights"] == 1


@pytest.mark.thorough
def test_only_the_first_rank_shows_its_stages(tiny, tmp_path):
    (script := tmp_path / "start.py").write_text(
        "import os, sys\n"
        "from autodeploy import LLM\n"
        "from autodeploy.base import progress\n"
        "progress._show = lambda *_: print('shown by', os.environ['RANK'], flush=True)\n"
        "LLM(sys.argv[1], world_size=2).shutdown()\n"
    )
    assert set(torchrun(script, tiny).stdout.splitlines()) == {"shown by 0"}
