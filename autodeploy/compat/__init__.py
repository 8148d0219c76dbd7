"""The names of vLLM and TensorRT-LLM: their options, classes and import paths."""
