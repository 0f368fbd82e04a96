"""torchrun --nproc-per-node 2 examples/with_accelerate.py runs/accelerate"""

import torch
import toy
from accelerate import Accelerator

import gpusample
from gpusample.integrations.accelerate import prepare_loader


def main() -> None:
    options, model, accelerator = toy.options(), toy.Model(), Accelerator(cpu=not torch.cuda.is_available())
    parallel, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    loader = gpusample.DataLoader(toy.dataset(), options.batch_size, shuffle=True, seed=7, num_workers=options.workers)
    loader = prepare_loader(accelerator, loader)
    if saved := sorted(options.folder.glob("step-*")):
        accelerator.load_state(str(saved[-1]))

    for epoch in range(loader.state_dict()["epoch"], toy.EPOCHS):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader, 1):
            accelerator.backward(parallel(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if step % toy.SAVE_EVERY == 0:
                accelerator.save_state(options.folder / "step-{epoch:03}-{position:09}".format(**loader.state_dict()))
    model.report()
    accelerator.end_training()


if __name__ == "__main__":
    main()
