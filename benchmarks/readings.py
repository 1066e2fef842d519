"""One timed reading of a trial, for scale.py: `readings.py WHAT PATH`. Imports are not timed; their memory counts."""

import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import boto3
from botocore.httpsession import URLLib3Session

from smdebug.trials import create_trial

what, path = sys.argv[1:]
requests, send = [], URLLib3Session.send
URLLib3Session.send = lambda *details: requests.append(1) or send(*details)


def losses():
    assert len(create_trial(path).tensor("CrossEntropyLoss_output_0").values()) == 1000


def series():
    trial = create_trial(path)
    assert len(trial.tensor("gradient/Net_7.weight").series("l2")[0]) == trial.step_count()


def diagnose():
    from tensortap.trials import diagnose

    assert diagnose(path).checked


def compare():
    from tensortap.trials import compare

    assert [row.verdict for row in compare(path).rows] == ["ok"] * 100


def report():
    from tensortap.trials.report import report

    assert len(report(create_trial(path)).html) < 10e6


def values():
    assert create_trial(path).tensor("w").values()


def plain_download():
    client, (bucket, _, prefix) = boto3.client("s3"), path.removeprefix("s3://").partition("/")

    def fetch(item):
        client.download_fileobj(bucket, item["Key"], memory := BytesIO())
        return memory

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(fetch, client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/tensors/")["Contents"]))


began = time.perf_counter()
cpu = time.process_time()
{**{one.__name__: one for one in (losses, series, diagnose, compare, report, values)}, "boto3": plain_download}[what]()
seconds = time.perf_counter() - began
# `ru_maxrss` would include the parent's.
peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000
found = {"seconds": seconds, "cpu": time.process_time() - cpu, "megabytes": peak, "requests": len(requests)}
print(json.dumps(found), flush=True)
os._exit(0)  # smdebug leaves threads behind
