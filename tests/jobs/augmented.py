"""augmented.py FOLDER WORKERS: DDP on randomly augmented data. It logs each step's inputs, and saves every other."""

import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import gpusample


class Augmented:
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.tensor([index, torch.randn(()), np.random.rand(), random.random()])


if __name__ == "__main__":
    folder, workers = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank + world)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    loader = gpusample.DataLoader(Augmented(), 12 // world, True, num_workers=workers, seed=7, seed_samples=True)
    saved = torch.load(folder / "saved") if (folder / "saved").exists() else {"step": 0, "loader": loader.state_dict()}
    loader.load_state_dict(saved["loader"])
    step = saved["step"]
    while step < 12:
        for batch in loader:
            everyone = [torch.empty_like(batch) for _ in range(world)]
            dist.all_gather(everyone, batch)
            if rank == 0:
                torch.save(torch.stack(everyone, 1).flatten(0, 1), folder / f"step{step}-world{world}")
            model(batch).sum().backward()
            optimizer.step()
            step += 1
            if step % 2 == 0 and rank == 0:
                torch.save({"step": step, "loader": loader.state_dict()}, folder / "saved")
    dist.destroy_process_group()
