"""Configs, outputs and the step's contracts: the types that the other folders exchange."""
