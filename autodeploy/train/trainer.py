"""The training loop: its learning rate schedule, its evaluation on held-out text, and its checkpoints."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from tqdm import tqdm

from autodeploy.train.config import TrainConfig
from autodeploy.train.data.packing import Pack, pack_groups, pack_many
from autodeploy.train.data.shards import Entry
from autodeploy.train.data_parallel import DataParallelGroup
from autodeploy.train.initialise import adopt, initialise
from autodeploy.train.optimiser import Optimiser
from autodeploy.train.run import Run
from autodeploy.train.scoring import Scorer
from autodeploy.train.student import Student, frequent_tokens
from autodeploy.train.unroll import losses

_PACKS_PER_STEP = 5
_PACKS_FOR_INIT = 24
_WARM_UP_STEPS = 10
_CONSTANT_LR_FRACTION = 0.2
_EVALUATIONS = 8
_SECONDS_BETWEEN_SAVES = 120


@dataclass
class Progress:
    """Training progress, saved with the weights.

    `done` runs from 0 to 1, by the time or by the epochs, whichever ends first.
    """

    packs: int = 0
    tokens: int = 0
    done: float = 0.0
    losses: list[float] = field(default_factory=list)  # One for each step.
    checks: list[dict[str, Any]] = field(default_factory=list)  # Each has a `step` and an `acceptance` per position.


class Trainer:
    """Trains the head on stored conversations, resuming from the run's checkpoint if it has one."""

    def __init__(
        self, student: Student, entries: list[Entry], run: Run, config: TrainConfig, ranks: DataParallelGroup
    ) -> None:
        self._student = student
        self._run = run
        self._config = config
        self._ranks = ranks
        self._start_time = run.data_seconds or 0
        self._end_time = run.reused_seconds + 60 * config.minutes
        if self._start_time >= self._end_time:
            spent = f"the data has taken {self._start_time / 60:.2f}"
            raise ValueError(f"minutes={config.minutes:g} leaves no time for training, since {spent}: raise it")
        self._data = [entry for entry in entries if not entry.held_out]
        self._optimiser = Optimiser(student, ranks)
        self._state = student.state() | self._optimiser.state()
        saved = run.load_state(self._state)
        self.progress = Progress(**saved or {})
        if saved is None:
            self._initialise()
        student.load_lm_head()
        held_out = [entry for entry in entries if entry.held_out]
        self._scorer = Scorer(student, held_out[ranks.rank :: ranks.world_size], config.unroll)
        self._groups = itertools.islice(pack_groups(self._data, config.seed), self.progress.packs, None)
        self._all_tokens = config.epochs * sum(entry.length for entry in self._data)
        if student.init and saved is None:
            self._evaluate()

    def train(self) -> None:
        progress = self.progress
        run = self._run
        saved_at = run.seconds
        form = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
        hidden = None if run.shows_progress else True
        with tqdm(desc="Training", total=1, initial=progress.done, bar_format=form, disable=hidden) as bar:
            while progress.done < 1:
                before = progress.done
                seconds = self._ranks.all_reduce_max(run.seconds)
                self._step(seconds)
                bar.set_postfix_str(f"loss {progress.losses[-1]:.3f}", refresh=False)
                bar.update(progress.done - before)
                if is_evaluated := int(progress.done * _EVALUATIONS) > int(before * _EVALUATIONS):
                    self._evaluate()
                if is_evaluated or self._ranks.all_reduce_max(seconds - saved_at) > _SECONDS_BETWEEN_SAVES:
                    run.save_state(self._state, dataclasses.asdict(progress))
                    saved_at = run.seconds

    def _initialise(self) -> None:
        student = self._student
        config = self._config
        packs = [pack_many(*group) for group in itertools.islice(pack_groups(self._data, config.seed), _PACKS_FOR_INIT)]
        if student.init:
            adopt(student, [pack.to(student.device) for pack in packs])
        else:
            student.token_ids.copy_(frequent_tokens(self._data, student.vocab_size, len(student.token_ids)))
            student.load_lm_head()
            initialise(student, Pack(*map(torch.cat, zip(*packs, strict=True))).to(student.device), config.seed)
        self._ranks.broadcast(list(student.state().values()))

    def _step(self, seconds: float) -> None:
        progress = self.progress
        ranks = self._ranks
        step = len(self.progress.losses)
        chosen = list(itertools.islice(self._groups, -(-_PACKS_PER_STEP // ranks.world_size) * ranks.world_size))
        tokens = sum(entry.length for group, _ in chosen for entry in group)
        totals = torch.zeros(2)
        with self._optimiser.measuring(step):
            for group in chosen[ranks.rank :: ranks.world_size]:
                pack = pack_many(*group)
                loss, entropy = losses(self._student, pack.to(self._student.device), self._config.unroll)
                (loss / tokens).backward()
                totals += torch.tensor([entropy, pack.weights.sum()])
        warm_up = (step + 1) / _WARM_UP_STEPS
        decay = (1 - progress.done) / (1 - _CONSTANT_LR_FRACTION)
        self._optimiser.step(step, min(warm_up, 1, decay))
        ranks.all_reduce_sum([totals])
        progress.packs += len(chosen)
        progress.tokens += tokens
        progress.losses.append(round(float(totals[0] / totals[1]), 4))
        by_time = (seconds - self._start_time) / (self._end_time - self._start_time)
        progress.done = min(max(progress.done, by_time, progress.tokens / self._all_tokens), 1)

    def _evaluate(self) -> None:
        progress = self.progress
        counts = self._scorer.counts()
        self._ranks.all_reduce_sum([counts])
        acceptance = [accepted / chains for chains, accepted in counts.T.tolist() if chains]
        recent = progress.losses[progress.checks[-1]["step"] if progress.checks else 0 :]
        progress.checks.append({"step": len(progress.losses), "acceptance": acceptance})
        loss = f"loss {sum(recent) / len(recent):.3f}, " if recent else ""
        self._run.log(
            f"{self._run.seconds / 60:.1f} min: step {len(progress.losses)}, {loss}"
            f"held-out acceptance per position {', '.join(f'{share:.1%}' for share in acceptance)}"
        )
