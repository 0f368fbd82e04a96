"""Rules of the source that import-linter cannot hold."""

import ast

from support import ROOT

MOVES = {"set_epoch", "load", "load_state_dict", "go_to", "set_seed", "set_order", "begin", "stop", "undo", "follow"}


def test_diagnostics_assign_only_their_own_attributes_and_call_nothing_that_moves_a_sampler():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("gpusample/diagnostics/*.py")]
    attributes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    assert {ast.unparse(node.value) for node in attributes if not isinstance(node.ctx, ast.Load)} == {"self"}
    assert not MOVES & {node.attr for node in attributes}
