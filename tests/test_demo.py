"""The MRI demo, and its reading of users' scans."""

import re
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy
import pytest
import torch
from mri_data import load_scan
from nilearn import datasets
from support import has_cuda, has_hopper

DEMO = Path(__file__).parents[1] / "examples/segment_mri.py"
VALUES = numpy.pad(numpy.random.default_rng(0).integers(1, 99, (5, 6, 7)), 2).astype("float32")


def save(path, values=VALUES, affine=None, unit="mm"):
    image = nibabel.Nifti1Image(values, numpy.eye(4) if affine is None else affine)
    image.header.set_xyzt_units(unit)
    image.to_filename(path)
    return path


def test_the_demo_with_a_users_scan(tmp_path):
    scan = datasets.load_mni152_template(resolution=2).slicer[::-1, 60:, :]
    scan.to_filename(tmp_path / "own scan.nii.gz")
    command = [sys.executable, DEMO, tmp_path / "own scan.nii.gz", "--output", tmp_path]
    gpu = torch.cuda.is_available()
    text = subprocess.check_output(command, text=True)
    scores = [float(score) for score in re.findall(r"matter (\d\.\d+)", text)]
    agreements = [float(share) for share in re.findall(r"([\d.]+)% of", text)]
    assert len(scores) == (6 if gpu else 4)
    assert min(scores) > (0.9 if gpu else 0.85)
    assert min(agreements) >= 99.9
    assert ("halo_conv" if has_hopper() else "mma_conv" if has_cuda() else "implicit_gemm") in text
    assert "skull-stripped T1" in text
    for picture in ("slices.png", "loss.png"):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")
    labels = nibabel.load(tmp_path / "scan_labels.nii.gz")
    assert labels.shape == scan.shape
    brightness = [scan.get_fdata()[labels.get_fdata() == label].mean() for label in range(3)]
    assert brightness == sorted(brightness)  # as in any T1 scan


AS_SAVED = {
    "integers": {"values": (VALUES * 8).astype("int16")},
    "a unit fourth axis": {"values": VALUES[..., None]},
    "masked with NaN": {"values": numpy.where(VALUES > 0, VALUES, numpy.nan)},
    "flipped": {"values": VALUES[::-1, ::-1], "affine": numpy.diag([-1, -1, 1, 1])},
    "sagittal": {"values": VALUES.transpose(1, 2, 0), "affine": numpy.eye(4)[:, [1, 2, 0, 3]]},
    "in microns": {"affine": numpy.diag([1e3, 1e3, 1e3, 1]), "unit": "micron"},
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_scan_reads_the_same_however_it_was_saved(name, tmp_path):
    clean = load_scan(save(tmp_path / "clean.nii"))
    scan = load_scan(save(tmp_path / "saved.nii.gz", **AS_SAVED[name]))
    torch.testing.assert_close(scan.image, clean.image)

    scan.save_labels((scan.image > 1).long(), tmp_path / "labels.nii.gz")
    labels, values = nibabel.load(tmp_path / "labels.nii.gz"), scan.stored.get_fdata().squeeze()
    assert numpy.array_equal(labels.affine, scan.stored.affine)
    assert numpy.array_equal(labels.get_fdata() == 1, values > numpy.median(values[values > 0]))


def truncated(path):
    path.write_bytes(save(path).read_bytes()[:-200])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("not a scan"), "not a gzip file"),
        (truncated, "ended before|file type"),
        (lambda path: save(path, numpy.ones((4, 4, 4, 2), "float32")), "one 3D volume"),
        (lambda path: save(path, VALUES * 0), "no voxel above zero"),
        (lambda path: save(path, affine=numpy.diag([99, 99, 99, 1])), "over the limit"),
    ],
)
def test_a_bad_scan_is_refused_with_its_cause(make, cause, tmp_path):
    make(tmp_path / "bad.nii.gz")
    with pytest.raises(ValueError, match=rf"bad\.nii\.gz.*({cause})"):
        load_scan(tmp_path / "bad.nii.gz")
