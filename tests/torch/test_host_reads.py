"""The host's kernels read PyTorch's tensors by address, on PyTorch's own threads."""

import ctypes
import sys
import threading

import numpy as np
import pytest
import torch

from trainwatch_widgets.frameworks.torch.tensors import TENSORS
from trainwatch_widgets.protocols.layout import AttentionCall
from trainwatch_widgets.reduce import activity, attention
from trainwatch_widgets.reduce.numpy_tensors import NUMPY
from trainwatch_widgets.reduce.plan import Plan
from trainwatch_widgets.reduce.reads import Read


@pytest.fixture(params=[1, 2, 6])
def threads(request):
    usual = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(usual)


@pytest.mark.skipif(sys.platform != "linux", reason="only there are they lent")
def test_each_of_its_threads_calls_once(threads):
    calls = []
    note = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda x: calls.append((threading.get_ident(), x))
    )
    is_lent = TENSORS.call_on_its_threads(ctypes.cast(note, ctypes.c_void_p).value, 7)
    assert is_lent == (threads > 1) and torch.get_num_threads() == threads
    assert [x for _, x in calls] == [7] * threads * is_lent and len(set(calls)) == len(calls)


def test_any_view_gives_the_figures_of_a_copy_in_numpy(threads):
    x = torch.randn(8, 4, 96, 64, generator=torch.Generator().manual_seed(0))
    negated = torch.complex(x, x).conj().imag
    views = [
        x,
        x[3:],
        x[:0],
        x[:, 1],
        x.mT,
        x[:1].expand(x.shape),
        negated,
        negated[:1, :1, :1, :1],
    ]
    views += [torch.nn.Parameter(x), x.bfloat16(), x.to(memory_format=torch.channels_last)]
    reads = [Read(i, i, units=activity.UnitAxes()) for i in range(len(views))]

    def figures(tensors, arrays):
        arrays = dict(enumerate(arrays))
        found = Plan(tensors, reads, len(reads)).run(arrays)
        heads = attention.figures_of(tensors, AttentionCall("a", 4, 0, 6, 0.1, True), arrays).vector
        return found.stats, found.hist_keys, found.hist_counts, activity.shares(found.units), heads

    copies = [np.array(view.float().numpy(force=True), order="C") for view in views]
    np.testing.assert_equal(figures(TENSORS, views), figures(NUMPY, copies))
