"""Scenario C: `Eagle3TargetModel` and its three back ends. Run as a module, this is one process of a group."""

import itertools
import sys

import pytest
import torch
from torch import distributed

from autodeploy.train import Eagle3TargetModel
from tests.factories.drafters.heads.reference import load_model, target_states
from tests.models import save_edited, save_tiny
from tests.train.runs import torchrun

BACKENDS = ("hf", "graph", "engine")
FLOAT32 = {"graph": 1e-5, "engine": 1e-5}


def load(folder, backend, dtype=torch.float32, layers=None, tp_size=1):
    model = Eagle3TargetModel.from_pretrained(
        str(folder), torch_dtype=dtype, device="cpu", backend=backend, tp_size=tp_size
    )
    model.set_aux_hidden_states_layers(layers)
    return model


def random_batch(rows, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids, loss_mask = (torch.randint(high, (rows, length), generator=generator) for high in (256, 2))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "loss_mask": loss_mask}


def assert_agree(actual, expected, atol, rtol):
    for name in ("hidden_states", "target"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), atol=atol, rtol=rtol)
    for name in ("input_ids", "loss_mask", "attention_mask"):
        assert torch.equal(getattr(actual, name), getattr(expected, name))


def scenario_c(folder):
    distributed.init_process_group("gloo")
    for size, dtype in itertools.product((1, 2), (torch.float32, torch.float16)):
        batch = random_batch(2, 256, seed=distributed.get_rank() // size)
        models = {backend: load(folder, backend, dtype, tp_size=size) for backend in BACKENDS}
        results = {backend: model.generate_eagle3_data(**batch) for backend, model in models.items()}
        assert results["hf"].hidden_states.dtype == dtype
        for backend, tight in FLOAT32.items():
            assert_agree(results[backend], results["hf"], *((tight, tight) if dtype == torch.float32 else (1e-1, 1e-2)))
    with pytest.raises(ValueError, match="different batches"):
        models["graph"].generate_eagle3_data(**random_batch(1, 4, seed=distributed.get_rank()))
    distributed.all_reduce(agreed := torch.ones(()))
    print(f"{agreed:.0f} processes agree")
    distributed.destroy_process_group()


def test_scenario_c(teacher):
    assert torchrun("-m", __name__, teacher).stdout.count("2 processes agree") == 2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layers", [None, [7, 0, 3]])
def test_fields_hold_what_specforge_expects(teacher, backend, layers):
    batch, reference = random_batch(2, 20), load_model(teacher)
    ids, out = batch["input_ids"], load(teacher, backend, layers=layers).generate_eagle3_data(**batch)
    states = [target_states(reference, row.tolist(), [layer + 1 for layer in layers or (1, 3, 4)]) for row in ids]
    torch.testing.assert_close(out.hidden_states, torch.stack(states).float(), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(out.target[:, :-1], reference(ids).logits[:, 1:].float(), atol=1e-5, rtol=1e-5)
    assert not out.target[:, -1].any()
    assert out.input_ids.tolist() == [[*row[1:], 0] for row in ids.tolist()]
    assert torch.equal(out.loss_mask, batch["loss_mask"][..., None])
    assert out.last_hidden_states is None


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("model_type", "options"), [("gpt2", {}), ("mistral", {"sliding_window": 4})])
def test_padded_rows_get_the_values_that_they_have_alone(tmp_path, backend, model_type, options):
    save_tiny(tmp_path, model_type, num_hidden_layers=3, **options)
    model, reference, batch = load(tmp_path, backend, layers=[0, 1, 2]), load_model(tmp_path), random_batch(4, 16)
    mask = batch["attention_mask"]
    mask[0, 9:] = mask[1, :5] = mask[2] = 0
    batch["input_ids"][mask == 0] = -100
    out = model.generate_eagle3_data(**batch)
    assert not out.hidden_states[mask == 0].any()
    assert not out.target[:, :-1][mask[:, 1:] == 0].any()
    for row, start, end in ((0, 0, 9), (1, 5, 16), (3, 0, 16)):
        ids = batch["input_ids"][row, start:end]
        states, logits = target_states(reference, ids.tolist(), [1, 2, 3]), reference(ids[None]).logits[0]
        torch.testing.assert_close(out.hidden_states[row, start:end], states.float(), atol=1e-4, rtol=1e-5)
        torch.testing.assert_close(out.target[row, start : end - 1], logits[1:].float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "sglang"}, "backend must be one of 'hf', 'graph', 'engine'"),
        ({"tp_size": 0}, "tp_size must be"),
        ({"torch_dtype": torch.int8}, "torch_dtype"),
        ({"device": "meta"}, "device must be 'auto', 'cpu', 'cuda'"),
        ({"device": "cuda"}, "device='cuda' cannot be used"),
        ({"device": "nowhere"}, "device='nowhere'"),
        ({"dtype": torch.float32}, "Did you mean 'torch_dtype'"),
    ],
)
def test_a_bad_option(teacher, arguments, message):
    with pytest.raises(ValueError, match=message):
        Eagle3TargetModel.from_pretrained(teacher, **arguments)


def test_bad_layers_and_batches(teacher):
    model, batch = load(teacher, "engine"), random_batch(2, 8)
    for layers in ([1, 2], [1, 2, 8], [-1, 2, 3], "123"):
        with pytest.raises(ValueError, match="aux_hidden_states_layers must be three layer numbers from 0 to 7"):
            model.set_aux_hidden_states_layers(layers)
    for message, change in {
        "loss_mask must be a tensor": {"loss_mask": batch["loss_mask"][:1]},
        "the id 256": {"input_ids": torch.full((2, 8), 256)},
        "int32 or int64": {"input_ids": batch["input_ids"].float()},
        "only 0 and 1": {"attention_mask": batch["attention_mask"] * 2},
        "a row of 257 tokens": random_batch(1, 257),
    }.items():
        with pytest.raises(ValueError, match=message):
            model.generate_eagle3_data(**batch | change)
    assert model.generate_eagle3_data(**batch).hidden_states.any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_back_end_leaves_a_weight_random(teacher, tmp_path, backend):
    save_edited(teacher, tmp_path, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        load(tmp_path, backend)


if __name__ == "__main__":
    scenario_c(sys.argv[1])
