"""Moving steps between a host simulator and a device."""

import io

import torch
from torch.testing import assert_close

from trl_explore.envs.batched import HostCopy, in_one_transfer
from trl_explore.envs.supply import Supply

CPU = torch.device("cpu")


def test_tensors_of_any_type_and_layout_arrive_whole_and_can_be_saved():
    tensors = [
        torch.tensor([True, False, True]),
        torch.randn(3, 5).T,
        torch.arange(7, dtype=torch.uint8),
        torch.randn(4, 2, dtype=torch.float64)[:1, 1],
        torch.zeros(3, 0),
        torch.tensor(5),
    ]
    moved = in_one_transfer(tensors, CPU)
    assert_close(moved, tensors, atol=0, rtol=0)
    torch.save(moved, io.BytesIO())


def test_the_hosts_copy_serves_only_the_flags_that_were_sent_and_until_they_change():
    sent, own, copy = torch.zeros(3, 1).bool(), torch.ones(3, 1).bool(), HostCopy()
    copy.keep(sent, own)
    assert copy.of(sent.flatten()).tolist() == [True] * 3
    assert not copy.of(sent.clone()).any()
    sent[0] = True
    assert copy.of(sent).flatten().tolist() == [True, False, False]


def random_supply():
    supply = Supply(lambda generator: [torch.rand(5, generator=generator)], 5, CPU)
    supply.seed(0)
    return supply


def taken(supply, masks):
    return torch.cat([supply.take(rows)[0][rows] for rows in masks])


def test_a_supply_gives_the_same_items_however_far_ahead_they_are_made_or_when_restored():
    masks = torch.rand(40, 4, generator=torch.Generator().manual_seed(1)) < 0.4
    generator = torch.Generator().manual_seed(0)
    expected = torch.cat([torch.rand(5, generator=generator) for _ in range(32)])[: masks.sum()]
    assert taken(random_supply(), masks).equal(expected)

    supply, parts = random_supply(), []
    for rollout in masks.split(8):
        supply.reserve(rollout.numel())
        supply.is_reserved = True
        parts.append(taken(supply, rollout))
        snapshot, supply = supply.snapshot(), random_supply()
        supply.restore(snapshot)
    assert torch.cat(parts).equal(expected)
