"""Configs, errors and the types that the other folders exchange."""
