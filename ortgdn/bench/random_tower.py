"""Vision towers with random weights."""

from collections.abc import Mapping

from ortgdn.export.synthetic import Shapes

_COMMON = {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
_SMALL = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
_MIDDLE = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
_LARGE = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}


def tower_config(geometry: str, hidden_size: int) -> dict[str, int]:
    """The `vision_config` of a published model, whose text has `hidden_size`."""
    sizes = {"0.8b": _SMALL, "2b": _MIDDLE, "4b": _MIDDLE}.get(geometry, _LARGE)
    return _COMMON | sizes | {"num_position_embeddings": 2304, "out_hidden_size": hidden_size}


def tower_shapes(config: Mapping[str, int]) -> Shapes:
    width, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    joined = config["spatial_merge_size"] ** 2 * width
    block = {
        **dict.fromkeys(("norm1", "norm2"), (width,)),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "mlp.linear_fc1": (inner, width),
        "mlp.linear_fc2": (width, inner),
    }
    modules: Shapes = {
        "patch_embed.proj": (width, 3, config["temporal_patch_size"], patch, patch),
        **{f"blocks.{i}.{name}": block[name] for i in range(config["depth"]) for name in block},
        "merger.norm": (width,),
        "merger.linear_fc1": (joined, joined),
        "merger.linear_fc2": (config["out_hidden_size"], joined),
    }
    shapes: Shapes = {"model.visual.pos_embed.weight": (config["num_position_embeddings"], width)}
    for name, shape in modules.items():
        shapes |= {f"model.visual.{name}.weight": shape, f"model.visual.{name}.bias": shape[:1]}
    return shapes
