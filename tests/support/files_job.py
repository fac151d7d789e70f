"""Runs files_job.cpp, which describes the settings of a case."""

import torch

from programs import BUILD, run


def run_cases(folder, cases, **variables):
    """For each case by name, the results of the two ranks."""
    as_text = [
        {key: str(x) if hasattr(x, "with_suffix") else x for key, x in each.items()}
        for each in cases.values()
    ]
    torch.save(as_text, folder / "cases.pt")
    status, out, err = run(BUILD / "tests/cpp/files_job", folder, **variables)
    assert status == 0, out + err
    ranks = [torch.load(folder / f"results-{rank}.pt", weights_only=False) for rank in range(2)]
    return dict(zip(cases, zip(*ranks, strict=True), strict=True))


def result_of(folder, **settings):
    """Rank 0's."""
    first, second = run_cases(folder, {"": settings})[""]
    assert ("error" in first) == ("error" in second)
    return first


def errors_of(folder, cases):
    results = run_cases(folder, cases)
    assert all(first.get("error") == second.get("error") for first, second in results.values())
    return {name: first.get("error", "") for name, (first, _) in results.items()}


def export(model, path, *inputs, dynamic=(), **named):
    """`dynamic` lists the dimensions of every tensor that may vary."""
    shapes = torch.export.ShapesCollection()
    for each in (*inputs, *named.values()):
        if isinstance(each, torch.Tensor) and dynamic:
            shapes[each] = dict.fromkeys(dynamic, torch.export.Dim.AUTO)
    program = torch.export.export(model, inputs, named, dynamic_shapes=shapes if dynamic else None)
    torch.export.save(program, path)
    return path
