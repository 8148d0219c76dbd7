"""The engine on an emulated GPU."""

import pytest

from tests.gpu.emulation import emulated
from tests.gpu.engine_checks import CHECKS


@pytest.mark.parametrize("name", [name for name in CHECKS if not name.endswith("-eagle")])
def test_in_the_interpreter(name, tmp_path):
    with emulated():
        CHECKS[name](tmp_path, 1)
