"""Training data: reading the dataset, generating answers, storing hidden states and packing sequences."""
