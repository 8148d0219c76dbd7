"""Edited copies of the GGUF files."""

import gguf

from tests.factories.checkpoint.quantized.originals import DATA


def rewritten(folder, metadata=(), tensors=(), *, source="llama3"):
    """A copy of a file with other metadata and tensors. `None` drops one."""
    reader = gguf.GGUFReader(DATA / "gguf" / f"{source}.gguf")
    fields = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    fields |= dict(metadata)
    writer = gguf.GGUFWriter(folder / "model.gguf", fields.pop("general.architecture"))
    for name, value in fields.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, stored in (
        {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors} | dict(tensors)
    ).items():
        if stored is not None:
            writer.add_tensor(name, stored[0], raw_dtype=stored[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"
