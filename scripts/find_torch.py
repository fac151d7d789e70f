"""Prints the folder that holds this interpreter's torch. Fails if it has none from 2.11 on."""

import importlib.metadata
import sys

try:
    torch = importlib.metadata.distribution("torch")
except importlib.metadata.PackageNotFoundError:
    sys.exit(1)
if tuple(int(part) for part in torch.version.split(".")[:2]) < (2, 11):
    sys.exit(1)
print(torch.locate_file(""))
