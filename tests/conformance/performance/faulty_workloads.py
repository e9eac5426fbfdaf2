"""Workloads that go wrong, in a module that worker processes can import."""

import os
import signal
from dataclasses import dataclass
from functools import partial

import torch

from rudnn_conformance._performance.workloads.layers import Softmax


def die(inputs):
    os.kill(os.getpid(), signal.SIGKILL)


def refuse(inputs):
    raise NotImplementedError("no such head size")


def torch_softmax(inputs, factor=1):
    return partial(torch.softmax, inputs["x"] * factor, -1)


@dataclass(frozen=True, kw_only=True)
class Faulty(Softmax):
    fault: str
    rows: int = 4
    length: int = 64

    def traits(self):
        return [self.fault]

    def subject(self, inputs):
        if self.fault == "large":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if self.fault == "misleading":
            raise NameError("name 'OutOfMemoryError' is not defined")
        return die(inputs) if self.fault == "crash" else torch_softmax(inputs, 2 if self.fault == "wrong" else 1)

    def peers(self):
        return {"dying": die, "refusing": refuse, "sloppy": partial(torch_softmax, factor=2), "fine": torch_softmax}
