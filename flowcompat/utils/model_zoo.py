"""Older names for downloading weights."""

from tqdm import tqdm

from flowcompat.hub import load_state_dict_from_url as load_url

__all__ = ["load_url", "tqdm"]
