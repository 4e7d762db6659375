"""Pipeline folders, and single-file Stable Diffusion against diffusers' own loader."""

import re

import pytest
import safetensors.torch
import torch

import converters
import flowcompat as flow
from tests.serialization.files import assert_same, write_shards

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")


def small_pipeline(version):
    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}
    text = transformers.CLIPTextConfig(
        vocab_size=3, hidden_size=8, projection_dim=8, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
    )
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(4, 8, 8),
        layers_per_block=2,
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=2,
        use_linear_projection=version == 2,
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4, 8, 8),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=2,
    )
    parts = {"unet": unet, "vae": vae, "text_encoder": transformers.CLIPTextModel(text)}
    for part in parts.values():
        for parameter in part.parameters():
            parameter.data.normal_()
    return diffusers.StableDiffusionPipeline(
        **parts,
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[]),
        scheduler=diffusers.PNDMScheduler(steps_offset=1, skip_prk_steps=True),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def respelled(module, prefix, substitutions):
    state = {}
    for key, value in module.state_dict().items():
        for pattern, replacement in substitutions:
            key = re.sub(pattern, replacement, key)
        state[prefix + key] = value
    return state


def original_unet(unet):
    resnet = {"norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1"}
    resnet |= {"norm2": "out_layers.0", "conv2": "out_layers.3", "conv_shortcut": "skip_connection"}

    def numbered(name, first):
        return lambda m: f"{name}.{first + 3 * int(m[1]) + int(m[3])}.{int(m[2] == 'attentions')}"

    substitutions = [
        (r"(resnets\.\d\.)(\w+)", lambda m: m[1] + resnet[m[2]]),
        (r"down_blocks\.(\d)\.(resnets|attentions)\.(\d)", numbered("input_blocks", 1)),
        (r"up_blocks\.(\d)\.(resnets|attentions)\.(\d)", numbered("output_blocks", 0)),
        (r"down_blocks\.(\d)\.downsamplers\.0\.conv", lambda m: f"input_blocks.{3 * int(m[1]) + 3}.0.op"),
        (r"up_blocks\.0\.upsamplers\.0", "output_blocks.2.1"),
        (r"up_blocks\.1\.upsamplers\.0", "output_blocks.5.2"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
        (r"mid_block\.attentions\.0", "middle_block.1"),
        (r"time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
        ("^conv_in", "input_blocks.0.0"),
        ("^conv_norm_out", "out.0"),
        ("^conv_out", "out.2"),
    ]
    return respelled(unet, "model.diffusion_model.", substitutions)


def original_vae(vae):
    substitutions = [
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        (r"up_blocks\.(\d)", lambda m: f"up.{2 - int(m[1])}"),
        (r"samplers\.0", "sample"),
        (r"to_out\.0", "proj_out"),
        (r"\.to_|\.group_|\.conv_(?=norm)", "."),
        *{"down_blocks": "down", "resnets": "block", "conv_shortcut": "nin_shortcut"}.items(),
    ]
    state = respelled(vae, "first_stage_model.", substitutions)
    return {key: value[:, :, None, None] if value.ndim == 2 else value for key, value in state.items()}


def original_text_encoder(encoder, version):
    if version == 1:
        prefix = "cond_stage_model.transformer.text_model."
        return respelled(encoder, prefix, [(r"^text_model\.", "")]) | {
            prefix + "embeddings.position_ids": torch.ones(1)
        }
    substitutions = {
        r"^text_model\.": "",
        r"embeddings\.position_embedding\.weight": "positional_embedding",
        r"embeddings\.": "",
        r"encoder\.layers": "transformer.resblocks",
        "final_layer_norm": "ln_final",
        "layer_norm": "ln_",
        "fc1": "c_fc",
        "fc2": "c_proj",
        "self_attn": "attn",
    }
    state = respelled(encoder, "cond_stage_model.model.", substitutions.items())
    for key in [key for key in state if "q_proj" in key]:
        fused = torch.cat([state.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"])
        state[key.replace("q_proj.", "in_proj_")] = fused
    unused = {"text_projection": torch.ones(8, 8), "transformer.resblocks.23.ln_1.weight": torch.ones(8)}
    return state | {f"cond_stage_model.model.{key}": value for key, value in unused.items()}


def weights_of(pipeline):
    return {name: dict(getattr(pipeline, name).state_dict()) for name in ("unet", "vae", "text_encoder")}


@pytest.mark.parametrize("version", [1, 2])
def test_single_file_matches_diffusers_loader(version, tmp_path):
    pipeline = small_pipeline(version)
    pipeline.save_pretrained(tmp_path / "config")
    state = original_unet(pipeline.unet) | original_vae(pipeline.vae)
    state |= original_text_encoder(pipeline.text_encoder, version) | {"betas": torch.ones(3)}
    path = tmp_path / "sd.ckpt"
    torch.save({"state_dict": state, "global_step": 1}, path)
    kind = diffusers.StableDiffusionPipeline
    theirs = kind.from_single_file(str(path), config=str(tmp_path / "config"), local_files_only=True)

    converters.single_file_to_folder(path, tmp_path / "out", config=tmp_path / "config")
    assert_same(weights_of(kind.from_pretrained(tmp_path / "out")), weights_of(theirs), layout=False)
    components = converters.read_pipeline(path)
    assert_same(components["unet"], weights_of(pipeline)["unet"], layout=False)
    assert_same(components["vae"], weights_of(pipeline)["vae"], layout=False)
    assert len(components["text_encoder"]) == len(weights_of(pipeline)["text_encoder"])
    with pytest.raises(FileExistsError):
        converters.single_file_to_folder(path, tmp_path / "out")


def test_ema_weights_and_a_single_component():
    key = "model.diffusion_model.input_blocks.0.0.weight"
    state = {key: flow.zeros(2, 2), "model_ema.diffusion_modelinput_blocks00weight": flow.ones(2, 2)}
    assert converters.read_pipeline(state, ema=True)["unet"]["conv_in.weight"].all()
    unet = flow.nn.ModuleDict({"conv_in": flow.nn.Linear(2, 2, bias=False)})
    assert converters.load_into(unet, state).rules == [converters.Select("unet")]
    assert not unet.conv_in.weight.any()
    with pytest.raises(ValueError, match="XL"):
        converters.read_pipeline(state | {"conditioner.embedders.0.weight": flow.ones(1)})


@pytest.fixture
def folder(tmp_path):
    for name in ("vae", "text_encoder", "scheduler"):
        (tmp_path / name).mkdir()
    (tmp_path / "model_index.json").write_text("{}")
    old = {"attn.query.weight": torch.ones(2, 2), "attn.proj_attn.weight": torch.ones(2, 2)}
    safetensors.torch.save_file(old, tmp_path / "vae/diffusion_pytorch_model.safetensors")
    halves = {key: (value / 2).half() for key, value in old.items()}
    safetensors.torch.save_file(halves, tmp_path / "vae/diffusion_pytorch_model.fp16.safetensors")
    write_shards(tmp_path / "text_encoder", {"query.weight": torch.ones(3, 2), "query.bias": torch.ones(3)})
    return tmp_path


def test_folder_with_variants_shards_and_old_names(folder):
    components = converters.read_pipeline(folder, variant="fp16")
    assert {name: sorted(weights) for name, weights in components.items()} == {
        "text_encoder": ["query.bias", "query.weight"],
        "vae": ["attn.to_out.0.weight", "attn.to_q.weight"],
    }
    assert components["vae"]["attn.to_q.weight"].dtype == flow.float16
    assert converters.read_pipeline(folder)["vae"]["attn.to_q.weight"].dtype == flow.float32
    with pytest.raises(FileNotFoundError, match="bf16"):
        converters.read_pipeline(folder, variant="bf16")


def test_a_pipeline_is_loaded_whole_or_not_at_all(folder):
    nn = flow.nn
    attention = nn.ModuleDict({"to_q": nn.Linear(2, 2, False), "to_out": nn.Sequential(nn.Linear(2, 2, False))})
    models = {"vae": nn.ModuleDict({"attn": attention}), "text_encoder": nn.ModuleDict({"query": nn.Linear(2, 9)})}
    with pytest.raises(converters.MismatchError, match="size mismatch"):
        converters.load_pipeline(models, folder)
    assert (attention.to_q.weight != 1).all()
    models["text_encoder"]["query"] = nn.Linear(2, 3)
    assert all(report.complete for report in converters.load_pipeline(models, folder).values())
    assert (attention.to_q.weight == 1).all()
