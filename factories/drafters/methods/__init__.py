"""A module or a package for each kind of drafter. Each registers its record; see docs/internals/layout.md."""
