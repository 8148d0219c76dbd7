"""The target with SpecForge's interface: it maps a batch to auxiliary hidden states and shifted labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from autodeploy.base.device import check_device, chosen_device, torch_device
from autodeploy.base.errors import summary
from autodeploy.base.validation import check_choice, check_integer, check_names
from autodeploy.core.config import DTYPES
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.models import open_model
from autodeploy.train.config import captured_layers
from autodeploy.train.target.backends import BACKENDS, Backend

_OPTIONS = ("torch_dtype", "device", "cache_dir", "backend", "tp_size", "revision", "trust_remote_code")


@dataclass(frozen=True)
class Eagle3TargetOutput:
    """Training data for B sequences of T tokens. The hidden states and logits of padding are zero."""

    hidden_states: Tensor  # [B, T, 3 * hidden size]: at t, the auxiliary hidden states of token t
    target: Tensor  # [B, T, vocabulary]: at t, the logits of token t + 1
    loss_mask: Tensor  # [B, T, 1], not shifted
    input_ids: Tensor  # [B, T]: at t, token t + 1
    attention_mask: Tensor  # [B, T], as given
    last_hidden_states: None = None


class Eagle3TargetModel:
    """A target model for EAGLE-3 trainers. Create it with `from_pretrained`.

    The weights are loaded once the layers to capture are known.
    """

    def __init__(
        self, target: CausalLMFactory, backend: str, dtype: torch.dtype, device: torch.device, tp_size: int
    ) -> None:
        self._target = target
        self._backend = backend
        self._dtype = dtype
        self._device = device
        self._tp_size = tp_size
        self._compute: Backend | None = None
        self.aux_hidden_states_layers: list[int] | None = None

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        torch_dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        *,
        backend: str = "engine",
        tp_size: int | None = 1,
        revision: str | None = None,
        trust_remote_code: bool = False,
        **unknown: Any,
    ) -> Self:
        """Opens a Hub id or a folder.

        `torch_dtype` defaults to the checkpoint's, and `device` to a GPU if there is one.
        """
        check_names(unknown, _OPTIONS, "from_pretrained")
        check_choice("backend", backend, BACKENDS)
        dtype = "auto" if torch_dtype is None else str(torch_dtype).removeprefix("torch.")
        check_choice("torch_dtype", dtype, ("auto", *DTYPES))
        check_integer("tp_size", tp_size, 1)
        try:
            place = torch.empty(
                0, device=torch_device(chosen_device(device)) if device in (None, "cuda") else device
            ).device
        except (RuntimeError, TypeError, AssertionError) as error:
            raise ValueError(f"device={device!r} cannot be used: {summary(error)}") from error
        if backend != "hf":
            check_device(str(place))
        name = pretrained_model_name_or_path
        cache = None if cache_dir is None else os.fspath(cache_dir)
        folder = hub.resolve(name, revision=revision, weights=True, code=trust_remote_code, cache_dir=cache)
        target = open_model(hub.Resolved(str(name), folder), trust_remote_code=trust_remote_code)
        return cls(target, backend, DTYPES.get(dtype, target.stored_dtype), place, tp_size or 1)

    def set_aux_hidden_states_layers(self, aux_hidden_states_layers: Sequence[int] | None = None) -> None:
        """Sets the three layers, from 0, whose outputs are concatenated in this order.

        The default is 1, L // 2 - 1 and L - 4.
        """
        layers = captured_layers("aux_hidden_states_layers", aux_hidden_states_layers, self._target.layout.layers)
        if layers != self.aux_hidden_states_layers:
            self._compute = self.aux_hidden_states_layers = None  # Frees the weights before they are loaded again.
            self._compute = BACKENDS[self._backend](self._target, layers, self._dtype, self._device, self._tp_size)
            self.aux_hidden_states_layers = layers

    @torch.no_grad()
    def generate_eagle3_data(self, input_ids: Tensor, attention_mask: Tensor, loss_mask: Tensor) -> Eagle3TargetOutput:
        """Runs the target on a batch. All arguments are `[B, T]`.

        Padding may lie on either side: a row's tokens get the values that they have alone.
        """
        ids, mask = self._checked(input_ids, attention_mask, loss_mask)
        if self._compute is None:
            self.set_aux_hidden_states_layers()
        like: dict[str, Any] = {"dtype": self._dtype, "device": self._device}
        hidden_states = torch.zeros(*ids.shape, 3 * self._target.layout.hidden_size, **like)
        logits = torch.zeros(len(ids), ids.shape[1] + 1, self._target.vocab_size, **like)
        if self._compute is not None and mask.any():
            hidden_states[mask], logits[:, :-1][mask] = (rows.to(**like) for rows in self._compute(ids, mask))
        return Eagle3TargetOutput(
            hidden_states=hidden_states,
            target=logits[:, 1:].contiguous(),
            loss_mask=loss_mask[..., None].to(self._device),
            input_ids=torch.nn.functional.pad(input_ids[:, 1:], (0, 1)).to(self._device),
            attention_mask=attention_mask.to(self._device),
        )

    def _checked(self, input_ids: Any, attention_mask: Any, loss_mask: Any) -> tuple[Tensor, Tensor]:
        for name, given in {"input_ids": input_ids, "attention_mask": attention_mask, "loss_mask": loss_mask}.items():
            if not isinstance(given, Tensor) or given.ndim != 2 or given.shape != input_ids.shape or not given.numel():
                found = list(given.shape) if isinstance(given, Tensor) else type(given).__name__
                raise ValueError(f"{name} must be a tensor of [batch, tokens], as the others; got {found}")
        if input_ids.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"input_ids must be int32 or int64; got {input_ids.dtype}")
        if not ((attention_mask == 0) | (attention_mask == 1)).all():
            raise ValueError("attention_mask must hold only 0 and 1")
        ids = input_ids.cpu().long()
        mask = attention_mask.cpu().bool()
        target = self._target
        if outside := ids[mask & ((ids < 0) | (ids >= target.vocab_size))][:1].tolist():
            raise ValueError(f"input_ids has the id {outside[0]}, outside the vocabulary of {target.vocab_size}")
        if (longest := int(mask.sum(1).max())) > target.max_positions:
            raise ValueError(f"input_ids has a row of {longest} tokens, and {target.name} takes {target.max_positions}")
        return ids, mask
