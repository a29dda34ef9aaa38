import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from torchrl_suft import suft_term

VALUE = torch.tensor([[1.0, 0.0], [2.0, 0.0], [0.0, 0.0]])
STORED = torch.tensor([[1.5, 2.0], [-1.0, 0.0], [0.0, 0.0]])


@pytest.mark.parametrize(
    ("loss_function", "rows"),
    [("l1", [2.5, 3, 0]), ("l2", [4.25, 9, 0]), ("smooth_l1", [1.625, 2.5, 0])],
)
def test_known_values(loss_function, rows):
    assert suft_term(VALUE, STORED, loss_function, reduction="none").tolist() == rows
    assert suft_term(VALUE, STORED, loss_function, reduction="sum") == sum(rows)
    assert suft_term(VALUE, STORED, loss_function) == pytest.approx(sum(rows) / 3)


@given(st.data())
def test_masked_mean_matches_numpy(data):
    shape = data.draw(array_shapes(min_dims=2, max_dims=4, max_side=3))
    value, stored = (data.draw(arrays(float, shape, elements=st.floats(-99, 99))) for _ in "ab")
    mask = data.draw(arrays(bool, shape[:-1]))
    expected = np.square(value - stored)[mask].sum() / max(mask.sum(), 1)
    term = suft_term(torch.tensor(value), torch.tensor(stored), mask=torch.tensor(mask))
    assert term.item() == pytest.approx(expected)


def test_a_vector_is_a_batch_of_one_critic():
    assert suft_term(torch.tensor([1.0, 3.0]), torch.zeros(2)) == 5


def test_gradient_skips_masked_nan_and_the_stored_value():
    value = torch.tensor([[3.0], [torch.nan]], requires_grad=True)
    stored = torch.tensor([[1.0], [torch.nan]], requires_grad=True)
    suft_term(value, stored, mask=torch.tensor([[True], [False]])).backward()
    assert value.grad.tolist() == [[4.0], [0.0]]
    assert stored.grad is None


def test_low_precision_values_do_not_round_the_stored_ones():
    term = suft_term(torch.tensor([[256.0]]).bfloat16(), torch.tensor([[256.5]]))
    assert term == 0.25


@pytest.mark.parametrize("invalid", [torch.nan, torch.inf, torch.finfo(torch.bfloat16).min])
def test_invalid_values_raise(invalid):
    with pytest.raises(RuntimeError, match="NaN, infinite or that of a masked-out action"):
        suft_term(torch.zeros(2, 1), torch.tensor([[0.0], [invalid]]), "l1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"behavior_value": STORED[:, :1]}, r"shape \[3, 1\].*shape \[3, 2\]"),
        ({"loss_function": "huber"}, "Use one of"),
        ({"reduction": "max"}, "Unknown reduction"),
        ({"mask": torch.ones(2, dtype=torch.bool)}, "one boolean per row"),
        ({"mask": torch.ones(3)}, "one boolean per row"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        suft_term(**{"value": VALUE, "behavior_value": STORED, **arguments})
