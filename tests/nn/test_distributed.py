"""DDP and FSDP2 on a fused model, in two CPU processes."""

import copy
import os
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from coda_agent import nn
from coda_agent.nn.deferred import Deferred
from coda_agent.nn.fusing import parts
from tests.nn.comparing import assert_same
from tests.nn.models import as_traced, batch, loss_and_gradients, tiny


def shard(model, mesh):
    """The head is a group of its own, so its weight is gathered only while the head is being called."""
    for part in (*model.model.layers, model.model.norm, model.lm_head, model):
        fully_shard(part, mesh=mesh)
    return model


def compare_on_one_rank(rank, store):
    parts.compile_graph = as_traced
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("error", ".*unfused")
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=3), world_size=2, rank=rank)
    mesh = dist.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model, inputs = tiny(num_hidden_layers=2), batch(rows=4)
    model.model.layers[1].self_attn.is_causal = False  # so the layers must not share a graph
    ours = {name: tensor.chunk(2)[rank] for name, tensor in inputs.items()}
    want = loss_and_gradients(copy.deepcopy(model), inputs) | {"loss": model(**ours).loss}

    ours["num_items_in_batch"] = ours["labels"][:, 1:].numel()  # as Trainer gives it, so the logits are deferred
    replica = nn.fuse(copy.deepcopy(model))
    parallel = torch.nn.parallel.DistributedDataParallel(replica, find_unused_parameters=True)
    with mock.patch.object(Deferred, "_value", None):
        assert_same(loss_and_gradients(replica, ours, parallel), want)
    for sharded in (shard(nn.fuse(copy.deepcopy(model)), mesh), nn.fuse(shard(copy.deepcopy(model), mesh))):
        got = loss_and_gradients(sharded, ours)
        assert_same({name: x if name == "loss" else x.full_tensor() for name, x in got.items()}, want)
    with torch.no_grad():
        torch.testing.assert_close(sharded.eval()(**ours).logits.detach(), model(**ours).logits)
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp2_give_the_gradients_of_the_whole_batch(tmp_path):
    torch.multiprocessing.spawn(compare_on_one_rank, (tmp_path / "store",), nprocs=2)
