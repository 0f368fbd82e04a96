"""torchrun --nproc-per-node 2 examples/with_ddp.py runs/ddp"""

import os

import torch
import torch.distributed as dist
import toy

import gpusample


def main() -> None:
    options, device = toy.options(), torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model, path, start = toy.Model().to(device), options.folder / "checkpoint.pt", 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = gpusample.DataLoader(toy.dataset(), options.batch_size, shuffle=True, seed=7, num_workers=options.workers)
    if path.exists():
        saved = torch.load(path, weights_only=True)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        start = saved["loader"]["epoch"]
    loader.sampler.check_ranks_agree()

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for epoch in range(start, toy.EPOCHS):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader, 1):
            parallel(batch["x"].to(device), batch["labels"].to(device))["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % toy.SAVE_EVERY == 0 and dist.get_rank() == 0:  # the state is the same on every rank
                torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, path.with_suffix(".new"))
                path.with_suffix(".new").replace(path)
    model.report()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
