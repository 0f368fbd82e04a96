"""A GPU-resident index sampler for PyTorch. Without a GPU, a tuned CPU path gives the same indices."""

import lazy_loader

__version__ = "0.1.0"

# __init__.pyi lists the public names. They load on first use, so that `gpusample --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
