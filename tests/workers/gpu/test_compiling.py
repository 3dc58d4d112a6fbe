"""The interpreter accepts more than the compiler does, so every kind of leaf is also compiled."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import haloband as hb
from haloband.workers.gpu import kernels
from haloband.workers.gpu.card import card_of
from haloband.workers.gpu.histogram import histograms
from tests import models

COMPILE = """
import pickle, sys
from haloband.workers.gpu.kernels import compile_for

for source in pickle.load(sys.stdin.buffer):
    compiled = compile_for(source, int(sys.argv[1]))
    assert not (compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size)
    print(compiled.name, "mma" in compiled.asm["ptx"], max(compiled.metadata.shared, source.shared))
"""


@pytest.mark.parametrize("capability", [80, 90])
def test_leaves_compile_and_layers_use_the_tensor_cores(capability, monkeypatch):
    sources, load = {}, kernels.kernel
    monkeypatch.setattr(
        kernels, "kernel", lambda card, source: sources.setdefault(source, load(card, source))
    )
    random, image = np.random.default_rng(0), np.ones((4, 8), np.uint8)
    first = {"op": "conv2d", "weight": models.weights(random, 16, 1, 3, 3)}
    hb.Pipeline(["sobel", first, *models.chain(random, 1, 16), "argmax"])(image, nodata=0)
    hb.Pipeline([{"op": "correlate", "kernel": random.random((4, 170))}])(image * np.float32("inf"))
    hb.Pipeline(["disk:radius=20"])(np.ones((80, 160), np.uint8), dtype="same")
    for settled in (0, 16):
        histograms(
            torch.ones(1, 1, 2, 2, device=card_of().device), np.zeros((1, 1, 4), int), settled
        )
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", COMPILE, str(capability)]
    printed = subprocess.check_output(command, input=pickle.dumps(list(sources)), env=environment)
    leaves = [line.split() for line in printed.decode().splitlines()]
    assert {(name, uses) for name, uses, _ in leaves} == {
        ("convolution", "True"),
        *(
            (name, "False")
            for name in ("rolling", "gather", "fill", "empty", "direct", "histogram", "chip")
        ),
    }
    assert max(int(shared) for _, _, shared in leaves) < 99 << 10
