"""The `quantization_config` that each tool writes."""

FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False, "damp_percent": 0.01}
GPTQ |= {"true_sequential": True, "static_groups": False, "model_name_or_path": None, "model_file_base_name": None}
NESTED_NF4 = {
    **{"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False},
    **{"_load_in_4bit": True, "_load_in_8bit": False, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    **{"bnb_4bit_compute_dtype": "bfloat16", "bnb_4bit_quant_storage": "uint8", "llm_int8_threshold": 6.0},
    **{"llm_int8_enable_fp32_cpu_offload": False, "llm_int8_has_fp16_weight": False, "llm_int8_skip_modules": None},
}


def compressed(format_name, weights, activations=None, ignore=("lm_head",)):
    def arguments(given):
        usual = {"symmetric": True, "dynamic": False, "group_size": None, "block_structure": None, "actorder": None}
        return usual | {"observer": "minmax", "observer_kwargs": {}} | given

    group = {"targets": ["Linear"], "weights": arguments(weights), "output_activations": None}
    group["input_activations"] = activations and arguments(weights | activations)
    fields = {"quant_method": "compressed-tensors", "format": format_name, "quantization_status": "compressed"}
    return fields | {"config_groups": {"group_0": group}, "ignore": list(ignore), "kv_cache_scheme": None}


EACH_TOKEN = {"strategy": "token", "dynamic": True, "observer": None}
FP8_ROWS = {"num_bits": 8, "type": "float", "strategy": "channel"}
INT8_ROWS = FP8_ROWS | {"type": "int"}
INT4_GROUPS = {"num_bits": 4, "type": "int", "strategy": "group"}
FP4_GROUPS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}

STATIC_FP8 = {"num_bits": 8, "type": "float", "dynamic": False}
STATIC_FP4 = STATIC_FP8 | {"num_bits": 4, "group_size": 16}
_PRODUCER = {"producer": {"name": "modelopt", "version": "0.43.0"}}


def modelopt(algorithm, *groups, ignore):
    """As config.json has it. A group is its targets, and the type of its weights and activations."""
    listed = {
        f"group_{number}": {"targets": targets, "weights": kind, "input_activations": kind}
        for number, (targets, kind) in enumerate(groups)
    }
    fields = {"quant_method": "modelopt", "quant_algo": algorithm, "kv_cache_scheme": STATIC_FP8}
    return fields | _PRODUCER | {"config_groups": listed, "ignore": ignore}


def modelopt_file(algorithm, **fields):
    """As hf_quant_config.json has it."""
    return _PRODUCER | {"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", **fields}}
