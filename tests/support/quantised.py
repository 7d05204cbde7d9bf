"""Quantised releases of a tiny checkpoint, as each tool writes them, with none of those tools."""

import re
import shutil

import torch
import transformers as hf

from tests.support.tiny_models import read_json, read_weights, write_json, write_weights

_GROUP, _BLOCK, _FP8_MAX = 32, 128, 448
_LANGUAGE_LAYER = r".*layers\.\d+\..*(_proj\.weight|experts\.\w+_proj)"
_TOWER_LAYER = r".*blocks\.\d+\.attn\.(qkv|proj)\.weight"


def release(original, folder, method, *, tower=False, plain_copy=None):
    """`plain_copy` is a folder for the same model, with the weights that the stored ones mean."""
    pack, save_settings = METHODS[method]
    dtype = torch.float16 if method in ("awq", "gptq") else torch.bfloat16
    stored, meant = {}, {}
    for name, weight in read_weights(original).items():
        meant[name] = weight.to(dtype)
        if re.fullmatch(_LANGUAGE_LAYER, name) or (tower and re.fullmatch(_TOWER_LAYER, name)):
            parts, meant[name] = pack(weight.float())
            for part, tensor in parts.items():  # stacked experts have no ".weight" in their names
                is_layer = name.endswith(".weight")
                stored[name[:-6] + part if is_layer else name + part[6:]] = tensor
        else:
            stored[name] = meant[name]
    shutil.copytree(original, folder, dirs_exist_ok=True)
    write_weights(folder, stored, num_shards=2)
    save_settings(folder)
    if plain_copy:
        write_weights(shutil.copytree(original, plain_copy, dirs_exist_ok=True), meant)
    return folder


def _fp8(weight, scale):
    stored = (weight / scale).to(torch.float8_e4m3fn)
    return stored, stored.float() * scale


def _fp8_by_block(weight):
    rows, columns = weight.shape[-2:]
    scales = torch.max_pool2d(weight.abs()[None], _BLOCK, ceil_mode=True)[0] / _FP8_MAX
    spread = scales.repeat_interleave(_BLOCK, -2).repeat_interleave(_BLOCK, -1)
    stored, meant = _fp8(weight, spread[..., :rows, :columns])
    return {"weight": stored, "weight_scale_inv": scales}, meant


def _fp8_by_row(weight):
    scales = (weight.abs().amax(-1, keepdim=True) / _FP8_MAX).bfloat16()
    stored, meant = _fp8(weight.clamp(-_FP8_MAX * scales, _FP8_MAX * scales), scales)
    return {"weight": stored, "weight_scale": scales}, meant


def _fp8_by_tensor(weight):
    stored, meant = _fp8(weight, scale := weight.abs().max() / _FP8_MAX)
    return {"weight": stored, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, meant


def _int4(weight):
    """Values as [inputs, outputs] around a zero point of 8, and scales as [groups, outputs]."""
    scales = (weight.T.unflatten(0, (-1, _GROUP)).abs().amax(1) / 7).half()
    spread = scales.float().repeat_interleave(_GROUP, 0)
    values = (weight.T / spread).round()
    return values.int() + 8, scales, (values * spread).T


def _packed(values, order=range(8)):
    """Eight to an int32, along the last axis."""
    eights = values.unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).int()


def _awq(weight):
    values, scales, meant = _int4(weight)
    zeros = _packed(torch.full(scales.shape, 8))
    packed = _packed(values, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": packed, "qzeros": zeros, "scales": scales}, meant


def _gptq(weight):
    values, scales, meant = _int4(weight)
    zeros = _packed(torch.full(scales.shape, 8 - 1))
    groups = torch.arange(len(values), dtype=torch.int32) // _GROUP
    parts = {"qweight": _packed(values.T).T, "qzeros": zeros, "scales": scales, "g_idx": groups}
    return parts, meant


def _tower_layers(folder):
    names = read_json(folder / "model.safetensors.index.json")["weight_map"]
    return sorted({name.rpartition(".")[0] for name in names if "visual." in name})


def _add_to(path, **settings):
    write_json(path, read_json(path) | settings)


def _save_fp8(folder):
    routers = [f"model.language_model.layers.{layer}.mlp.gate" for layer in range(4)]
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    settings["ignored_layers"] = ["lm_head", *routers, *_tower_layers(folder)]
    settings["weight_block_size"] = [_BLOCK, _BLOCK]
    _add_to(folder / "config.json", quantization_config=settings)


def _save_awq(folder):
    settings = {"quant_method": "awq", "version": "gemm", "zero_point": True}
    _save_as_transformers_4(folder, settings | {"modules_to_not_convert": ["visual"]})


def _save_gptq(folder):
    _save_as_transformers_4(folder, {"quant_method": "gptq", "sym": True, "desc_act": False})


def _save_as_transformers_4(folder, settings):
    """It leaves out the tower's defaults, and spells out the image processor's."""
    config = read_json(folder / "config.json")
    defaults = type(hf.AutoConfig.from_pretrained(folder).vision_config)().to_dict()
    own = {key: each for key, each in config["vision_config"].items() if each != defaults.get(key)}
    config["vision_config"] = own | {"model_type": config["model_type"], "torch_dtype": "float16"}
    config["quantization_config"] = settings | {"bits": 4, "group_size": _GROUP}
    config.get("text_config", {}).pop("dtype", None)
    write_json(folder / "config.json", config | {"torch_dtype": "float16"})
    images = read_json(folder / "preprocessor_config.json")
    if "size" not in images:
        images["size"] = {
            "shortest_edge": images["min_pixels"],
            "longest_edge": images["max_pixels"],
        }
    images |= dict.fromkeys(["do_convert_rgb", "do_normalize", "do_rescale", "do_resize"], True)
    write_json(
        folder / "preprocessor_config.json", images | {"resample": 3, "rescale_factor": 1 / 255}
    )


def _save_compressed_tensors(folder):
    """By today's transformers, which nests the config, and gives the processor other files."""
    processor, config = (kind.from_pretrained(folder) for kind in (hf.AutoProcessor, hf.AutoConfig))
    for path in [*folder.glob("*preprocessor_config.json"), *folder.glob("chat_template.*")]:
        path.unlink()
    processor.save_pretrained(folder)
    config.save_pretrained(folder)
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    settings = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", *_tower_layers(folder)],
    }
    _add_to(folder / "config.json", quantization_config=settings)


def _save_modelopt(folder):
    """Nothing in config.json says that it is quantised."""
    settings = {"quant_algo": "FP8", "exclude_modules": ["lm_head", "*visual*"]}
    described = {"producer": {"name": "modelopt"}, "quantization": settings}
    write_json(folder / "hf_quant_config.json", described)


METHODS = {
    "fp8": (_fp8_by_block, _save_fp8),
    "awq": (_awq, _save_awq),
    "gptq": (_gptq, _save_gptq),
    "compressed-tensors": (_fp8_by_row, _save_compressed_tensors),
    "modelopt": (_fp8_by_tensor, _save_modelopt),
}
