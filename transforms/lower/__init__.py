"""Turns what no pattern has matched into row ops, or else into fallbacks."""
