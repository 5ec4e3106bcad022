"""Each notebook is a lesson. Tags on its code cells say which is the `install` cell, a `slider`,
the `exercise` and its `check`. The solution is the last Python block of the text after that."""

import json
import re
from pathlib import Path

import pytest

import iosim

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def read(path):
    return pytest.importorskip("nbformat").read(path, as_version=4)


def tags(cell):
    return set(cell["metadata"].get("tags", ()))


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def kinds_of_output(cells):
    return [[sorted(out.get("data", [out.get("name")])) for out in cell.outputs] for cell in cells]


@each_notebook
def test_it_runs_as_stored_and_its_check_takes_only_the_solution(path):
    notebook, new_cell = read(path), pytest.importorskip("nbformat").v4.new_code_cell
    shown = [cell for cell in code_cells(notebook) if "slider" not in tags(cell)]
    stored = kinds_of_output(shown)
    (check,) = (cell for cell in shown if "check" in tags(cell))
    after = "\n".join(cell.source for cell in notebook.cells[notebook.cells.index(check) :])
    solution = re.findall(r"```python\n(.*?)```", after, re.S)[-1]
    notebook.cells += [new_cell(solution), new_cell(check.source)]
    client = pytest.importorskip("nbclient").NotebookClient(notebook, timeout=600)
    # A client that answers widgets now and then hangs. Unanswered, they write to their cell.
    client.comm_open_handlers = {}
    client.execute(cwd=path.parents[1])

    assert kinds_of_output(shown) == stored
    kinds = {kind for cell in stored for output in cell for kind in output}
    assert {"image/png", "text/html"} <= kinds and "stderr" not in kinds
    for cell, outputs in zip(shown, stored, strict=True):
        assert (".plot(" in cell.source) == any("image/png" in kinds for kinds in outputs)
    assert check.outputs[0].text.startswith("Not yet")
    assert notebook.cells[-1].outputs[0].text.startswith("Right")
    # A widget catches what its function raises, and shows it as an output.
    for slider in (cell for cell in code_cells(notebook) if "slider" in tags(cell)):
        assert slider.outputs and all(out.output_type != "error" for out in slider.outputs)


@each_notebook
def test_it_is_laid_out_as_a_lesson(path):
    notebook = read(path)
    assert re.search(r"\*\*[^*]+\?\*\*", notebook.cells[0].source), "Open with a question, in bold."
    marked = [tag for cell in code_cells(notebook) for tag in tags(cell) - {"slider"}]
    assert marked == ["install", "exercise", "check"] and tags(code_cells(notebook)[0])


@each_notebook
def test_it_uses_only_the_public_surface_and_names_no_local_path(path):
    notebook = read(path)
    code = "\n".join(cell.source for cell in code_cells(notebook))
    assert set() < set(re.findall(r"\biosim\.(\w+)", code)) <= set(iosim.__all__)
    assert "from iosim" not in code
    outputs = (output for cell in code_cells(notebook) for output in cell.outputs)
    text = "".join(o.get("text") or o.data["text/plain"] for o in outputs)
    assert not re.search(r"(^|[\s'\"(])/\w+/", text)


@each_notebook
def test_a_lesson_that_reads_the_clone_says_so_elsewhere(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readers = [cell for cell in code_cells(read(path)) if "benchmarks" in cell.source]
    for cell in readers[:1]:
        with pytest.raises(FileNotFoundError, match="Open it in a clone"):
            exec(cell.source, {})


def run_the_first_lesson():
    """Its code without Jupyter. Gives its first result, and the legend of its last chart."""
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    names, results = {}, []
    for cell in json.loads(NOTEBOOKS[0].read_text())["cells"]:
        if cell["cell_type"] == "code" and not tags(cell):
            *steps, last = cell["source"]
            exec("".join(steps), names)
            results.append(eval(last.rstrip(";"), names))
    legend = results[-1].get_legend_handles_labels()[1]
    pyplot.close("all")
    return results[0], legend


@pytest.mark.gpu
def test_the_first_lesson_measures_live():
    comparison, legend = run_the_first_lesson()
    assert comparison.naive.measured_source == comparison.tiled.measured_source == "live"
    assert comparison.speedup.measured > 1 and "time, measured live" in legend


def test_the_first_lesson_shows_recorded_times_without_a_gpu(monkeypatch):
    monkeypatch.setattr("iosim.gpu.device.present_name", lambda: None)
    monkeypatch.setattr("iosim.gpu.device.why_unusable", lambda: "No NVIDIA driver was found.")
    comparison, legend = run_the_first_lesson()
    assert comparison.tiled.measured_source == "recorded"
    assert any(label.startswith("time, recorded") for label in legend)
