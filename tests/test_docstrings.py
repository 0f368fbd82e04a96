"""`help` alone is enough: every public name has a summary, its arguments, its result and an example that runs."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import gpusample
from gpusample.compat import dinov3, videocomposer, yourmt3


def public_names():
    modules = [gpusample, dinov3, videocomposer, yourmt3]
    for path in sorted(Path(gpusample.__file__).parent.glob("integrations/[a-z]*.py")):
        if importlib.util.find_spec(path.stem):
            modules.append(importlib.import_module(f"gpusample.integrations.{path.stem}"))
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


PUBLIC = public_names()
METHODS = {
    method.__qualname__: method
    for kind in filter(inspect.isclass, PUBLIC.values())
    for name, method in inspect.getmembers(kind, inspect.isroutine)
    if not name.startswith("_") and (getattr(method, "__module__", "") or "").startswith("gpusample")
    if ".integrations." not in kind.__module__  # their methods are hooks, which the trainers document and call
}
EVERYTHING = PUBLIC | METHODS


@pytest.mark.parametrize("name", EVERYTHING)
def test_a_docstring_describes_every_argument_and_the_result(name):
    thing = EVERYTHING[name]
    doc, signature = inspect.getdoc(thing), inspect.signature(thing)
    parameters = [one for one in signature.parameters.values() if one.name != "self"]
    assert doc.splitlines()[0].endswith(".")
    described = re.findall(r"^    (\w+): ", doc.partition("Args:")[2].partition("\n\n")[0], re.MULTILINE)
    assert sorted(described) == sorted(one.name for one in parameters)
    assert inspect.isclass(thing) or ("Returns:" in doc) == (signature.return_annotation is not None)
    assert ".Trainer" in name or "Mixin" in name or all(one.kind is not one.VAR_KEYWORD for one in parameters)
    assert name in METHODS or ">>>" in doc


@pytest.mark.parametrize("name", [name for name, thing in EVERYTHING.items() if ">>>" in (thing.__doc__ or "")])
def test_an_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"gpusample": gpusample, "dinov3": dinov3, "videocomposer": videocomposer, "yourmt3": yourmt3}
    names |= {"torch": torch, "Path": Path} | {
        k.rpartition(".")[2]: v for k, v in PUBLIC.items() if "integrations" in k
    }
    example = doctest.DocTestParser().get_doctest(EVERYTHING[name].__doc__, names, name, None, 0)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
