"""Whether a pretrained timm classifier names the same class in each photograph once accelerated.

Needs a GPU, and `pip install '.[images]'`. The exit status is 1 if a class differs.
"""

import collections
import copy
from pathlib import Path
from typing import Annotated

import timm
import torch
import typer
from PIL import Image

import voxkern


def main(
    photographs: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False)],
    model: str = "resnet18.a1_in1k",
    weights: Annotated[
        Path | None, typer.Option(exists=True, help="A file, in place of the hub's.")
    ] = None,
) -> None:
    source = {"file": str(weights)} if weights else None
    stock = timm.create_model(model, pretrained=True, pretrained_cfg_overlay=source).cuda().eval()
    accelerated = voxkern.accelerate(copy.deepcopy(stock))
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    batch = torch.stack([prepare(Image.open(path).convert("RGB")) for path in photographs]).cuda()

    differences = 0
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        with torch.no_grad(), torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            theirs, ours = (network(batch).argmax(1).tolist() for network in (stock, accelerated))
            calls = voxkern.explain(accelerated, batch)
        backends = collections.Counter(call.backend for call in calls)
        print(f"{dtype}, with layers on {dict(backends)}")
        for path, their_class, our_class in zip(photographs, theirs, ours, strict=True):
            print(f"  {path.name}: class {their_class} stock, {our_class} accelerated")
            differences += their_class != our_class
    raise typer.Exit(1 if differences else 0)


if __name__ == "__main__":
    typer.run(main)
