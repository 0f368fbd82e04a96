import contextlib
import fcntl
import json
import os
import pty
import resource
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time
import types

import numpy as np
import pytest

import gpusample as gs
from gpusample import cli
from gpusample.cli import index_file
from gpusample.cli.families import FAMILIES
from gpusample_kernels import cpu
from support import environment, interleave, python, torchrun


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w.csv").write_text("id;weight\n1;0,5\n2;0\n3;2\n4;1\n")
    return tmp_path


def call(line):
    try:
        return cli.main(line.split())
    except SystemExit as stop:
        return stop.code


def command(line, **options):
    return python("-m", "gpusample", *line.split(), **options)


@contextlib.contextmanager
def started(line, **pipes):
    with subprocess.Popen([sys.executable, "-m", "gpusample", *line.split()], env=environment(), **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def outputs(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "w.csv")


W = [0.5, 0, 2, 1]
JOBS = {
    "1e3 --seed 7": lambda: gs.RandomSampler(1000, seed=7),
    "0": lambda: gs.RandomSampler(0),
    "1_000 --epoch 3 --dtype int32": lambda: gs.Permutation(1000, epoch=3),
    "10 --rank 3 --world-size 4": lambda: gs.DistributedSampler(10, 4, 3, pad=False),
    "1T --num-samples 50": lambda: gs.RandomSampler(10**12, num_samples=50, seed=0),
    "9 --replacement --device cpu": lambda: gs.RandomSampler(9, True, seed=0),
    "--weights w.csv --num-samples 0.1k": lambda: gs.WeightedRandomSampler(W, 100, seed=0),
    "--weights w.csv --column weight --no-replacement": lambda: gs.WeightedRandomSampler(W, None, False, seed=0),
}


@pytest.mark.parametrize("arguments", JOBS)
def test_the_file_and_the_printout_hold_what_the_sampler_yields(folder, capsys, monkeypatch, arguments):
    monkeypatch.setattr(index_file, "BLOCK", 64)
    assert call(f"generate {arguments} -o out.npy") == call(f"generate {arguments} -o -") == 0
    saved, expected = np.load("out.npy", mmap_mode="r"), list(JOBS[arguments]())
    assert (saved.tolist(), saved.dtype) == (expected, "int32" if "int32" in arguments else "int64")
    out, err = capsys.readouterr()
    assert out == "".join(f"{index}\n" for index in expected)
    assert err.count("\n") == err.count("read 4 weights") == 2 * ("--weights" in arguments)
    assert outputs(folder) == ["out.npy"]


def test_sizes_are_read_exactly():
    texts = ["9007199254740993", "4.611686018427387903e18", "10B", "1.5M", "2^40", "1_000", "1E+3"]
    assert list(map(cli.whole_number, texts)) == [2**53 + 1, 2**62 - 1, 10**10, 1_500_000, 2**40, 1000, 1000]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("1.5 -o a.npy", "not a whole number"),
        ("1,000 -o a.npy", "not a whole number"),
        ("1e19 -o a.npy", "at most 2^62"),
        ("1e18 -o a.npy", "bytes free"),
        ("-o a.npy", "either"),
        ("5 --weights w.csv -o a.npy", "either"),
        ("5", "required"),
        ("5 -o w.csv", "--force"),
        ("5 -o . --force", "not a regular file"),
        ("5 -o no/a.npy", "does not exist"),
        ("3e9 --dtype int32 -o a.npy", "int32"),
        ("5 --rank 2 --world-size 2 -o a.npy", "--rank"),
        ("5 --world-size 2 -o a.npy", "--rank"),
        ("5 --device cuda:99 -o a.npy", "absent"),
        ("5 --column 1 -o a.npy", "--weights"),
        ("--weights no.csv -o a.npy", "no.csv: No such file"),
        ("--weights w.csv --column x -o a.npy", "line 1"),
        ("--weights w.csv --no-replacement --num-samples 4 -o a.npy", "only 3 weights"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(folder, capsys, arguments, cause):
    assert call(f"generate {arguments}")
    out, err = capsys.readouterr()
    assert (out, err.count("\n") - err.count("read 4 weights"), outputs(folder)) == ("", 1, [])
    assert cause in err


def test_force_replaces_a_file():
    assert call("generate 5 -o w.csv --force") == 0
    assert np.load("w.csv").tolist() == list(gs.Permutation(5))


def test_help_does_not_import_torch():
    run = python("-X", "importtime", "-m", "gpusample", "generate", "--help")
    assert "--weights" in run.stdout
    assert "argparse" in run.stderr
    assert "torch" not in run.stderr


def test_printing_ends_quietly_when_the_pipe_closes():
    with started("generate 1e12 -o -", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert int(child.stdout.readline()) == gs.Permutation(10**12)[0]
        child.stdout.close()
        assert (child.wait(60), child.stderr.read()) == (0, b"")


def test_a_terminal_gets_a_progress_bar():
    terminal, other_end = pty.openpty()
    fcntl.ioctl(other_end, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with started("generate 1e6 -o a.npy", stderr=other_end) as child:
        assert child.wait(60) == 0
        shown = os.read(terminal, 65536).decode()
    os.close(terminal), os.close(other_end)
    assert "100%" in shown and "<00:00" in shown and "indices/s" in shown


def is_the_shuffle(path, n):
    saved, p = np.load(path, mmap_mode="r"), gs.Permutation(n)
    return len(saved) == n and all(np.array_equal(saved[i : i + 2**24], p[i : i + 2**24]) for i in range(0, n, 2**24))


@pytest.mark.slow
def test_a_run_continues_after_a_kill_and_after_ctrl_c(folder):
    line, size = "generate 2e8 --dtype int32 -o a.npy", 0
    for stop, code in [(signal.SIGKILL, -9), (signal.SIGINT, 130)]:
        with started(
            line, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        ) as child:
            while child.poll() is None and sum(p.stat().st_size for p in folder.glob("*.partial")) < size + 10**7:
                time.sleep(0.002)
            child.send_signal(stop)
            assert child.wait(60) == code
            assert child.stderr.read().count(b"\n") == (stop == signal.SIGINT)
        (partial,) = folder.glob("a.npy*")
        size = partial.stat().st_size
        assert partial.suffix == ".partial"
    command(line)
    assert outputs(folder) == ["a.npy"]
    assert is_the_shuffle("a.npy", 2 * 10**8)
    os.remove("a.npy")


@pytest.fixture(scope="module")
def failed_write(tmp_path_factory):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_003, 5_000_003))

    where = tmp_path_factory.mktemp("failed")
    return command("generate 1e6 -o a.npy", cwd=where, preexec_fn=limit, check=False), *where.iterdir()


@pytest.fixture
def partial(failed_write, folder):
    return folder / os.path.basename(shutil.copy(failed_write[1], folder))


def test_a_write_that_fails_midway_says_so_and_continues_where_it_stopped(failed_write, partial, monkeypatch):
    run = failed_write[0]
    assert (run.returncode, run.stderr.count("\n"), partial.stat().st_size) == (1, 1, 5_000_003)
    assert "File too large" in run.stderr
    written, append = [], index_file.IndexFile._append
    monkeypatch.setattr(index_file.IndexFile, "_append", lambda *it: (written.append(len(it[2])), append(*it)))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=3_100_000))
    assert call("generate 1e6 -o a.npy") == 0
    assert sum(written) == 10**6 - (5_000_003 - 128) // 8
    assert is_the_shuffle("a.npy", 10**6)


