"""Lightning in one process. With the callback every run is exact, and without it one that is not says so."""

import warnings

import pytest
import torch

import gpusample as gs
from support import take

lightning = pytest.importorskip("lightning")
integration = pytest.importorskip("gpusample.integrations.lightning")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
ModelCheckpoint = lightning.pytorch.callbacks.ModelCheckpoint

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore", "error:.*gpusample")]

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
THE_LINE = r"callbacks=\[gpusample.integrations.lightning.SamplerCallback\(\)\]"


class Task(lightning.LightningModule):
    def __init__(self, stop_at=None, estimate=False):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []
        self.stop_at, self.estimate = stop_at, estimate

    def training_step(self, batch):
        self.seen.append([part.tolist() for part in batch] if isinstance(batch, list) else batch.tolist())
        self.trainer.should_stop |= self.global_step + 1 == self.stop_at
        return self.weight.sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        assert not self.estimate or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters())


def ours(n=11, **options):
    return gs.DataLoader(range(n), 3, sampler=gs.RandomSampler(n, seed=1, **options))


def theirs(kind, n=11, **options):
    return kind(range(n), 3, sampler=gs.RandomSampler(n, seed=1), **options)


def batches(epochs, n=11):
    return [batch.tolist() for epoch in range(epochs) for batch in gs.Permutation(n, 1, epoch=epoch)[:].split(3)]


def fit(folder, loader, path=None, callback=True, when=None, task=None, validate=False, **options):
    """The batches trained on. Checkpoints are named by their step."""
    callbacks = [ModelCheckpoint(folder, "{step}", save_top_k=-1, **when or {})]
    callbacks += [integration.SamplerCallback()] if callback else []
    trainer = lightning.Trainer(callbacks=callbacks, **QUIET, **{"max_epochs": 3} | options)
    trainer.fit(task := task or Task(), loader, gs.DataLoader(range(3), 2) if validate else None, ckpt_path=path)
    return task.seen


def checkpoints(folder):
    found = sorted((int(path.stem.removeprefix("step=")), path) for path in folder.iterdir())
    assert found
    return found


WHEN = {
    "steps": {"every_n_train_steps": 1},
    "epochs": {"save_on_train_epoch_end": True},
    "validation": {"save_on_train_epoch_end": False},
}
LOADERS = {
    "gpusample": ours,
    "torch": lambda: theirs(torch.utils.data.DataLoader, num_workers=1),
    "torchdata": lambda: theirs(StatefulDataLoader, num_workers=1),
}


@pytest.mark.parametrize("when", WHEN)
@pytest.mark.parametrize("options", [{}, {"epoch_size": 14}])
def test_a_plain_run_resumes_from_every_checkpoint_without_the_callback(tmp_path, when, options):
    plain = {"callback": False, "when": WHEN[when], "validate": True}
    whole = fit(tmp_path / "first", ours(**options), **plain)
    expected = gs.RandomSampler(11, seed=1, epoch_size=3 * options.get("epoch_size", 11))
    assert [index for batch in whole for index in batch] == list(expected)
    for step, path in checkpoints(tmp_path / "first"):
        assert fit(tmp_path / "later", ours(**options), path, **plain) == whole[step:], path.name


@pytest.mark.parametrize("when", WHEN)
@pytest.mark.parametrize(("estimate", "max_steps"), [(False, -1), (True, -1), (False, 8)])
@pytest.mark.parametrize("kind", LOADERS)
def test_with_the_callback_any_loader_resumes_from_every_checkpoint(tmp_path, kind, estimate, max_steps, when):
    def run(folder, path=None):
        options = {"when": WHEN[when], "validate": when == "validation", "max_epochs": 2, "max_steps": max_steps}
        return fit(tmp_path / folder, LOADERS[kind](), path, task=Task(estimate=estimate), **options)

    assert run("first") == batches(2)
    for step, path in checkpoints(tmp_path / "first"):
        assert run(f"from {step}", path) == batches(2)[step:], path.name


