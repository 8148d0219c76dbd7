"""The folders that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
TEST_DATA = ROOT / "tests" / "data"
SHARED_DATA = ROOT.parent / "shared" / "data"  # Public data that is no part of the project. It may be absent.
