"""The video example, as a user runs it."""

import re
import subprocess
import sys

import pytest
import torch
import video_vae
from vaes import tiny

TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"


@pytest.mark.parametrize("launcher", ["", TORCHRUN], ids=["alone", "torchrun"])
def test_the_default_clip_goes_through_a_vae(launcher, tmp_path):
    options = "--family", "ltx", "--output", tmp_path
    command = sys.executable, *launcher.split(), video_vae.__file__, *options
    printed = subprocess.check_output(command, text=True, timeout=280)
    assert "seeded random weights" in printed
    assert ("2 ranks share" in printed) == bool(launcher)
    errors = [float(error) for error in re.findall(r"fp32: (\S+)", printed)]
    assert len(errors) == 4
    assert all(0 < ours < 1.5 * stock for stock, ours in (errors[:2], errors[2:]))
    assert (tmp_path / "video_vae.mp4").stat().st_size > 0


def run_main(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["video_vae.py", *map(str, arguments)])
    video_vae.main()


def test_own_weights_and_an_own_clip(tmp_path, monkeypatch, capsys):
    tiny("sd", "decode")[0].save_pretrained(tmp_path / "vae")
    ramp = torch.linspace(-1, 1, 64).expand(1, 3, 12, 32, 64)
    video_vae.write_clip(tmp_path / "clip.mp4", ramp)
    read = video_vae.read_clip(tmp_path / "clip.mp4", 99, 32, 32)
    torch.testing.assert_close(read, ramp[:, :, :9], rtol=0, atol=0.05)

    options = "--weights", tmp_path, "--subfolder", "vae", "--height", 32, "--output", tmp_path
    run_main(monkeypatch, tmp_path / "clip.mp4", *options)
    printed = capsys.readouterr().out
    assert "AutoencoderKL on" in printed
    assert "random" not in printed


@pytest.mark.parametrize("fault", ["missing clip", "text clip", "empty weights"])
def test_bad_input_is_named(fault, tmp_path, monkeypatch, capsys):
    (tmp_path / "text.mp4").write_text("no video")
    arguments = {
        "missing clip": [tmp_path / "missing.mp4"],
        "text clip": [tmp_path / "text.mp4"],
        "empty weights": ["--weights", tmp_path],
    }[fault]
    with pytest.raises(SystemExit):
        run_main(monkeypatch, *arguments, "--output", tmp_path)
    assert str(arguments[-1]) in capsys.readouterr().err