def test_a_run_that_resumed_at_an_epochs_last_batch_resumes_again(tmp_path):
    fit(tmp_path / "first", ours(), when=WHEN["steps"])
    fit(tmp_path / "second", ours(), tmp_path / "first/step=4.ckpt", when=WHEN["steps"])
    for step, path in checkpoints(tmp_path / "second"):
        assert fit(tmp_path / "third", ours(), path) == batches(3)[step:], path.name


STOPS = {
    "max_steps": lambda step: {"max_steps": step},
    "should_stop": lambda step: {"task": Task(stop_at=step)},
    "max_time": lambda step: {"max_time": {"microseconds": 1}},
}


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("saved_with_callback", [False, True])
@pytest.mark.parametrize("stop", STOPS)
def test_runs_that_stop_gracefully_lose_nothing(tmp_path, stop, saved_with_callback, validate):
    seen, path = [], None
    for step in (2, 4, 7) if saved_with_callback and stop != "max_time" else (6,):
        options = {"callback": saved_with_callback, "validate": validate} | STOPS[stop](step)
        seen += fit(tmp_path / str(step), ours(), path, **options)
        path = checkpoints(tmp_path / str(step))[-1][1]
    assert len(seen) % 4
    for last in ({}, {"max_steps": 12}):
        assert seen + fit(tmp_path / "rest", ours(), path, validate=validate, **last) == batches(3)


@pytest.mark.parametrize("last", [{}, {"max_steps": 12}])
@pytest.mark.parametrize("stop", STOPS)
def test_without_the_callback_a_resume_after_such_a_stop_warns(tmp_path, stop, last):
    fit(tmp_path, ours(), callback=False, **STOPS[stop](6))
    with pytest.warns(UserWarning, match=THE_LINE):
        fit(tmp_path, ours(), checkpoints(tmp_path)[-1][1], callback=False, **last)


@pytest.mark.parametrize(
    ("kind", "step", "estimate", "cause"),
    [
        ("gpusample", 6, True, "estimated_stepping_batches"),
        ("torch", 6, False, "no state"),
        ("torch", 4, False, "before set_epoch"),
        ("torchdata", 4, False, "before set_epoch"),
    ],
)
def test_without_the_callback_a_place_that_is_lost_warns(tmp_path, kind, step, estimate, cause):
    fit(tmp_path, LOADERS[kind](), callback=False, when=WHEN["epochs" if step == 4 else "steps"], max_epochs=2)
    with pytest.warns(UserWarning, match=f"{cause}.*{THE_LINE}"):
        fit(tmp_path / "b", LOADERS[kind](), tmp_path / f"step={step}.ckpt", False, task=Task(estimate=estimate))


@pytest.mark.parametrize("validate", [False, True])
def test_without_the_callback_max_steps_after_an_end_of_epoch_checkpoint_warns(tmp_path, validate):
    options = {"callback": False, "max_steps": 12, "validate": validate, "when": WHEN["epochs"]}
    fit(tmp_path, ours(), **options)
    with pytest.warns(UserWarning, match=f"max_steps.*{THE_LINE}"):
        assert fit(tmp_path / "later", ours(), tmp_path / "step=4.ckpt", **options) != batches(3)[4:]


class Reloading(Task):
    """Its loaders grow in each epoch."""

    def train_dataloader(self):
        return [ours(9 + 6 * self.current_epoch), ours(6)]


@pytest.mark.parametrize("max_steps", [-1, 15])
@pytest.mark.parametrize("when", ["steps", "epochs"])
def test_loaders_that_are_made_anew_in_each_epoch_resume(tmp_path, when, max_steps):
    def run(folder, path=None):
        options = {"when": WHEN[when], "max_steps": max_steps, "reload_dataloaders_every_n_epochs": 1}
        return fit(
            tmp_path / folder, None, path, task=(task := Reloading()), **options
        ), task.trainer.fit_loop.epoch_loop

    whole, loop = run("first")
    assert len(whole) == 3 + 5 + 7
    for step, path in checkpoints(tmp_path / "first")[:-1]:
        rest, resumed = run("later", path)
        assert (rest, resumed._batches_that_stepped) == (whole[step:], loop._batches_that_stepped), path.name


