"""usage: seeds.py FOLDER. Writes a small file of each kind that readers.cpp takes."""

import sys
import zipfile
from pathlib import Path

import torch
from torch import nn


class Net(nn.Sequential):
    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu"):
            x = torch.cat(x.chunk(2, 1), 1)[: x.shape[0] // 2]
        return super().forward(x.float())


folder = Path(sys.argv[1])
(folder / "index").write_text('{"weight_map":{"a.weight":"model-00001-of-00002.safetensors"}}')
header = b'{"a":{"dtype":"F16","shape":[2],"data_offsets":[0,4]}}'
(folder / "tensors").write_bytes(len(header).to_bytes(8, "little") + header + b"abcd")
(folder / "guard").write_text("max(1, L['x'].size()[0] // 2) % 3 != -2 ** 2 or not Symbol('s0')")

net = Net(nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()))
torch.save({"model": net.state_dict(), "step": 3}, folder / "state.pt")
(folder / "pickle").write_bytes(zipfile.ZipFile(folder / "state.pt").read("state/data.pkl"))
program = torch.export.export(
    net, (torch.ones(8, 2),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
)
for node in program.graph.nodes:  # or most mutations would land in these
    node.meta = {key: x for key, x in node.meta.items() if key in {"val", "nn_module_stack"}}
torch.export.save(program, folder / "model.pt2")
