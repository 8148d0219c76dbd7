"""GGUF files as models: their tensors, config and tokenizer."""
