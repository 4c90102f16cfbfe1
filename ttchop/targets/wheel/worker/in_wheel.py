"""Runs scripts statement by statement, and reports the tensors that they make.

This file runs in the environment of the `ttnn` wheel, so it imports nothing of ttchop. runtime.py is the
other side. Its argument is the descriptor of a connection, on which each message is JSON or an array's bytes.
"""

import ast
import json
import runpy
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np


def main() -> None:
    connection, device = Connection(int(sys.argv[1])), None
    try:
        while True:
            request = json.loads(connection.recv_bytes())
            script = runpy.run_path(request["script"])
            device = device or script["open_device"]()
            cores = device.compute_with_storage_grid_size()
            opened = [device.arch().name, list(device.shape), [cores.x, cores.y]]
            connection.send_bytes(json.dumps(opened).encode())
            _run(request, script | {"device": device}, connection)
            device.clear_program_cache()  # its programs hold buffers
    except EOFError:
        pass
    except Exception as error:
        connection.send_bytes(json.dumps({"error": f"{type(error).__name__}: {error}"}).encode())


def _run(request: dict[str, Any], names: dict[str, Any], connection: Connection) -> None:
    """Runs the script's `forward`, and sends the tensors that the request names for each line."""
    path = request["script"]
    [forward] = [
        one for one in ast.parse(Path(path).read_bytes()).body if getattr(one, "name", "") == "forward"
    ]
    if request["values"]:
        with np.load(request["values"]) as saved:
            names["inputs"] = names["saved_inputs"](saved)
    else:
        names["inputs"] = [np.zeros(shape, bool) for shape in request["shapes"]]
    for statement in forward.body:  # type: ignore[attr-defined]
        if isinstance(statement, ast.Return):
            wanted = request["results"]
        else:
            exec(compile(ast.Module([statement], []), path, "exec"), names)
            wanted = request["lines"].get(str(statement.lineno), ())
        for name in wanted:
            _send(
                names[name], names["to_array"](names[name]) if request["fetch"] else np.empty(0), connection
            )
    names.clear()


def _send(tensor: Any, array: Any, connection: Connection) -> None:
    on_device = tensor.storage_type().name == "DEVICE"
    described = {
        "shape": list(tensor.shape),
        "dtype": tensor.dtype.name.lower(),
        "tiled": tensor.layout.name == "TILE",
        "space": tensor.memory_config().buffer_type.name.lower() if on_device else "system_memory",
        "numpy_dtype": array.dtype.name,
    }
    connection.send_bytes(json.dumps(described).encode())
    connection.send_bytes(array.tobytes())


if __name__ == "__main__":
    main()
