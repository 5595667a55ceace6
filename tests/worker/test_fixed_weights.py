"""Packed matrices and released tables change memory and speed, but no result."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from support.jobs import background_pplaunch, wait_until
from support.pipelines import (
    Blocks,
    assert_refused,
    check_against_eager,
    peak_memory,
    run_model,
    save_inputs,
    save_model,
    worker_ids,
)
from torch import nn

WIDTH = 400  # A square matrix of this width is just large enough to be packed.
needs_mkl = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")


def weight(*sizes):
    return nn.Parameter(torch.randn(*sizes) / sizes[0] ** 0.5)


class Products(nn.Module):
    """Each form that is packed, and those that resemble one and must not be."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH + 1)
        self.square = weight(WIDTH, WIDTH)
        self.by_columns = nn.Parameter(weight(WIDTH + 3, WIDTH).detach().t())
        self.bias = weight(WIDTH)
        self.bias_row = weight(1, WIDTH)
        # Each has two panels: one of columns, and one along the sum.
        self.wide = nn.Linear(WIDTH, 11_000)
        self.deep = weight(11_000, WIDTH)

    def forward(self, x):
        rows = x[:, 0]  # with gaps between them
        return (
            self.linear(x),
            nn.functional.linear(x, self.square),
            nn.functional.linear(rows, self.by_columns.t()),
            x @ self.by_columns,
            torch.mm(rows, self.square),
            torch.addmm(self.bias, rows, self.square),
            torch.addmm(self.bias, self.wide(rows), self.deep),
            torch.addmm(self.bias, rows, self.square, alpha=2),
            torch.addmm(self.bias, rows, self.square, beta=0.5),
            torch.addmm(self.bias_row, rows, self.square),
            torch.addmm(rows, rows, self.square),
        )


@pytest.mark.parametrize(("form", "threads"), [("export", "1"), ("trace", "2")])
def test_every_form_of_product_equals_eager(form, threads, tmp_path):
    model = Products()
    path = save_model(model, {"x": torch.randn(2, 3, WIDTH)}, tmp_path / "model.pt", form)
    # Twelve micro-batches of two rows, then four of one.
    inputs = {"x": torch.randn(28, 3, WIDTH)}
    options = ("--micro-batches", 16)
    check_against_eager(model, path, inputs, 2, *options, env={"OMP_NUM_THREADS": threads})


class Rounded(Blocks):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.blocks[0][0](x)


class Drifting(Blocks):
    def __init__(self, count, width):
        super().__init__(count, width)
        self.register_buffer("matrix", torch.randn(width, width))

    def forward(self, x):
        self.matrix.neg_()
        return (x @ self.matrix) * self.matrix[0, 0]


@pytest.mark.parametrize("kind", [Rounded, Drifting])
def test_a_product_under_autocast_or_by_a_changing_buffer_is_left_alone(kind, tmp_path):
    model = kind(1, WIDTH)
    path = save_model(model, {"x": torch.randn(2, WIDTH)}, tmp_path / "model.pt")
    # With one element set in each row, bfloat16 rounds alike at every batch size.
    check_against_eager(model, path, {"x": torch.eye(32, WIDTH)}, 1, "--micro-batches", 16)


def resident(pid, kind):
    with contextlib.suppress(OSError):
        return 1024 * int(
            re.search(rf"Rss{kind}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        )


@needs_mkl
def test_a_packed_matrix_takes_the_place_of_the_mapped_one(tmp_path):
    width = 5000
    size = 4 * width * width
    model = Blocks(1, width)
    path = save_model(model, {"x": torch.randn(2, width)}, tmp_path / "model.pt")
    given = save_inputs({"x": torch.zeros(2000, width)}, tmp_path / "in")
    with background_pplaunch(path, "--input", given, "--micro-batches", 1000) as job:
        (rank,) = worker_ids(job, 1)
        wait_until(
            lambda: resident(rank, "Anon") > size > resident(rank, "File"), "the weight to move"
        )

    def peak(micro_batches):
        given = save_inputs({"x": torch.zeros(24, width)}, tmp_path / "in")
        return peak_memory(path, "--input", given, "--micro-batches", micro_batches)

    assert peak(12) - peak(1) < size / 3
    assert_refused(
        run_model(path, 1, env={"PPLAUNCH_WORKER_PACK": "no"}),
        "PPLAUNCH_WORKER_PACK must be 0 or 1",
    )
    path.unlink()


class LookedUp(nn.Module):
    ROWS = 200_000

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(self.ROWS, 64)
        self.blocks = Blocks(2, 64)

    def forward(self, ids):
        return self.blocks(self.table(ids).expand(-1, 20_000, -1)).mean(1)


def test_a_table_does_not_stay_resident(tmp_path):
    model = LookedUp()
    path = save_model(model, {"ids": torch.tensor([[0], [1]])}, tmp_path / "model.pt")
    size = model.table.weight.nbytes

    def peak(ids):
        given = save_inputs({"ids": ids}, tmp_path / "in")
        return peak_memory(path, "--input", given, "--micro-batches", len(ids))

    spread = torch.arange(0, model.ROWS, model.ROWS // 25).unsqueeze(1)
    assert peak(spread) - peak(spread * 0) < size / 2
    check_against_eager(model, path, {"ids": spread[:3]}, 1)
    path.unlink()
