"""The MNI152 brain as a dataset for nnU-Net, to try `voxkern run` on.

python examples/nnunet_dataset.py "$nnUNet_raw/Dataset001_Brain"
"""

import argparse
import json
from pathlib import Path

import nibabel
import numpy
import torch
from mri_data import load_template
from torch import Tensor


def write_dataset(folder: Path, image: Tensor, labels: Tensor) -> None:
    """One training case, so train with the fold `all`."""
    for name, volume in (("imagesTr/brain_0000", image.float()), ("labelsTr/brain", labels.byte())):
        (path := folder / f"{name}.nii.gz").parent.mkdir(parents=True, exist_ok=True)
        nibabel.Nifti1Image(volume.numpy(), numpy.eye(4)).to_filename(path)
    classes = {f"class {label}": label for label in range(1, int(labels.max()) + 1)}
    description = {
        "channel_names": {"0": "T1"},
        "labels": {"background": 0, **classes},
        "numTraining": 1,
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "NibabelIO",
    }
    (folder / "dataset.json").write_text(json.dumps(description, indent=1), "utf-8")


def in_slabs(labels: Tensor, slabs: int) -> Tensor:
    """More classes: each tissue is another class in each of so many slabs."""
    slab = torch.arange(len(labels)) * slabs // len(labels)
    return torch.where(labels > 0, labels + int(labels.max()) * slab[:, None, None], 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_dataset(parser.parse_args().folder, *load_template(1))