@pytest.mark.parametrize("at_once", [False, True])
def test_a_mixture_that_is_made_anew_keeps_the_reweights_unless_it_has_its_own(tmp_path, at_once):
    class Steering(Task):
        def train_dataloader(self):
            self.mixture = gs.MixtureSampler([10, 10], [1, 1], num_samples=8, seed=7)
            if at_once and self.current_epoch:
                self.mixture.reweight([1, 0])
            return gs.DataLoader(range(20), 2, sampler=self.mixture)

        def on_train_batch_start(self, batch, number):
            if self.global_step == 1:
                self.mixture.reweight([0, 1])

    options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}
    later = fit(tmp_path, None, task=Steering(), **options)[4:]
    assert {index >= 10 for batch in later for index in batch} == {not at_once}
    assert at_once or fit(tmp_path / "later", None, tmp_path / "step=4.ckpt", task=Steering(), **options) == later


@pytest.mark.parametrize("stop", [2, 4, 5])
def test_a_second_fit_with_a_rebuilt_loader_goes_on_where_the_first_stopped(stop):
    options = QUIET | {"max_steps": stop, "enable_checkpointing": False}
    (trainer := lightning.Trainer(callbacks=[integration.SamplerCallback()], **options)).fit(task := Task(), ours())
    trainer.fit_loop.epoch_loop.max_steps = 12
    trainer.fit(task, ours())
    assert task.seen == batches(3)


def test_a_state_of_a_later_format_is_refused_even_if_loaders_are_made_anew(tmp_path):
    fit(tmp_path, ours(), max_epochs=1)
    checkpoint = torch.load(path := checkpoints(tmp_path)[-1][1], weights_only=False)
    checkpoint["gpusample"]["samplers"][0]["format"] = 2
    torch.save(checkpoint, path)
    with pytest.raises(ValueError, match="format 2"):
        fit(tmp_path / "later", ours(), path, reload_dataloaders_every_n_epochs=1)


def test_a_larger_batch_in_mid_epoch_loses_nothing_with_the_callback_and_warns_without(tmp_path):
    fit(tmp_path, gs.DataLoader(range(12), 2), when=WHEN["steps"], max_epochs=1)
    rest = fit(tmp_path / "later", gs.DataLoader(range(12), 4), tmp_path / "step=2.ckpt", max_epochs=1)
    assert rest == [[4, 5, 6, 7], [8, 9, 10, 11]]
    assert len(fit(tmp_path / "later", gs.DataLoader(range(12), 1), tmp_path / "step=6.ckpt")) == 24
    with pytest.warns(UserWarning, match=f"they have grown.*{THE_LINE}"):
        fit(tmp_path / "later", gs.DataLoader(range(12), 4), tmp_path / "step=2.ckpt", False)


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("when", ["steps", "epochs"])
def test_a_resume_refuses_other_data_from_any_checkpoint(tmp_path, kind, when):
    fit(tmp_path, LOADERS[kind](), when=WHEN[when], max_epochs=1)
    with pytest.raises(ValueError, match="size is 11 in the state but 10 here"):
        fit(tmp_path / "later", ours(10), checkpoints(tmp_path)[0][1])


def test_validating_on_the_training_loader_reads_whole_epochs_and_moves_nothing(tmp_path):
    class Validating(Task):
        def validation_step(self, batch):
            validated.append(batch.tolist())

    validated, loader, task = [], ours(), Validating()
    options = QUIET | {
        "max_epochs": 2,
        "val_check_interval": 2,
        "num_sanity_val_steps": 0,
        "default_root_dir": tmp_path,
    }
    lightning.Trainer(callbacks=[integration.SamplerCallback()], **options).fit(task, loader, loader)
    assert task.seen == batches(2) and validated == batches(1) * 2 + batches(2)[4:] * 2


