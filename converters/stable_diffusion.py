"""Rename a single-file Stable Diffusion 1.x or 2.x checkpoint into diffusers' components.

The depth and width of each network are read off its keys, so no configuration is needed.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from flowcompat.serialization.rules import Rename, renamed
from flowcompat.serialization.stored import LazyTensor

State = dict[str, Any]

_UNET, _VAE = "model.diffusion_model.", "first_stage_model."
_CLIP, _OPEN_CLIP = "cond_stage_model.transformer.", "cond_stage_model.model."
_UNET_MARK, _VAE_MARK = "input_blocks.0.0.weight", "decoder.mid.block_1.conv1.weight"
# Version 2 conditions on the last but one of OpenCLIP's 24 layers, so diffusers leaves the last out.
_OPEN_CLIP_UNUSED = ("transformer.resblocks.23.", "text_projection", "logit_scale", "attn_mask")

_UNET_PLACES = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "input_blocks.0.0": "conv_in",
    "middle_block.0": "mid_block.resnets.0",
    "middle_block.1": "mid_block.attentions.0",
    "middle_block.2": "mid_block.resnets.1",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
_UNET_LAYERS = (
    Rename("in_layers.0", "norm1"),
    Rename("in_layers.2", "conv1"),
    Rename("emb_layers.1", "time_emb_proj"),
    Rename("out_layers.0", "norm2"),
    Rename("out_layers.3", "conv2"),
    Rename("skip_connection", "conv_shortcut"),
    Rename("op", "conv"),
)
_VAE_LAYERS = (
    Rename("mid.block_1", "mid_block.resnets.0"),
    Rename("mid.block_2", "mid_block.resnets.1"),
    Rename("attn_1.norm", "attn_1.group_norm"),
    *(Rename(f"attn_1.{letter}", f"attn_1.to_{letter}") for letter in "qkv"),
    Rename("attn_1.proj_out", "attn_1.to_out.0"),
    Rename("mid.attn_1", "mid_block.attentions.0"),
    Rename("down", "down_blocks"),
    Rename("up", "up_blocks"),
    Rename("block", "resnets"),
    Rename("downsample", "downsamplers.0"),
    Rename("upsample", "upsamplers.0"),
    Rename("nin_shortcut", "conv_shortcut"),
    Rename("norm_out", "conv_norm_out"),
)
_OPEN_CLIP_LAYERS = (
    Rename("token_embedding", "embeddings.token_embedding"),
    Rename("positional_embedding", "embeddings.position_embedding.weight"),
    Rename("transformer.resblocks", "encoder.layers"),
    Rename("ln_final", "final_layer_norm"),
    Rename("ln_1", "layer_norm1"),
    Rename("ln_2", "layer_norm2"),
    Rename("c_fc", "fc1"),
    Rename("c_proj", "fc2"),
    Rename("attn", "self_attn"),
)


def find_state(contents: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the weights of a single-file checkpoint, or of a VAE saved in its layout. Otherwise None."""
    for state in (contents, contents.get("state_dict")):
        if isinstance(state, Mapping) and any(
            key in state for key in (_UNET + _UNET_MARK, _VAE + _VAE_MARK, _VAE_MARK)
        ):
            return state
    return None


def has_original_names(model_state: Mapping[str, Any]) -> bool:
    """Whether a model is built like the original code's, so that it takes the file as it is."""
    return any(key.endswith((_UNET_MARK, _VAE_MARK, "mid.block_1.conv1.weight")) for key in model_state)


def to_components(state: Mapping[str, Any], *, ema: bool = False) -> dict[str, State]:
    """Return the weights of "unet", "vae" and "text_encoder", as far as the file has them."""
    if any(key.startswith("conditioner.") for key in state):
        raise ValueError("This is a Stable Diffusion XL checkpoint. Only versions 1.x and 2.x can be converted.")
    unet = _under(state, _UNET)
    if ema:
        unet = _averaged(unet, state)
    bare_vae = {key: state[key] for key in state if key.startswith(("encoder.", "decoder.", "quant_", "post_quant_"))}
    components = {
        "unet": _convert_unet(unet),
        "vae": _convert_vae(_under(state, _VAE) or bare_vae),
        "text_encoder": _convert_clip(_under(state, _CLIP)) or _convert_open_clip(_under(state, _OPEN_CLIP)),
    }
    return {name: weights for name, weights in components.items() if weights}


