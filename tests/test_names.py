"""The source's names."""

import ast
from collections import defaultdict

from support import PACKAGE

ONE_IN_EACH_FAMILY = {"Problem", "Request", "Operands", "Backward", "_Differentiable"}


def test_no_two_classes_share_a_name_unless_they_play_the_same_part():
    homes = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(path)
    shared = {name for name, paths in homes.items() if len(paths) > 1}
    assert shared == ONE_IN_EACH_FAMILY
