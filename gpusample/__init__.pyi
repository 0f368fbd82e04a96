from .functions.draws import AliasTable as AliasTable
from .functions.draws import multinomial as multinomial
from .functions.permutation import Permutation as Permutation
from .functions.priority import PrioritySampler as PrioritySampler
from .functions.shuffles import randperm as randperm
from .functions.slices import shuffle_slice as shuffle_slice
from .functions.split import random_split as random_split
from .loaders.boundaries import collate_packed as collate_packed
from .loaders.data import DataLoader as DataLoader
from .loaders.packed import PackedDataset as PackedDataset
from .loaders.separation import check_packing as check_packing
from .loaders.tensor import TensorLoader as TensorLoader
from .samplers.base import Sampler as Sampler
from .samplers.batch import BatchSampler as BatchSampler
from .samplers.chunks import ChunkSampler as ChunkSampler
from .samplers.custom import CustomSampler as CustomSampler
from .samplers.grouped import GroupedBatchSampler as GroupedBatchSampler
from .samplers.mixture import MixtureSampler as MixtureSampler
from .samplers.packing import PackingSampler as PackingSampler
from .samplers.subset import SubsetRandomSampler as SubsetRandomSampler
from .samplers.uniform import DistributedSampler as DistributedSampler
from .samplers.uniform import RandomSampler as RandomSampler
from .samplers.uniform import SequentialSampler as SequentialSampler
from .samplers.weighted import WeightedRandomSampler as WeightedRandomSampler

__version__: str
