"""Classes that extend another library's."""

import pickle

import pytest
import torch
from torch import nn

from ep_moe.integrations.subclassing import extend_class, overrides


class Doubled:
    @overrides
    def _conv_forward(self, *args):
        return 2 * super()._conv_forward(*args)


class Negated:
    def forward(self, x):
        return -super().forward(x)


def test_an_object_that_was_extended_twice_can_be_pickled():
    module, x = nn.Conv1d(2, 2, 1), torch.randn(2, 3)
    want = -2 * module(x)
    extend_class(extend_class(module, Doubled), Negated)
    torch.testing.assert_close(pickle.loads(pickle.dumps(module))(x), want)


def test_overriding_a_method_that_the_host_lacks_raises():
    with pytest.raises(NotImplementedError, match=r"Linear\._conv_forward, which this release of torch lacks"):
        extend_class(nn.Linear(2, 2), Doubled)
