"""The manual's examples run, its links lead somewhere, and it covers the public names."""

import ast
import functools
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from command_line import toolchain_or_skip
from language_models import available
from tiny_models import tokenizer_or_skip, write_speaker

import vkattn
from vkattn import kernels

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
SIGNATURES = {
    "api": ("Device",),
    "attention": ("attention", "attention_varlen", "merge_states"),
    "cache": ("KVCache",),
    "layers": ("rms_norm", "layer_norm", "rope", "embedding", "sample"),
    "linear": ("linear",),
    "tensors": ("to_device", "empty", "concatenate"),
}
OPTIONAL_PACKAGES = ("gguf", "onnx", "torch", "transformers")


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", read(page))


def prose_and_signatures(page):
    return FENCE.sub(lambda block: "" if block[1] == "python" else block[0], read(page))


def examples():
    """A block that starts with an import begins an example, and any other continues the one before it."""
    for page in PAGES:
        text, sources = read(page), {}
        for block in FENCE.finditer(text):
            if block[1] == "python":
                line = text.count("\n", 0, block.start(2))
                if not sources or block[2].startswith(("import ", "from ")):
                    name, source = f"{page.name}:{line}", ""
                # Blank lines stand for the prose, so that a traceback gives the page's own line numbers.
                sources[name] = source = source + "\n" * (line - source.count("\n")) + block[2]
        yield from (pytest.param(page, source, id=name) for name, source in sources.items())


def write_gguf(path):
    gguf = pytest.importorskip("gguf")
    blocks = np.load(ROOT / "tests/data/smollm2_weights.npz")["Q5_K"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("blk.0.attn_q.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q5_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def stand_in_for_torchrun(monkeypatch):
    import torch.distributed as distributed

    alone = functools.partial(distributed.init_process_group, store=distributed.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(distributed, "init_process_group", alone)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize(("page", "source"), list(examples()))
def test_the_example_runs(page, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for package in OPTIONAL_PACKAGES:
        if re.search(rf"^(import|from) {package}\b", source, re.M):
            pytest.importorskip(package)
    for model in re.findall(r'^name = "([\w.-]+/[\w.-]+)"', source, re.M):
        available(model)
    if "from_glsl" in source:
        toolchain_or_skip()
    if "vkattn.models" in source:
        tokenizer_or_skip()
        write_speaker("model.gguf", "Nile")
    elif '"model.gguf"' in source:
        write_gguf("model.gguf")
    if "init_process_group" in source:
        stand_in_for_torchrun(monkeypatch)
    exec(compile(source, page, "exec"), {"__name__": "__main__"})


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in read("README.md")] == []


def test_the_architecture_names_real_files():
    names = re.findall(
        r"`([\w/]+\.(?:py|comp|glsl))`", prose("docs/architecture.md").split("## Adding an operation")[0]
    )
    present = [path for folder in ("vkattn", "shaders", "tests") for path in (ROOT / folder).rglob("*.*")]
    assert names and [name for name in names if not any(path.match(name) for path in present)] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "architecture.md"], ids=lambda page: page.name)
def test_the_paths_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:examples|shaders|tests|tools|vkattn)/[\w./]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_api_page_has_every_public_name():
    assert [name for name in vkattn.__all__ if f"`{name}`" not in read("docs/api.md")] == []


def test_the_kernels_page_has_every_kernel():
    """It gives siblings as a stem and their suffixes."""
    stems = {re.sub(r"_pack\w+$|_b8$", "", name) for name in kernels.__all__}
    assert [stem for stem in stems if f"`{stem}" not in read("docs/kernels.md")] == []


@pytest.mark.parametrize(("topic", "name"), [(topic, name) for topic, names in SIGNATURES.items() for name in names])
def test_the_manual_has_the_real_signature(topic, name):
    page = f"docs/{topic}.md"
    written = re.search(rf"[`\n]{name}(\(.+?\))(`|\n```|\n\w)", prose_and_signatures(page), re.S)[1]
    signature = inspect.signature(getattr(vkattn, name))
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    got, want = (ast.unparse(ast.parse(f"def f{text}: ...")) for text in (written, inspect.Signature(bare)))
    assert got == want
