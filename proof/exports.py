"""Exports a function or a module as a model for the proofs."""

import io

import numpy as np
import torch
from aten_model import AtenModel
from torch.export.experimental import _export_forward_backward

# The tensors are too small to gain from threads.
torch.set_num_threads(1)


def saved(module, inputs, joint):
    # A tensor that is passed twice would become one input.
    exported = torch.export.export(module, tuple(tensor.clone() for tensor in inputs))
    file = io.BytesIO()
    torch.export.save(_export_forward_backward(exported) if joint else exported, file)
    return file.getvalue()


def export_module(module, inputs, joint=False):
    return AtenModel(saved(module, inputs, joint), np.random.default_rng(3))


def export_function(function, *inputs):
    module = torch.nn.Module()
    module.forward = function
    return export_module(module, inputs)