def test_a_callback_that_has_nothing_to_do_says_so(tmp_path):
    with pytest.warns(UserWarning, match="no training loader has a gpusample sampler"):
        fit(tmp_path, torch.utils.data.DataLoader(range(4), shuffle=True))


@pytest.mark.parametrize("options", [{}, {"max_steps": 6}, {"when": WHEN["validation"], "validate": True}])
def test_an_epoch_that_is_cut_short_on_purpose_is_not_continued(tmp_path, options):
    options = options | {"limit_train_batches": 2}
    whole = fit(tmp_path / "first", ours(), **options)
    assert whole == [batch for i, batch in enumerate(batches(3)) if i % 4 < 2]
    assert fit(tmp_path / "later", ours(), tmp_path / "first/step=2.ckpt", **options) == whole[2:]


@pytest.mark.parametrize("kind", [gs.DataLoader, torch.utils.data.DataLoader])
def test_the_shorter_of_two_loaders_has_a_new_order_in_each_cycle_and_resumes(tmp_path, kind):
    def run(folder, path=None):
        return fit(tmp_path / folder, [ours(15), theirs(kind, 6)], path, when=WHEN["steps"], max_epochs=2)

    whole, short = run("first"), batches(6, 6)
    assert whole == [list(pair) for pair in zip(batches(2, 15), short[:5] + short[6:11], strict=True)]
    for step, path in checkpoints(tmp_path / "first"):
        assert run("later", path) == whole[step:], path.name
    with pytest.warns(UserWarning, match=f"shorter.*{THE_LINE}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*same shuffled")
        fit(tmp_path / "plain", [ours(15), theirs(kind, 6)], callback=False, max_epochs=1)


@pytest.mark.parametrize("callback", [False, True])
def test_overfit_batches_repeats_the_first_batches(tmp_path, callback):
    loader = gs.DataLoader(range(11), 3, shuffle=True, seed=1)
    assert fit(tmp_path, loader, callback=callback, overfit_batches=2) == [[0, 1, 2], [3, 4, 5]] * 3


def test_the_callback_serves_lightnings_other_name_and_leaves_nothing_behind():
    other = pytest.importorskip("pytorch_lightning")

    class Echo(other.LightningModule):
        def predict_step(self, batch):
            return batch

    trainer, loader = other.Trainer(callbacks=[integration.SamplerCallback()], **QUIET), ours(rank=2, num_replicas=3)
    assert torch.cat(trainer.predict(Echo(), loader)).equal(gs.randperm(11, seed=1)[2::3])
    assert (loader.sampler.pad, len(loader.sampler)) == (True, 4)


def resumed_in_epoch_4():
    stopped, resumed = ours(), ours()
    stopped.set_epoch(4)
    take(stopped, 1)
    resumed.load_state_dict(stopped.state_dict())
    return resumed


@pytest.mark.parametrize("also_set", [False, True])
@pytest.mark.parametrize("wrapper", ["fabric", "accelerate"])
def test_a_wrapper_that_counts_epochs_from_0_goes_on_from_the_loaded_one(wrapper, also_set):
    loader, seen = resumed_in_epoch_4(), []
    if wrapper == "fabric":
        wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
    else:
        wrapped = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(loader)
    for epoch in (4, 5, 6):
        if also_set:
            loader.set_epoch(epoch)
        seen += [batch.tolist() for batch in wrapped]
    assert seen == batches(7)[17:]


def test_fabric_saves_and_loads_a_loader_that_is_set_up_for_it(tmp_path):
    fabric = lightning.Fabric(accelerator="cpu")
    first, second = (integration.setup_loader(fabric, loader) for loader in (resumed_in_epoch_4(), ours()))
    take(first, 2)
    fabric.save(tmp_path / "saved", {"loader": first})
    fabric.load(tmp_path / "saved", {"loader": second})
    assert [batch.tolist() for _ in range(2) for batch in second] == batches(6)[19:]


