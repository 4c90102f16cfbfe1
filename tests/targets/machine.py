"""A machine with stand-in cards: the driver's files, and a CPU behind each (stand_ins/device)."""

import os
from pathlib import Path

STAND_INS = Path(__file__).with_name("stand_ins")
FIRST, SECOND = "0000:01:00.0", "0000:41:00.0"


def colleagues_shell(checkout):
    """What tt-xla's venv/activate and its CI set, and then an import of torch-xla with its plugin."""
    return {
        "TTMLIR_TOOLCHAIN_DIR": f"{checkout}/toolchain",
        "TT_MLIR_HOME": f"{checkout}/third_party/tt-mlir/src/tt-mlir/",
        "TTMLIR_VENV_DIR": f"{checkout}/venv",
        "TTXLA_ENV_ACTIVATED": "1",
        "TTMLIR_ENV_ACTIVATED": "1",
        "TT_METAL_LOGGER_LEVEL": "ERROR",
        "TTMLIR_RUNTIME_LOGGER_FILE": f"{checkout}/log",
        "TT_XLA_CI": "1",
        "TT_METAL_OPERATION_TIMEOUT_SECONDS": "300",
        "XLA_FLAGS": " --xla_cpu_enable_fast_math=false",
        "XLA_STABLEHLO_COMPILE": "1",
        "TT_PJRT_PLUGIN_DIR": str(checkout),
        "TT_METAL_HOME": f"{checkout}/tt-metal",
        "TT_METAL_RUNTIME_ROOT": f"{checkout}/tt-metal",
    }


class FakeMachine:
    def __init__(self, root):
        self.root = root
        for folder in ("dev/tenstorrent", "dev/shm", "sys/module/tenstorrent"):
            (root / folder).mkdir(parents=True)
        (root / "sys/module/tenstorrent/version").write_text("2.5.0\n")
        (root / "journal").touch()
        self.plugin = root / "plugin.so"
        self.plugin.write_text("a plugin")

    def add_card(self, node, address, pci_id="0xb140", board="p150a", firmware="19.1.0.0"):
        (self.root / f"dev/tenstorrent/{node}").touch()
        device = self.root / "sys/devices" / address
        folder = self.root / f"sys/class/tenstorrent/tenstorrent!{node}"
        for made in (device, folder):
            made.mkdir(parents=True)
        (folder / "device").symlink_to(device)
        (self.root / f"proc/driver/tenstorrent/{node}").mkdir(parents=True)
        self.users(node).touch()
        (device / "device").write_text(f"{pci_id}\n")
        (folder / "tt_card_type").write_text(f"{board}\n")
        (folder / "tt_fw_bundle_ver").write_text(f"{firmware}\n")

    def users(self, node):
        """The driver's list of the processes that have a card open. Drivers before 2.5 have none."""
        return self.root / f"proc/driver/tenstorrent/{node}/pids"

    def add_mesh(self, board):
        """Gives the plugin's runtime the mesh graph descriptor of a board, and returns its path."""
        path = (
            self.root
            / f"tt-metal/tt_metal/fabric/mesh_graph_descriptors/{board}_mesh_graph_descriptor.textproto"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(board)
        return path

    def switch(self, name, on=True):
        (self.root / name).touch() if on else (self.root / name).unlink()

    def journal(self, *events):
        """Each event and its card, since this was last asked."""
        path = self.root / "journal"
        lines = [tuple(line.split()) for line in path.read_text().splitlines()]
        path.write_text("")
        return [line for line in lines if not events or line[0] in events]

    def events(self, *events):
        return [event for event, _ in self.journal(*events)]

    def has(self, event, times=1):
        return (self.root / "journal").read_text().count(f"{event} ") >= times

    def environ(self):
        path = os.pathsep.join(filter(None, [str(STAND_INS / "device"), os.environ.get("PYTHONPATH")]))
        return {"STAND_IN_MACHINE": str(self.root), "PYTHONPATH": path}
