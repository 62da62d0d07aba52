"""The schedules that XLA compiles for 8 H100s, against a step written by hand."""

import functools

import pytest

from benchmarks import h100
from tests.experiments.test_compiling import needs_plugin

pytestmark = [pytest.mark.slow, needs_plugin]


@functools.cache
def schedule(case):
    return h100.read(h100.compile_case(case))


def test_the_mean_is_as_good_as_by_hand():
    own, peer = schedule("mean"), schedule("by_hand")
    assert own.overlap >= peer.overlap - 0.1 >= 0.7
    assert own.traffic <= 1.15 * peer.traffic
    assert own.temporaries <= 1.15 * peer.temporaries
    assert own.branches == 0


@pytest.mark.parametrize(("case", "temporaries"), [("adasum", 1.7), ("adasum_cuda", 1.6)])
def test_adasum_hides_most_of_its_exchange(case, temporaries):
    own, peer = schedule(case), schedule("by_hand")
    assert own.overlap >= 0.6
    assert own.traffic <= 1.68 * peer.traffic
    assert own.touched <= 1.57 * peer.touched
    assert own.temporaries <= temporaries * peer.temporaries


def test_diloco_holds_at_most_twice_the_parameters():
    assert schedule("diloco").temporaries <= 2
