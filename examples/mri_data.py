"""The MRI demo's files: scans in, labels and pictures out."""

import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy
import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from nibabel.filebasedimages import ImageFileError
from nibabel.processing import resample_from_to, resample_to_output
from nibabel.spatialimages import HeaderDataError
from nilearn import datasets
from torch import Tensor

TISSUES = ("other", "grey matter", "white matter")
MAX_VOXELS = 512**3  # as stored, and at 1 mm

_COLOURS = ListedColormap(["#00000000", "#e69f00", "#56b4e9"])
_MILLIMETRES = {"meter": 1e3, "micron": 1e-3}


@dataclass(frozen=True)
class Scan:
    """A brain as the network wants it: cubic voxels, standard axes, cropped, and scaled."""

    image: Tensor
    box: tuple[slice, ...]  # of the crop, within `resampled`
    resampled: Any
    stored: Any

    def save_labels(self, labels: Tensor, path: Path) -> None:
        """On the voxel grid of the file that the scan came from."""
        whole = numpy.zeros(self.resampled.shape, numpy.uint8)
        whole[self.box] = labels.numpy()
        grid = self.stored.shape[:3], _affine_in_millimetres(self.stored)
        moved = resample_from_to(nibabel.Nifti1Image(whole, self.resampled.affine), grid, order=0)
        result = nibabel.Nifti1Image(moved.dataobj, self.stored.affine)
        result.header.set_xyzt_units(self.stored.header.get_xyzt_units()[0])
        result.to_filename(path)


def load_template(voxel_mm: int) -> tuple[Tensor, Tensor]:
    """The MNI152 brain, and each voxel's most probable tissue."""
    scan = _prepare(datasets.load_mni152_template(resolution=1), voxel_mm)
    grey, white = (
        torch.from_numpy(
            resample_from_to(load(resolution=1), scan.resampled, order=1).get_fdata()[scan.box]
        )
        for load in (datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    )
    return scan.image, torch.stack([1 - grey - white, grey, white]).argmax(0)


def load_scan(path: Path, voxel_mm: int = 1) -> Scan:
    try:
        return _prepare(nibabel.load(path), voxel_mm)
    except (OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError) as error:
        raise ValueError(f"cannot use {path}: {error}") from error


def _prepare(stored: Any, voxel_mm: int) -> Scan:
    if not isinstance(stored, nibabel.Nifti1Pair):
        raise ValueError("it is not a NIfTI file")
    shape, affine = stored.shape, _affine_in_millimetres(stored)
    if len(shape) < 3 or min(shape[:3]) < 2 or math.prod(shape[3:]) > 1:
        raise ValueError(f"it must hold one 3D volume, but has shape {shape}")
    if max(math.prod(shape), math.prod(abs(affine[:3, :3]) @ shape[:3])) > MAX_VOXELS:
        raise ValueError(f"it is over the limit of {MAX_VOXELS:,} voxels, as stored or at 1 mm")

    values = stored.get_fdata(dtype=numpy.float32).reshape(shape[:3])
    values = numpy.nan_to_num(values, posinf=0).clip(min=0)  # some tools mask with NaN
    resampled = resample_to_output(nibabel.Nifti1Image(values, affine), voxel_mm, order=1)
    image = torch.from_numpy(resampled.get_fdata(dtype=numpy.float32))
    brain = image > 0
    if not brain.any():
        raise ValueError("it has no voxel above zero")
    box = tuple(slice(int(at.min()), int(at.max()) + 1) for at in brain.nonzero(as_tuple=True))
    return Scan((image[box] / image[brain].median()).contiguous(), box, resampled, stored)


def _affine_in_millimetres(stored: Any) -> Any:
    scale = _MILLIMETRES.get(stored.header.get_xyzt_units()[0], 1)
    return numpy.diag([scale, scale, scale, 1]) @ stored.affine


def save_slices(image: Tensor, labellings: dict[str, Tensor], path: Path) -> None:
    """One row per direction, and the scan beside each labelling."""
    columns = {"scan": torch.zeros_like(image), **labellings}
    figure = Figure(figsize=(3 * len(columns), 8), layout="constrained")
    for axis, row in enumerate(figure.subplots(3, len(columns))):
        at = int(image.shape[axis] * 0.4)  # off the midline, which is mostly fluid
        for panel, (title, labels) in zip(row, columns.items(), strict=True):
            panel.imshow(image.select(axis, at).T, cmap="gray", origin="lower")
            panel.imshow(
                labels.select(axis, at).T, cmap=_COLOURS, vmin=0, vmax=2, alpha=0.6, origin="lower"
            )
            panel.set_title("" if axis else title)
            panel.set_axis_off()
    figure.supxlabel(f"orange: {TISSUES[1]}, blue: {TISSUES[2]}")
    figure.savefig(path, dpi=110)


def save_losses(histories: dict[str, list[tuple[float, float]]], path: Path) -> None:
    """Each history holds the seconds and the loss of every step."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    panel = figure.subplots()
    for name, history in histories.items():
        panel.semilogy(*zip(*history, strict=True), linewidth=1, label=name)
    panel.set(xlabel="wall time, s", ylabel="training loss", xlim=(0, None))
    panel.legend()
    figure.savefig(path, dpi=110)
