from pathlib import Path

from tests.tiers import FAST, MARKED, file_of


def test_every_entry_names_a_test_that_exists():
    """A test that was moved or renamed would lose its marker, or leave `make test-fast`, unnoticed."""
    for entries in (FAST, *MARKED.values()):
        for entry in entries:
            source = (Path(__file__).parent / file_of(entry)).read_text()
            function = entry.partition("::")[2].partition("[")[0]
            assert not function or f"def {function}(" in source, entry
