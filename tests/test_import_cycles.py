from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_however_indirectly():
    """Imports inside functions count too. A `CycleError` names the modules."""
    graph = grimp.build_graph("tidelane", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    order = list(TopologicalSorter(imports).static_order())

    assert order.index("tidelane.server.context") < order.index("tidelane.server.wiring")
