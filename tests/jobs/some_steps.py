"""some_steps.py FOLDER STEPS: resume from a distributed checkpoint, log some steps of 12 samples, and save again.

The first run also reweights its mixture.
"""

import itertools
import json
import sys
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import gpusample

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
seed = 2**64 - 1 if not (folder / "saved").exists() else 0
sampler = gpusample.MixtureSampler({"a": 60, "b": 40}, num_samples=50, epoch_size=100, seed=seed)
dist.init_process_group("gloo")
loader = gpusample.DataLoader(range(100), 12 // dist.get_world_size(), sampler=sampler, num_workers=1)
if (folder / "saved").exists():
    dcp.load({"loader": loader}, checkpoint_id=folder / "saved")
everyone = [None] * dist.get_world_size()
dist.all_gather_object(everyone, [batch.tolist() for batch in itertools.islice(loader, steps)])
if seed:
    sampler.reweight({"b": 1})
dcp.save({"loader": loader}, checkpoint_id=folder / "saved")
if dist.get_rank() == 0:
    print(json.dumps(everyone))
dist.destroy_process_group()
