import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread(restore_threads):
    """The references make many tiny ATen calls, whose threads would spin against those of other test processes."""
    torch.set_num_threads(1)
