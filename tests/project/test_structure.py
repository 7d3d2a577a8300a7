"""Rules of the architecture that the import contracts cannot see."""

import ast
from collections import defaultdict

from tests.helpers import runs

PACKAGE = runs.ROOT / "nemo_aligner"
MODULES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def modules_with(is_wanted):
    return {name for name, tree in MODULES.items() if any(map(is_wanted, ast.walk(tree)))}


def test_only_the_code_that_runs_a_model_reads_its_architecture():
    readers = modules_with(lambda node: isinstance(node, ast.Attribute) and node.attr in ("spec", "stored_spec"))
    allowed = ("models/", "engine/", "rollout/builtin/", "rollout/tensorrt/")
    assert readers and not [name for name in readers if not name.startswith(allowed)], "read source.info instead"


def test_no_two_public_classes_share_a_name():
    places = defaultdict(list)
    for name, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(name)
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_a_name_that_a_user_gave_is_opened_in_one_place():
    callers = modules_with(lambda node: isinstance(node, ast.Call) and getattr(node.func, "id", "") == "ModelFiles")
    outside = {name for name in callers if not name.startswith("models/")}
    assert outside == {"training/export.py"}, "call open_files, which also takes adapters and checkpoints"
