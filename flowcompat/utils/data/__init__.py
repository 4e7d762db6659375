"""Datasets, samplers and the loader that batches them."""

from flowcompat._compat.modules import module_getattr
from flowcompat.utils.data._utils.collate import default_collate, default_convert
from flowcompat.utils.data._utils.worker import get_worker_info
from flowcompat.utils.data.dataloader import DataLoader, _DatasetKind
from flowcompat.utils.data.dataset import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    random_split,
)
from flowcompat.utils.data.distributed import DistributedSampler
from flowcompat.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchSampler", "ChainDataset", "ConcatDataset", "DataLoader", "Dataset", "DistributedSampler", "IterableDataset",
    "RandomSampler", "Sampler", "SequentialSampler", "StackDataset", "Subset", "SubsetRandomSampler", "TensorDataset",
    "WeightedRandomSampler", "_DatasetKind", "default_collate", "default_convert", "get_worker_info", "random_split",
]  # fmt: skip

__getattr__ = module_getattr(__name__)
