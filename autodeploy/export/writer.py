"""Collects the nodes and tensors of one ONNX file."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET, _IR_VERSION = 18, 8
_SMALL = 1024  # Bytes. Shape inference needs such tensors in the file itself.
_ALIGNMENT = 4096  # So that a runtime can map the tensors.


class Writer:
    """Values go by their names. With `is_large`, tensors go to a second file as they come, and are not kept."""

    def __init__(self, path: Path, *, is_large: bool) -> None:
        self._path, self._data = path, path.with_name(f"{path.name}.data") if is_large else None
        graph = helper.make_graph([], path.stem, [], [])
        versions = {"opset_imports": [helper.make_opsetid("", OPSET)], "ir_version": _IR_VERSION}
        self._model = helper.make_model(graph, producer_name="autodeploy", **versions)
        self._constants: dict[str, str] = {}

    def input(self, name: str, dtype: Any, *shape: int | str) -> str:
        self._model.graph.input.append(_described(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: Any, *shape: int | str) -> None:
        self._model.graph.node.append(helper.make_node("Identity", [value], [name]))
        self._model.graph.output.append(_described(name, dtype, shape))

    def tensor(self, name: str, array: np.ndarray) -> str:
        if self._data is None or array.nbytes <= _SMALL:
            self._model.graph.initializer.append(numpy_helper.from_array(array, name))
            return name
        with self._data.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": self._data.name, "offset": file.tell(), "length": array.nbytes}
            file.write(np.ascontiguousarray(array).data)
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        stored = self._model.graph.initializer.add(name=name, data_type=kind, dims=array.shape)
        stored.data_location = onnx.TensorProto.EXTERNAL
        for key, entry in place.items():
            stored.external_data.add(key=key, value=str(entry))
        return name

    def __call__(self, kind: str, *inputs: Any, results: int = 1, **attributes: Any) -> str:
        """Adds a node, and returns its last result. Floats, integers and lists of integers become constants."""
        names = [f"{kind}/{len(self._model.graph.node)}/{index}" for index in range(results)]
        given = [self._name(operand) for operand in inputs if operand is not None]
        self._model.graph.node.append(helper.make_node(kind, given, names, **attributes))
        return names[-1]

    def rows(self, x: str, *shape: int) -> str:
        """Gives each row that shape."""
        return self("Reshape", x, [-1, *shape])

    def save(self) -> None:
        onnx.save(self._model, self._path)
        onnx.checker.check_model(self._path, full_check=True)

    def _name(self, given: Any) -> str:
        if isinstance(given, str):
            return given
        if (key := repr(given)) not in self._constants:
            array = np.array(given, np.float32 if isinstance(given, float) else np.int64)
            self._constants[key] = self.tensor(f"constant/{len(self._constants)}", array)
        return self._constants[key]


def _described(name: str, dtype: Any, shape: tuple[int | str, ...]) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
