"""How well `iosim fit` adapts a description from five timings.

Each kernel's description loses its own constants, and starts from another kernel's. Five random
rows are fitted, and the others scored, eight times over.

The errors that it found, on an H100's prefill rows:

    kernel              starting from  median, unfitted  median  90th percentile  in range
    torch-flash         flash2                     7.3%    8.3%              23%       95%
    torch-cudnn         flash3                      17%    4.6%              12%       98%
    torch-efficient     torch-flash                 50%     16%              42%       91%
    Triton's two_loops  triton                      14%    8.9%              27%       94%
"""

import random
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks.accuracy.times import in_range, print_row
from benchmarks.files import DATA, timed_rows
from iosim.algorithms.description import text_to_edit
from iosim.fitting.fit import Sample, fit_rows
from iosim.fitting.validate import schedule_of, score
from iosim.prediction.cost import cost
from iosim.render.terminal import percent

STARTS = {"torch-flash": "flash2", "torch-cudnn": "flash3", "torch-efficient": "torch-flash"}
STARTS["triton"] = "triton"  # for the style two_loops, which its constants have not seen


def main(folder: Path) -> None:
    print("Kernel, median before, rows, median, 90th percentile, bias, in range")
    rows = timed_rows([DATA / "fit/torch_h100.csv", DATA / "fit/torch_h100_more.csv"])
    rows = [row for row in rows if row.problem.pass_ == "forward" and row.problem.n > 1]
    tritons = timed_rows([DATA / "fit/triton_h100.csv"])
    rows += [row for row in tritons if row.source.text("style") == "two_loops"]
    for name, start in STARTS.items():
        path, rng = folder / f"{name}.toml", random.Random(0)
        path.write_text(text_to_edit(name, path.name).replace(f'= "{name}"', f'= "{start}"', 1))
        own = [replace(row, algorithm=str(path)) for row in rows if row.algorithm == name]
        samples = [Sample(row, cost(schedule_of(row))) for row in own]
        before = score(s.cost.predicted_us / s.row.figures["time_us"] - 1 for s in samples)
        errors, inside = [], []
        for _ in range(8):
            rng.shuffle(samples)
            fit = fit_rows([sample.row for sample in samples[:5]]).fitted[0].fit
            errors += (found := [sample.error(fit) for sample in samples[5:]])
            inside += [in_range(error, fit.error or (1, 1)) for error in found]
        print_row((name, percent(before and before.median)), errors, percent(fmean(inside)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