@pytest.mark.parametrize("offset", [0, 4_900_000])
def test_what_a_crash_damaged_is_written_again(partial, monkeypatch, offset):
    monkeypatch.setattr(index_file, "BLOCK", 2**14)
    monkeypatch.setattr(index_file, "SYNC_EVERY", 2**18)
    with partial.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(4096))
    assert call("generate 1e6 -o a.npy") == 0
    assert is_the_shuffle("a.npy", 10**6)


def test_a_partial_file_of_other_arguments_is_never_continued(folder, partial, capsys):
    assert call("generate 1e6 --seed 1 -o a.npy") == 0
    assert np.array_equal(np.load("a.npy"), gs.randperm(10**6, seed=1))
    assert partial.name in capsys.readouterr().err
    assert partial.stat().st_size == 5_000_003
    assert call("generate 9 -o a.npy --force") == 0
    assert outputs(folder) == ["a.npy"]


def test_two_processes_cannot_write_one_file(partial, capsys):
    with partial.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert call("generate 1e6 -o a.npy") == 1
    assert "another process" in capsys.readouterr().err


def test_a_name_taken_during_the_run_is_not_overwritten(folder, monkeypatch):
    monkeypatch.setattr(index_file, "_lock", lambda _: (folder / "a.npy").write_text("theirs"))
    assert call("generate 9 -o a.npy") == 1
    assert (folder / "a.npy").read_text() == "theirs"


@pytest.mark.slow
def test_torchrun_parts_interleave_to_the_single_file_and_finished_ranks_let_the_rest_continue():
    assert call("generate 1001 -o whole.npy") == call("generate 1001 --rank 0 --world-size 2 -o done-0.npy") == 0
    for name in ("part", "done"):
        torchrun(2, "-m", "gpusample", "generate", "1001", "-o", f"{name}-{{rank}}.npy")
        assert interleave([np.load(f"{name}-{rank}.npy").tolist() for rank in (0, 1)]) == np.load("whole.npy").tolist()


def test_launched_ranks_need_their_own_names_and_room(monkeypatch, capsys):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=4000))
    assert call("generate 1000 -o a.npy") == call("generate 1000 -o {rank}.npy") == 1
    assert call("generate 10 -o {rank}.npy") == 0
    assert call("generate 10 --seed 1 -o {rank}.npy") == 1
    lines = capsys.readouterr().err.splitlines()
    assert ["{rank}" in lines[0], "bytes free" in lines[1], "--force" in lines[2]] == [True] * 3


def test_doctor_checks_and_times_every_family():
    report = json.loads(command("doctor --json --count 1e5").stdout)
    assert set(report["checks"]) == {"answers", "feed", *FAMILIES}
    assert report["ok"] and report["reason"] and report["versions"]["gpusample"] == gs.__version__
    assert all(check["seconds"] > 0 for name, check in report["checks"].items() if name in FAMILIES)


def test_doctor_refuses_a_device_that_has_no_kernels(capsys):
    assert call("doctor --device meta") == 1
    assert capsys.readouterr() == (
        "",
        "gpusample: error: --device must be auto, cpu, cuda or cuda:N, got 'meta': no kernel runs there\n",
    )


@pytest.mark.parametrize(("shortest", "cause"), [(0, "known answer"), (3000, "differs from the CPU's")])
def test_doctor_exits_with_1_on_a_mismatch(monkeypatch, capsys, shortest, cause):
    def draws(out, table, key, span, positions=None, right=cpu.range_draws):
        right(out, table, key + next(calls) * (len(out) >= shortest), span, positions)

    calls = iter(range(1, 99))
    monkeypatch.setattr(cpu, "range_draws", draws)
    assert call("doctor --device cpu --count 9000") == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert [line.split()[0] for line in failed] == ["answers"] * (not shortest) + ["ranges"] and cause in failed[0]
