"""Join a process group, and write where this process and its launcher listen: listening.py FOLDER [deepspeed]"""

import json
import os
import sys
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

if __name__ == "__main__":
    processes = [psutil.Process()]
    if "deepspeed" in sys.argv[2:]:
        from common import ds_config

        ds_config.start_process_group("cpu", None, 60)
    else:
        dist.init_process_group("gloo")
        processes.append(psutil.Process(int(os.environ["LAUNCHER"])))
    dist.all_reduce(total := torch.ones(1))
    sockets = [one for process in processes for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
    found = {
        "ranks": total.item(),
        "addresses": sorted({one.laddr.ip for one in sockets}),
        "has_the_store": int(os.environ["MASTER_PORT"]) in [one.laddr.port for one in sockets],
        "hccl": os.environ.get("HCCL_SOCKET_IFNAME"),
    }
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()