@pytest.mark.parametrize("kind", [gs.DataLoader, StatefulDataLoader, torch.utils.data.DataLoader])
def test_grouped_batches_resume_from_every_step(tmp_path, kind):
    def sampler():
        return gs.GroupedBatchSampler.by_length(range(11), 3, seed=1)

    whole = fit(tmp_path / "whole", kind(range(11), batch_sampler=sampler()), when=WHEN["steps"], max_epochs=2)
    assert whole == [*(both := sampler()), *both]
    for step, path in checkpoints(tmp_path / "whole"):
        assert fit(tmp_path / "later", kind(range(11), batch_sampler=sampler()), path, max_epochs=2) == whole[step:]


@pytest.mark.parametrize("limit", [{"batch_size": 3}, {"max_tokens": 20}])
def test_grouped_batches_serve_predictions(limit):
    class Predictor(Task):
        def predict_step(self, batch):
            return batch.tolist()

    sampler, twin = (gs.GroupedBatchSampler.by_length(range(11), seed=1, **limit) for _ in range(2))
    trainer = lightning.Trainer(callbacks=[integration.SamplerCallback()], **QUIET)
    assert trainer.predict(Predictor(), gs.DataLoader(range(11), batch_sampler=sampler)) == list(twin)


def test_packed_documents_resume_from_every_checkpoint(tmp_path):
    def loader():
        dataset = gs.PackedDataset([range(9 * d, 9 * d + d) for d in range(9)], 5)
        sampler = gs.PackingSampler(range(9), 5, seed=1)
        return gs.DataLoader(dataset, 3, sampler=sampler, collate_fn=lambda b: torch.stack([x["labels"] for x in b]))

    whole, again = fit(tmp_path / "whole", loader(), when=WHEN["steps"]), loader()
    assert whole == [batch.tolist() for _ in range(3) for batch in again]
    for step, path in checkpoints(tmp_path / "whole"):
        assert fit(tmp_path / "later", loader(), path) == whole[step:]


@pytest.mark.parametrize("when", ["steps", "epochs"])
def test_new_weights_outlast_any_checkpoint(tmp_path, when):
    def loader():
        return gs.DataLoader(range(12), 3, sampler=gs.MixtureSampler([6, 6], [1, 0], seed=1))

    (first := loader()).sampler.reweight([0, 1])
    whole = fit(tmp_path / "whole", first, when=WHEN[when])
    for step, path in checkpoints(tmp_path / "whole"):
        assert fit(tmp_path / "later", loader(), path) == whole[step:]


@pytest.mark.parametrize("when", ["steps", "epochs"])
def test_a_run_goes_on_with_a_grown_dataset_from_an_epochs_end(tmp_path, when):
    fit(tmp_path, ours(), when=WHEN[when], max_epochs=1)
    rest = fit(tmp_path / "later", ours(24), checkpoints(tmp_path)[-1][1])
    assert rest == batches(3, 24)[len(batches(1, 24)) :]


def test_a_dataset_that_grows_during_a_fit_is_followed_if_it_is_reloaded_and_else_refused(tmp_path):
    class Growing(Task):
        def on_train_epoch_end(self):
            data.extend(range(len(data), len(data) + 4))

        def train_dataloader(self):
            return loader

    def run(every):
        options = QUIET | {"max_epochs": 3, "reload_dataloaders_every_n_epochs": every, "default_root_dir": tmp_path}
        lightning.Trainer(callbacks=[integration.SamplerCallback()], **options).fit(task := Growing())
        return [index for batch in task.seen for index in batch]

    loader = gs.DataLoader(data := list(range(4)), 2)
    assert run(1) == [*range(4), *range(8), *range(12)]
    with pytest.raises(ValueError, match="grown from 16 to 20.*reload_dataloaders"):
        run(0)
