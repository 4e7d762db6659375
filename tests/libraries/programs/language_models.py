"""Tiny transformers models: saved and loaded, generating, and a mixture of experts with its gradient."""

import sys
import tempfile

import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM, BertConfig, LlamaConfig, MixtralConfig

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}

torch.manual_seed(0)
tokens = torch.randint(3, 50, (2, 6))
mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])

with tempfile.TemporaryDirectory() as folder:
    AutoModel.from_config(BertConfig(**SIZES)).save_pretrained(folder)
    features = AutoModel.from_pretrained(folder)(tokens, attention_mask=mask).last_hidden_state

llama = AutoModelForCausalLM.from_config(LlamaConfig(num_key_value_heads=1, initializer_range=0.5, **SIZES)).eval()
generated = llama.generate(tokens, attention_mask=mask, max_new_tokens=5, do_sample=False, pad_token_id=0)

experts = AutoModelForCausalLM.from_config(MixtralConfig(num_key_value_heads=2, num_local_experts=4, **SIZES))
loss = experts(tokens, labels=tokens).loss
loss.backward()

np.savez(
    sys.argv[1],
    features=features.detach().numpy(),
    generated=generated.numpy(),
    loss=loss.item(),
    gradients=torch.cat([parameter.grad.flatten() for parameter in experts.parameters()]).numpy(),
)
