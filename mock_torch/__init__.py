"""The import hook: while it is on, `import torch` gives flowcompat."""

from mock_torch._children import hooked_environment
from mock_torch._switch import Block, disable, enable, is_enabled

__all__ = ["Block", "disable", "enable", "hooked_environment", "is_enabled"]
