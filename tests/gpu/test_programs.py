"""Whole programs with CUDA: the example, doctor, the benchmark and the manual."""

import json
import re

import pytest
import torch

from gpusample import cli
from gpusample.cli import doctor
from gpusample.cli.families import FAMILIES
from support import ON_GPU, ROOT, python, run_page

pytestmark = ON_GPU


@pytest.mark.parametrize("sampler", ["shuffle", "balanced"])
def test_a_classifier_in_a_cuda_graph_is_killed_resumes_and_sees_the_indices_of_a_cpu_run(tmp_path, sampler):
    pytest.importorskip("sklearn")
    script, strict = ROOT / "examples/digits.py", ("-W", "error:gpusample computes")
    python(script, tmp_path / "cpu", "--sampler", sampler, "--device", "cpu", CUDA_VISIBLE_DEVICES="")
    on_cuda = script, tmp_path / "cuda", "--sampler", sampler, "--device", "cuda"
    assert python(*strict, ROOT / "tests/jobs/killed.py", 38, *on_cuda, check=False).returncode == -9
    report = python(*strict, *on_cuda).stdout
    assert "resuming after step 35" in report
    assert (tmp_path / "cuda/indices.txt").read_text() == (tmp_path / "cpu/indices.txt").read_text()
    assert float(re.search(r"on cuda; accuracy .*: (.*)", report)[1]) > 0.7


def test_word_vectors_train_in_one_cuda_graph_on_the_indices_of_a_cpu_run():
    script = "-W", "error::RuntimeWarning", ROOT / "examples/word_vectors.py", "--steps", 200, "--batch", 256
    on_cuda, on_cpu = (python(*script, "--device", device).stdout.splitlines() for device in ("cuda", "cpu"))
    first, last = map(float, re.findall(r"\d+\.\d+", on_cuda[0]))
    assert "on cuda" in on_cuda[0] and last < 0.85 * first
    assert "hash" in on_cuda[1] and on_cuda[1] == on_cpu[1]


def test_link_prediction_draws_the_indices_of_a_cpu_run():
    script = "-W", "error::RuntimeWarning", ROOT / "examples/links.py", "--steps", 2, "--batch", 8, "--held-out", 8
    on_cuda, on_cpu = (python(*script, "--device", device).stdout.splitlines() for device in ("cuda", "cpu"))
    assert "on cuda" in on_cuda[0] and "hash" in on_cuda[1] and on_cuda[1] == on_cpu[1]


def test_doctor_passes_every_family(capsys):
    assert cli.main(["doctor", "--device", "cuda", "--count", "2e4", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["kernels"], len(report["checks"]), report["ok"]) == ("Triton", 2 + len(FAMILIES), True)


def test_doctor_times_finished_work():
    pinned, calls = torch.zeros(10**6, pin_memory=True), iter((1, 2))
    doctor._seconds(lambda ones: pinned.copy_(ones * next(calls), True), torch.ones(10**6, device="cuda"))
    assert pinned.clone().cuda()[-1] == 2


def test_the_benchmark_records_no_fallback_as_a_cuda_time(tmp_path):
    code = "import sys; sys.modules['triton'] = None; import bench.__main__"
    run = python("-c", code, "--tiny", "--device", "cuda", "--only", "slices", "--out", tmp_path, check=False)
    assert (run.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "Triton cannot be loaded" in run.stderr


def test_the_benchmark_has_every_published_row(tmp_path):
    python("-m", "bench", "--tiny", "--device", "cuda", "--only", "calls", "--out", tmp_path, cwd=ROOT)
    published = re.findall(r"^\| (.*?) \| \d", (ROOT / "docs/results/h100.md").read_text(), re.MULTILINE)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert sorted(row["job"] for row in rows) == sorted(published)


@pytest.mark.parametrize("page", ["shuffling.md", "devices.md", "steps.md", "trainers.md"])
def test_the_manuals_code_runs_where_there_are_gpus(tmp_path, page):
    for name in ("torchdata", "lightning", "accelerate", "transformers") if page == "trainers.md" else ():
        pytest.importorskip(name)
    text = (ROOT / "docs" / page).read_text()
    if "simulated" in torch.cuda.get_device_name():  # on two GPUs that Trainer needs DataParallel
        text = text.partition("## Train with Transformers")[0]
    assert "reached the end" in run_page(text, tmp_path)
