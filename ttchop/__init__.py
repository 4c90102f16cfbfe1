"""Find what stops a PyTorch model from running on Tenstorrent hardware.

The names here are those of the original ttchop. New code should use `ttchop.api`.

PYTEST_DONT_REWRITE: else pytest warns when a program imports this package and then starts it.
"""

__version__ = "0.2.0"

__all__ = [
    "ModuleNode",
    "build_module_tree",
    "extract_unique_modules",
    "generate_summary",
    "generate_visualization",
    "get_module_by_path",
    "load_function_from_path",
    "run_hierarchical_op_by_op",
    "setup_tt_device",
    "update_modules_with_status",
]

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from ttchop.compat.names import (
        extract_unique_modules,
        generate_summary,
        generate_visualization,
        get_module_by_path,
        load_function_from_path,
        run_hierarchical_op_by_op,
        setup_tt_device,
    )
    from ttchop.compat.tree import ModuleNode, build_module_tree, update_modules_with_status
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        # By name, or the digest of every worker's code would follow this import into all of ttchop.
        tree, names = import_module("ttchop.compat.tree"), import_module("ttchop.compat.names")
        return getattr(tree, name, None) or getattr(names, name)

    def __dir__():
        return sorted({*globals(), *__all__})
