"""nnU-Net, MONAI and diffusers, unedited, under `voxkern run`."""

import json
import sys
from pathlib import Path

import pytest
import torch
from running import RUN, finished, report, run_script
from support import DEVICE

# nnU-Net's own entry point and trainer, with two short epochs. The first run ends between them.
BRIEF_TRAINING = """
import sys
from nnunetv2.run.run_training import run_training_entry
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

stock = nnUNetTrainer.on_epoch_start, nnUNetTrainer.initialize

def initialize(self):
    self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 2, 2, 1
    self.save_every = 1
    stock[1](self)

def on_epoch_start(self):
    if self.current_epoch == 1 and "--c" not in sys.argv:
        sys.exit(7)
    stock[0](self)

if __name__ == "__main__":
    nnUNetTrainer.on_epoch_start, nnUNetTrainer.initialize = on_epoch_start, initialize
    run_training_entry()
"""

# As the manual of commit 9d9e7a3 gave it.
CUSTOM_TRAINER = """
import voxkern
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer


class nnUNetTrainerVoxkern(nnUNetTrainer):
    def initialize(self):
        super().initialize()
        voxkern.accelerate(self.network)

    def _do_i_compile(self):
        return False


import json, os
folder = os.environ["nnUNet_preprocessed"] + "/Dataset001_Brain/"
plans, dataset = (json.load(open(folder + name)) for name in ("nnUNetPlans.json", "dataset.json"))
plans["continue_training"] = False
trainer = nnUNetTrainerVoxkern(plans, "3d_fullres", "all", dataset, torch.device(device))
trainer.initialize()
with voxkern.backend("triton"):
    calls = voxkern.explain(trainer.train_step, next(trainer.get_dataloaders()[0]))
assert {call.backend for call in calls if call.op.startswith("conv")} == {"triton"}, calls
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shrink(plans_file):
    plans = json.loads(plans_file.read_bytes())
    planned = plans["configurations"]["3d_fullres"]
    planned.update(patch_size=[8] * 3, batch_size=2)
    planned["architecture"]["arch_kwargs"].update(
        n_stages=3,
        features_per_stage=[8] * 3,
        kernel_sizes=[[3] * 3] * 3,
        strides=[[1] * 3, [2] * 3, [2] * 3],
        n_conv_per_stage=[1] * 3,
        n_conv_per_stage_decoder=[1] * 2,
    )
    plans_file.write_text(json.dumps(plans))


def test_nnunet_plans_trains_resumes_and_predicts(tmp_path, monkeypatch):
    pytest.importorskip("nnunetv2")
    import nibabel
    from mri_data import load_template
    from nnunet_dataset import write_dataset

    for name in ("raw", "preprocessed", "results"):
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    monkeypatch.setenv("nnUNet_def_n_proc", "1")
    cut = slice(12, 20), slice(20, 28), slice(18, 26)
    write_dataset(Path("raw/Dataset001_Brain"), *(each[cut] for each in load_template(4)))
    plan = "nnUNetv2_plan_and_preprocess -d 1 -c 3d_fullres -np 1 -npfp 1"
    finished(*RUN, *plan.split())
    shrink(Path("preprocessed/Dataset001_Brain/nnUNetPlans.json"))

    expected = ["accelerated PlainConvUNet" + " under torch.compile" * (DEVICE == "cuda") + "."]
    training = BRIEF_TRAINING, "1", "3d_fullres", "all", "-device", DEVICE
    assert report(run_script(*training, status=7)) == expected
    resumed = run_script(*training, "--c")
    assert ("Epoch 0" in resumed.stdout, "Epoch 1" in resumed.stdout) == (False, True)
    assert report(resumed) == expected
    (checkpoint,) = Path("results").rglob("checkpoint_final.pth")
    assert b"voxkern" not in checkpoint.read_bytes()

    options = f"-i raw/Dataset001_Brain/imagesTr -d 1 -c 3d_fullres -f all -device {DEVICE}"
    predict = "nnUNetv2_predict", *options.split(), "-npp", "0", "-nps", "0", "--disable_tta", "-o"
    assert report(finished(*RUN, *predict, "ours")) == ["accelerated PlainConvUNet."]
    finished(*predict, "stock")
    ours, stock = (nibabel.load(f"{name}/brain.nii.gz").get_fdata() for name in ("ours", "stock"))
    assert stock.min() < stock.max()
    assert (ours != stock).sum() <= 3 * (DEVICE == "cuda")  # where it works in fp16

    run_script(CUSTOM_TRAINER, under=[sys.executable], nnUNet_n_proc_DA="0")


def both_ways(source):
    """What the program prints as JSON, with `voxkern run` and without, and the report."""
    ours, stock = run_script(source), run_script(source, under=[sys.executable])
    printed = (torch.tensor(json.loads(done.stdout.splitlines()[-1])) for done in (ours, stock))
    torch.testing.assert_close(*printed, atol=1e-4, rtol=1e-4)
    return report(ours)


def test_a_monai_loop():
    source = """
from monai import data, inferers, losses, networks, transforms

volume = torch.randn(1, 4, 4, 6)
crop = transforms.SpatialCropd(["image", "label"], roi_start=[0] * 3, roi_end=[4] * 3)
steps = transforms.Compose([transforms.EnsureTyped(["image", "label"]), crop])
cases = data.Dataset([{"image": volume * n, "label": (volume > 0).long()} for n in (1, 2)], steps)
net = networks.nets.UNet(3, 1, 2, (4, 8), (2,), num_res_units=1).to(device)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
loss_of = losses.DiceCELoss(to_onehot_y=True, softmax=True)
seen = []
for batch in data.DataLoader(cases, num_workers=1):
    optimizer.zero_grad()
    logits = net(batch["image"].to(device))
    assert type(logits) is data.MetaTensor
    (loss := loss_of(logits, batch["label"].to(device))).backward()
    optimizer.step()
    seen.append(loss.item())
with torch.no_grad():
    scan = data.MetaTensor(volume[None].to(device))
    whole = inferers.sliding_window_inference(scan, 4, 2, net.eval())
print(seen + whole.flatten().tolist())
"""
    assert both_ways(source) == ["accelerated UNet."]


@pytest.mark.parametrize(
    "offloading",
    [
        "model_cpu_offload(device=device)",
        "group_offload(torch.device(device), offload_type='leaf_level')",
        pytest.param("sequential_cpu_offload()", marks=pytest.mark.gpu),  # it fails on a CPU
    ],
    ids=["model", "group", "sequential"],
)
def test_a_diffusers_pipeline_with_offloading(offloading):
    source = f"""
import diffusers
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel

vae = AutoencoderKLWan(base_dim=4, z_dim=16, dim_mult=[1, 1], num_res_blocks=0,
                       temperal_downsample=[True], scale_factor_temporal=2, scale_factor_spatial=2)
transformer = WanTransformer3DModel(num_attention_heads=1, attention_head_dim=12, text_dim=8,
                                    freq_dim=8, ffn_dim=8, num_layers=1)
pipe = WanPipeline(None, None, vae, diffusers.FlowMatchEulerDiscreteScheduler(), transformer)
pipe.enable_{offloading}
video = pipe(prompt_embeds=torch.randn(1, 2, 8).to(device), guidance_scale=1, height=16, width=16,
             num_frames=3, num_inference_steps=1, output_type="pt").frames
print(video.flatten().tolist())
"""
    assert both_ways(source) == ["accelerated AutoencoderKLWan."]
