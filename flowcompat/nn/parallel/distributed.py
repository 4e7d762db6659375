"""The class that libraries test for when they unwrap a model."""

from typing import Any

from flowcompat.nn.modules.module import Module


class DistributedDataParallel(Module):
    """Not supported: flowcompat trains in one process."""

    def __init__(self, module: Module, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "torch.nn.parallel.DistributedDataParallel: flowcompat has no process groups. "
            "Run the script as one process, and use the model unwrapped."
        )
