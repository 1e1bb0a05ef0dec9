"""No module imports itself by way of others, counting imports inside functions and under TYPE_CHECKING."""

from graphlib import CycleError, TopologicalSorter

import pytest


def test_there_is_no_import_circle():
    graph = pytest.importorskip("grimp").build_graph("arraystore", "indexes", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "arraystore.read.sparse.answers" in imports["arraystore.read.snapshot"]  # inside a function
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)
