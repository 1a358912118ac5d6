"""Runs a playbook, and puts and gets a result, over gRPC: client.py META_ADDRESS PLAYBOOK."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
from noetl.v1 import (
    cluster_pb2,
    cluster_pb2_grpc,
    execution_pb2,
    execution_pb2_grpc,
    results_pb2,
    results_pb2_grpc,
)

CHUNK_BYTES = 1 << 20
TOKEN = os.environ.get("NOETL_API_TOKEN")
AUTH = [("authorization", f"Bearer {TOKEN}")] if TOKEN else []


def find_leader(address: str) -> tuple[Any, Any]:
    """A channel to meta's leader, and the cluster's status. Another member names the leader."""
    for _ in range(3):
        channel = grpc.insecure_channel(address)
        try:
            cluster = cluster_pb2_grpc.ClusterStub(channel)
            return channel, cluster.Status(cluster_pb2.StatusRequest(), metadata=AUTH)
        except grpc.RpcError as error:
            address = dict(error.trailing_metadata() or []).get("noetl-leader", "")
            if not address:
                raise
    sys.exit("meta has no leader")


def run(meta: Any, playbook: Path) -> int:
    executions = execution_pb2_grpc.ExecutionsStub(meta)
    request = execution_pb2.SubmitRequest(
        playbook=playbook.read_text(),
        file_name=playbook.name,
        base_dir=str(playbook.resolve().parent),
    )
    execution = executions.Submit(request, metadata=AUTH).execution
    watched = execution_pb2.ExecutionRequest(id=execution.id)
    *_, execution = executions.Watch(watched, metadata=AUTH)
    if execution.status != execution_pb2.EXECUTION_STATUS_COMPLETED:
        sys.exit(
            f"execution {execution.id} did not complete: {execution.failure.message}"
        )
    for step in execution.steps:
        print(f"{step.name}: {step.rows_out} rows")
    return int(execution.id)


def put_messages(execution: int, payload: bytes) -> Iterator[Any]:
    options = results_pb2.ResultOptions(
        execution=str(execution), name="report", scope="workflow", bytes=len(payload)
    )
    yield results_pb2.PutResultRequest(options=options)
    for start in range(0, len(payload), CHUNK_BYTES):
        yield results_pb2.PutResultRequest(data=payload[start : start + CHUNK_BYTES])


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    meta, status = find_leader(sys.argv[1])
    execution = run(meta, Path(sys.argv[2]))

    results = results_pb2_grpc.ResultsStub(
        grpc.insecure_channel(status.workers[0].worker.address)
    )
    payload = os.urandom(5 * CHUNK_BYTES)
    stored = results.Put(put_messages(execution, payload), metadata=AUTH)
    chunks = results.Get(results_pb2.ResultRequest(ref=stored.ref), metadata=AUTH)
    if b"".join(chunk.data for chunk in chunks) != payload:
        sys.exit("the result came back changed")
    print(f"{stored.ref}: {stored.bytes} bytes in and out of the {stored.tier} tier")


main()
