import copy
import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.graph.backend.models import WIDTH, Layer, rows


def with_ddp(model, mesh):
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1  # buckets this small make Dynamo split the graph
    return torch.compile(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4), backend="coda")


def with_fsdp(model, mesh):
    for layer in model:
        layer.compile(backend="coda")
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_tensor_parallelism(model, mesh):
    return torch.compile(
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}), backend="coda"
    )


def train(rank, store):
    warnings.filterwarnings("error", module="coda_agent")
    warnings.filterwarnings("ignore", "on a CPU")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=3), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    layers = torch.nn.Sequential(Layer(), Layer())
    mlp = torch.nn.Sequential(torch.nn.Linear(WIDTH, 32), torch.nn.Tanh(), torch.nn.Linear(32, WIDTH))
    batches = [rows(), rows()]
    for wrap, plain in ((with_ddp, layers), (with_fsdp, layers), (with_tensor_parallelism, mlp)):
        model, plain, shared = copy.deepcopy(plain), copy.deepcopy(plain), wrap is with_tensor_parallelism
        run = wrap(model, mesh)
        with torch.profiler.profile() as profile:
            run(batches[0 if shared else rank]).square().mean().backward()
        plain(batches[0] if shared else torch.cat(batches)).square().mean().backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.full_tensor() if isinstance(ours, DTensor) else ours.grad, theirs.grad)
        assert any(event.key == "coda_agent::region" for event in profile.key_averages())
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_fsdp_and_tensor_parallelism_give_the_gradients_of_one_process(tmp_path):
    mp.spawn(train, (tmp_path / "store",), nprocs=2)
