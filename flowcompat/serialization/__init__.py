"""Checkpoints: torch's zip and legacy files, safetensors, shards and model folders."""

from flowcompat.serialization.allowlist import add_safe_globals, clear_safe_globals, get_safe_globals, safe_globals
from flowcompat.serialization.errors import CheckpointError, TruncatedError, UnsafeCheckpointError
from flowcompat.serialization.loading import default_restore_location, get_unsafe_globals_in_checkpoint, load
from flowcompat.serialization.pickler import location_tag
from flowcompat.serialization.saving import DEFAULT_PROTOCOL, save

__all__ = [
    "DEFAULT_PROTOCOL",
    "CheckpointError",
    "TruncatedError",
    "UnsafeCheckpointError",
    "add_safe_globals",
    "clear_safe_globals",
    "default_restore_location",
    "get_safe_globals",
    "get_unsafe_globals_in_checkpoint",
    "load",
    "location_tag",
    "safe_globals",
    "save",
]