def _under(state: Mapping[str, Any], prefix: str) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _averaged(unet: State, state: Mapping[str, Any]) -> State:
    """Take the moving averages, which are stored under the same names with the dots taken out."""
    names = {key: "model_ema.diffusion_model" + key.replace(".", "") for key in unet}
    if not names or any(name not in state for name in names.values()):
        raise ValueError("The checkpoint has no EMA weights for its UNet. Leave out ema=True.")
    return {key: state[name] for key, name in names.items()}


def _unet_places(unet: State, original: str, path: str) -> dict[str, str]:
    """Group one path's flat list of layers into blocks, each of which ends with its resampler."""
    parts = {(int(m[1]), int(m[2])) for key in unet if (m := re.match(rf"{original}\.(\d+)\.(\d+)\.", key))}
    places, block, layer = {}, 0, -1
    for index, part in sorted(parts):
        name = f"{original}.{index}.{part}"
        if f"{name}.in_layers.0.weight" in unet:
            layer += 1
            places[name] = f"{path}_blocks.{block}.resnets.{layer}"
        elif f"{name}.proj_in.weight" in unet:
            places[name] = f"{path}_blocks.{block}.attentions.{layer}"
        elif f"{name}.op.weight" in unet or f"{name}.conv.weight" in unet:
            places[name] = f"{path}_blocks.{block}.{path}samplers.0"
            block, layer = block + 1, -1
    return places


def _convert_unet(unet: State) -> State:
    places = _UNET_PLACES | _unet_places(unet, "input_blocks", "down") | _unet_places(unet, "output_blocks", "up")
    converted = {}
    for key, value in unet.items():
        place = next((place for depth in (3, 2) if (place := ".".join(key.split(".")[:depth])) in places), None)
        if place is None:
            raise ValueError(f'"{_UNET}{key}" is not part of a Stable Diffusion 1.x or 2.x UNet.')
        converted[renamed(places[place] + key.removeprefix(place), _UNET_LAYERS)] = value
    return converted


def _convert_vae(vae: State) -> State:
    level = re.compile(r"(?<=^decoder\.up\.)\d+")
    top = max((int(match[0]) for key in vae if (match := level.search(key))), default=0)
    converted = {}
    for key, value in vae.items():
        if key.startswith("loss."):  # the discriminator that it was trained against
            continue
        # The original numbers the decoder's levels by resolution, and diffusers in the order they run.
        key = renamed(level.sub(lambda match: str(top - int(match[0])), key), _VAE_LAYERS)
        is_pointwise = ".attentions." in key and len(value.shape) == 4
        converted[key] = value.reshape(tuple(value.shape[:2])) if is_pointwise else value
    return converted


def _convert_clip(clip: State) -> State:
    weights = {key: value for key, value in clip.items() if not key.endswith("position_ids")}
    return {"text_model." + key.removeprefix("text_model."): value for key, value in weights.items()}


def _convert_open_clip(clip: State) -> State:
    converted: State = {}
    for key, value in clip.items():
        if key.startswith(_OPEN_CLIP_UNUSED):
            continue
        key = "text_model." + renamed(key, _OPEN_CLIP_LAYERS)
        layer, fused, kind = key.partition(".in_proj_")
        if fused:
            converted |= {f"{layer}.{letter}_proj.{kind}": _third(value, part) for part, letter in enumerate("qkv")}
        else:
            converted[key] = value
    return converted


def _third(value: Any, part: int) -> Any:
    rows = value.shape[0] // 3
    span = slice(part * rows, (part + 1) * rows)
    if isinstance(value, LazyTensor):
        return value.derive(("third", part), lambda tensor: tensor[span], (rows, *value.shape[1:]))
    return value[span]
