"""The version's class, where libraries and pickles look for it."""

from flowcompat.version import TorchVersion, __version__

__all__ = ["TorchVersion", "__version__"]
