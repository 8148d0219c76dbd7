"""Matches structure in ATen ops, however a model spells it, and emits row ops."""
