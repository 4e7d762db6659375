"""Writing logs for TensorBoard, through tensorboardX, whose interface torch's follows."""

import functools
import os
from collections.abc import Callable
from typing import Any

import flowcompat as flow
from flowcompat.utils._pytree import tree_map_only

try:
    import tensorboardX
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "flowcompat writes TensorBoard logs with tensorboardX: pip install tensorboardX"
    ) from error


class SummaryWriter(tensorboardX.SummaryWriter):
    """Writes scalars, images, histograms and more into a folder."""

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        super().__init__(log_dir and os.fspath(log_dir), comment, purge_step, max_queue, flush_secs, filename_suffix)
        self.log_dir = self.logdir

    def get_logdir(self) -> str:
        """The folder."""
        return self.logdir

    def add_graph(self, *args: object, **kwargs: object) -> None:
        """Unsupported: it draws a TorchScript graph."""
        raise NotImplementedError("add_graph cannot be used: flowcompat does not support TorchScript graphs.")


def _as_array(tensor: flow.Tensor) -> Any:
    return (tensor.float() if tensor.dtype is flow.bfloat16 else tensor).numpy(force=True)


def _taking_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def add(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(flow.Tensor, _as_array, (args, kwargs))
        return method(*args, **kwargs)

    return add


# tensorboardX knows torch's tensors by the name of their class, and so not ours.
for _name in dir(SummaryWriter):
    if _name.startswith("add_"):
        setattr(SummaryWriter, _name, _taking_tensors(getattr(SummaryWriter, _name)))
