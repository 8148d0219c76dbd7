"""Tiny random hybrid models."""

from tests.end_to_end.architectures.tiny import tiny_of


def save_hybrid(folder, layers=3, **fields):
    """A Qwen3.5 whose second layer is attention. Any later ones are recurrent, so they must see every row."""
    kinds = ["full_attention" if layer == 1 else "linear_attention" for layer in range(layers)]
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 24}
    sizes |= {"num_hidden_layers": layers, "layer_types": kinds, "max_position_embeddings": 512}
    tiny_of("qwen3_5_text", **sizes | fields).save_pretrained(folder)
    return folder
