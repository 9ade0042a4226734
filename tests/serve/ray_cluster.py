"""Runs two replicas on a local Ray until the standard input closes: FOLDER PORT SCRATCH."""

import os
import sys
from pathlib import Path

folder, port, scratch = sys.argv[1:]
# Without this file, Ray asks the clouds' metadata services where it runs, even with statistics off.
Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
os.environ |= {
    "HOME": scratch,
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_worker_niceness": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and look for no route
}

import ray  # noqa: E402
from ray import serve  # noqa: E402

from ortgdn.serve.replicas import build  # noqa: E402

ray.init(
    address="local",
    num_cpus=2,
    num_gpus=0,
    include_dashboard=False,
    log_to_driver=False,
    object_store_memory=80 * 2**20,
    _temp_dir=scratch,
)
try:
    serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
    os.environ["ORTGDN_API_KEY"] = "key"  # which the cluster, started before, does not have
    serve.run(build({"folder": folder, "replicas": "2", "kv_tokens": "8192"}))
    print("ready", flush=True)
    sys.stdin.read()
finally:
    ray.shutdown()
