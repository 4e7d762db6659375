"""A tiny diffusers pipeline: saved, loaded and sampled from a seed."""

import sys
import tempfile

import numpy as np
import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

torch.manual_seed(0)
unet = UNet2DModel(
    sample_size=8,
    block_out_channels=(8, 16),
    layers_per_block=1,
    norm_num_groups=4,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
with tempfile.TemporaryDirectory() as folder:
    DDIMPipeline(unet, DDIMScheduler()).save_pretrained(folder)
    pipeline = DDIMPipeline.from_pretrained(folder)
    images = pipeline(num_inference_steps=3, generator=torch.Generator().manual_seed(1), output_type="np").images
np.savez(sys.argv[1], images=images)
