"""What each trainer's oldest supported version, and anything older, gets."""

import re

import pytest
import torch

import gpusample as gs
from gpusample.diagnostics import trainers
from support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore", "error:.*gpusample")]


def with_accelerate(accelerate):
    from gpusample.integrations.accelerate import prepare_loader

    prepare_loader(accelerate.Accelerator(cpu=True), gs.DataLoader(range(4)))


def with_lightning(lightning):
    class Echo(lightning.LightningModule):
        def predict_step(self, batch):
            return batch

    lightning.Trainer(accelerator="cpu", logger=False).predict(Echo(), gs.DataLoader(range(4)))


def with_torchdata(_):
    from torchdata.stateful_dataloader import StatefulDataLoader

    list(StatefulDataLoader(range(4), sampler=gs.RandomSampler(4)))


def with_transformers(transformers):
    from gpusample.integrations.transformers import Trainer

    Trainer(torch.nn.Linear(1, 1), transformers.TrainingArguments("run", use_cpu=True, report_to="none"))


@pytest.mark.parametrize("package", trainers.OLDEST)
def test_a_version_below_the_oldest_is_refused(package, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    use = globals()[f"with_{package}"]
    use(module := pytest.importorskip(package))
    monkeypatch.setattr(pytest.importorskip(package), "__version__", "0.9.0")
    trainers.check_version.cache_clear()
    with pytest.raises(RuntimeError, match=f"{package} 0.9.0.*use {trainers.OLDEST[package]}"):
        use(module)


def test_the_release_check_installs_the_oldest_versions():
    (line,) = re.findall(r"OLDEST_TRAINERS := (.*)", (ROOT / "Makefile").read_text())
    assert dict(pin.split("==") for pin in line.split()) == trainers.OLDEST


def test_accelerates_own_prepare_warns_that_it_passes_over_a_tensor_loader():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    assert not isinstance(loader := gs.TensorLoader(torch.ones(4), batch_size=2), list)
    with pytest.warns(UserWarning, match="does nothing to a gpusample TensorLoader.*prepare_loader"):
        assert accelerator.prepare(loader) is loader
