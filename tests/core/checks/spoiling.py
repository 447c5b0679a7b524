"""Ways to spoil one argument of a good call."""

import pytest
import torch


def every_other(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def shifted(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


def padded_rows(tensor):
    return torch.cat([tensor, tensor[..., :1]], -1)[..., :-1]


def to(target):
    return lambda tensor: tensor.to(target)


def given(value):
    return lambda _: value


def spoiled(arguments, name, spoil):
    return arguments | {name: spoil(arguments.get(name))}


def refusals(*rows):
    return pytest.mark.parametrize(("name", "spoil", "message"), rows, ids=[r[2] for r in rows])
