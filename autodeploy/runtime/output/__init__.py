"""From a sequence's new tokens to what its caller sees: stop rules, text, metrics and streams."""
