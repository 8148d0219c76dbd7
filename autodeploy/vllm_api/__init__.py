"""What vLLM's scripts import beside `LLM` and `SamplingParams`."""
