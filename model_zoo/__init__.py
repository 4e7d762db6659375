"""Real pretrained models, as ordinary PyTorch programs that run on flowcompat."""
