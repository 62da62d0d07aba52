"""The schedules that XLA compiles for 8 H100s, against a step written by hand."""

import functools
import re

import jax
import pytest

import fnpar
from benchmarks import h100
from fnpar.experiments import compiling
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


def test_no_sum_is_fused_with_the_making_of_a_stack():
    """Such a kernel repeats the optimizer's code for each leaf, and takes very long to compile."""

    @fnpar.parallelize
    def step(state, x):
        return state.apply_gradients([x[0] * own for own in state.params]), {}

    mesh = fnpar.make_mesh(compiling.Gpu.named("h100").devices(2))
    params = [jax.ShapeDtypeStruct((2048,), "float32")] * 7
    state = fnpar.TrainState.abstract(params, h100.STRATEGIES["adasum_cuda"], mesh=mesh)
    text = compiling.compiled(step, state, jax.ShapeDtypeStruct((2, 2048), "float32")).as_text()
    fusions = re.findall(r"^%fused_.*?^}", text, re.MULTILINE | re.DOTALL)
    stacking = [x for x in fusions if re.search(r"f32\[14336\]\S* concatenate\(", x)]
    assert stacking
    assert not any(" reduce(" in x for x in stacking)
