"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import typer
import unets
import vaes
from support import DEVICE, randn
from torch.distributed import HashStore

import voxkern
from voxkern.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


def run(page, **names):
    """A page's examples build on each other. `names` are what it leaves to the reader."""
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)
    return names


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_page_with_examples_has_a_test():
    pages = {page for page in PAGES if blocks(page, "python")}
    tested = "README", "api", "models", "training", "benchmark", "diffusers", "monai"
    tested += ("several-gpus",)
    assert pages == {f"{name}.md" for name in tested}


def test_the_quick_start(capsys):
    assert run("README.md")["y"].shape == (1, 32, 8, 32, 32)
    assert "conv3d" in capsys.readouterr().out


def test_the_api_has_an_example_of_each_name():
    run("api.md")
    assert set(re.findall(r"voxkern\.(\w+)\(", "".join(blocks("api.md", "python")))) == set(
        voxkern.__all__
    )


def test_the_vae_example():
    model, latents = vaes.tiny("wan2.1", "decode")
    model.save_pretrained("tiny/vae")
    latents = latents.bfloat16()
    assert run("models.md", name="tiny", device=DEVICE, latents=latents)["video"].shape[1] == 3


def test_the_example_for_several_gpus():
    vae, latents = vaes.tiny("wan2.1", "decode")
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=HashStore())
    try:
        assert run("several-gpus.md", vae=vae, latents=latents)["video"].shape[1] == 3
    finally:
        torch.distributed.destroy_process_group()


def test_the_training_examples():
    names = run(
        "training.md",
        network=unets.plain(deep_supervision=False),
        device=DEVICE,
        images=randn(2, 1, 4, 4, 6),
        labels=randn(2, 3, 4, 4, 6).argmax(1),
        criterion=torch.nn.CrossEntropyLoss(),
    )
    assert next(names["network"].parameters()).grad is not None


def test_the_one_line_for_diffusers_and_for_monai():
    layers = [torch.nn.Conv2d(1, 1, 3).to(DEVICE) for _ in range(2)]
    run("diffusers.md", pipe=SimpleNamespace(vae=layers[0]))
    run("monai.md", network=layers[1])
    for layer in layers:
        with voxkern.backend("triton"), torch.no_grad():
            assert voxkern.explain(layer, randn(1, 1, 4, 4))[0].backend == "triton"


def test_the_benchmark_examples():
    names = run("benchmark.md", my_extension=torch)
    assert names["conv3d"](*[torch.ones(1, 1, 2, 2, 2)] * 2, None, 1, 0, 1, 1).item() == 8
    assert [layer["count"] for layer in names["layers"]] == [3]


@pytest.mark.parametrize("page", PAGES)
def test_no_figure_starts_a_line(page):
    """Markdown would take the whole line for HTML."""
    assert not re.search(r"^[-\s]*<!-- figure", PAGES[page].read_text("utf-8"), re.M)


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_links(page):
    text, commands = PAGES[page].read_text("utf-8"), typer.main.get_command(app).commands
    lines = "".join(blocks(page, "sh")).splitlines() + re.findall(
        r"^`(voxkern [^`]*)`(?:$|, with)", text, re.M
    )
    for program, *words in (shlex.split(line, comments=True) for line in lines):
        if program == "voxkern":
            commands[words[0]].make_context(words[0], words[1:])
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
