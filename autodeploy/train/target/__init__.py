"""The target model, as the source of hidden states and labels for training."""
