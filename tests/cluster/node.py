"""One Ray node on loopback, as a process: `node.py NAME CARDS FOLDER [HEAD]`.

It prints the head's address. For each line of input it then prints the nodes that Ray takes to be alive.

`ray start` will not do, as it joins a head only in the mode that finds its own address by way of 8.8.8.8.
"""

import sys

from ray._private.accelerators import get_all_accelerator_resource_names
from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    name, cards, folder, *head = sys.argv[1:]
    # Ray looks for each kind of accelerator whose number it is not given, and asks a cloud about some.
    no_detection = dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0)
    node = Node(
        RayParams(
            node_name=name,
            node_ip_address="127.0.0.1",
            gcs_address=head[0] if head else None,
            temp_dir=folder,
            num_cpus=0,
            num_gpus=0,
            resources=no_detection | {"TTNPU": int(cards)},
            object_store_memory=100 * 1024**2,
            node_manager_port=0,
            min_worker_port=0,
            max_worker_port=0,
            dashboard_agent_listen_port=0,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
        ),
        head=not head,
        ray_init_cluster=not head,  # any other head reports to Ray's makers that its reports are off
    )
    print(node.gcs_address, flush=True)
    for _ in sys.stdin:  # until the tests end, however they do
        known = node.get_gcs_client().get_all_node_info().values()
        print(*(one.node_name for one in known if one.state == one.ALIVE), flush=True)
