"""Gives each site of a loaded graph its tables, and writes the model's own adapter into them."""

import math

import torch
from torch.fx import GraphModule, Node

from autodeploy.base.errors import InsufficientMemoryError
from autodeploy.base.memory import free_bytes
from autodeploy.kernels import memory, ops
from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.weight_format import FLOAT32, WeightFormat
from autodeploy.transforms.adapters.loaded_matrix import base_product, row_reader
from autodeploy.transforms.adapters.segments import Use, segments_of
from autodeploy.transforms.adapters.tables import TABLES, AdapterTables, Site
from autodeploy.transforms.ir.context import AdapterRoom, Context
from autodeploy.transforms.ir.edit import add_attribute, emit, replace
from autodeploy.transforms.ir.graph import IDLE_LAYERS, arguments, calls, gpu_matrix, named_arguments, numel

_Spec = tuple[tuple[int, ...], torch.dtype]
_NAMES = "starts", "ranks", "down", "up", "has_gains", "gains"
_MOSTLY_USED_RANK = 32  # In larger tables, huge pages would make a small adapter pay for rows that it never touches.


def _only_scales(node: Node) -> bool:
    return segments_of(node)[0].use == Use.GAINS


def _factor_dtype(product: Node, context: Context) -> torch.dtype:
    """On a GPU, the type that the base's product rounds its inputs to, so that tensor cores take both.

    On a CPU, decoding is bound by the bytes read. Float16 has three more bits than bfloat16, and a factor that is
    below its range adds next to nothing.
    """
    if product.target is ops.packed_embedding:
        return torch.float32
    if not context.gpu:
        is_beside_float32 = WeightFormat.of(named_arguments(product)["weight_format"]) == FLOAT32
        return torch.float32 if context.keeps_float32 or is_beside_float32 else torch.float16
    operand = Operand.of(gpu_matrix(product).layout)
    return torch.bfloat16 if operand.is_fp8 else operand.dtype


def _specs(node: Node, room: AdapterRoom, context: Context) -> list[_Spec]:
    y, x, *_ = arguments(node)
    count, outputs = len(segments_of(node)), numel(y)
    if _only_scales(node):
        rank, inputs, dtype = 1, outputs // count, torch.float32
    else:
        given = named_arguments(product := base_product(y))
        inputs = given.get("count") or given.get("inputs") or numel(x)
        rank, dtype = room.max_rank, _factor_dtype(product, context)
    return [
        ((count + 1,), torch.int64),
        ((room.slots, count), torch.int64),
        ((room.slots, count, rank, inputs), dtype),
        ((room.slots, rank, outputs), dtype),
        ((room.slots,), torch.int64),
        ((room.slots, outputs), torch.float32),
    ]


def _check_room(specs: list[_Spec], room: AdapterRoom, context: Context) -> None:
    needed = sum(math.prod(sizes) * dtype.itemsize for sizes, dtype in specs)
    is_on_cuda = context.gpu is not None and context.gpu.type == "cuda"
    if needed > (free := torch.cuda.mem_get_info(context.gpu)[0] if is_on_cuda else free_bytes()):
        raise InsufficientMemoryError(
            f"{room.slots} adapters of rank {room.max_rank} need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is "
            "free beside the weights. Lower max_loras or max_lora_rank."
        )


def allocate_adapters(module: GraphModule, context: Context) -> int:
    room = context.adapter_room or (context.adapter and AdapterRoom(1, max(context.adapter.rank, 1)))
    if not room:
        return 0
    nodes = calls(module, ops.lora_site)
    specs = [spec for node in nodes for spec in _specs(node, room, context)]
    if context.adapter_room and not context.on_meta:
        _check_room(specs, room, context)
    huge_pages = context.adapter is not None or room.max_rank <= _MOSTLY_USED_RANK
    allocated = iter(memory.allocate(specs, huge_pages=huge_pages, on_meta=context.on_meta, gpu=context.gpu))
    sites = []
    for number, node in enumerate(nodes):
        y, x, *_ = given = arguments(node)
        tensors = {name: next(allocated) for name in _NAMES}
        read_rows = None if context.on_meta or _only_scales(node) else row_reader(y, x, context)
        sites.append(Site(segments_of(node), read_rows, y.target is ops.packed_embedding, **tensors))
        stored = [add_attribute(module, node, f"lora_{name}_{number}", tensor) for name, tensor in tensors.items()]
        replace(node, emit(node, ops.add_lora, *given[:-1], *stored))
    tables = module.meta[TABLES] = AdapterTables(sites, room, module.meta.get(IDLE_LAYERS, []), context.ranks)
    if context.adapter:
        tables.check(context.adapter)
    if not context.on_meta:
        tables.rewrite()
        if context.adapter:
            tables.write(0, context.adapter)
    return len(nodes)
