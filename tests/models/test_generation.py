"""Prompts in chunks, steps as replays, and sequences that run together."""

import gc
import threading

import numpy as np
import pytest
from tiny_models import CONTEXT, HEAD_DIM, KV_HEADS, VOCABULARY, random_ids, random_tensors, write_model

import vkattn

DRAWN = dict(temperature=0.9, top_k=50, top_p=0.95)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.gguf"
    write_model(path, formats={"blk": "Q8_0"})
    return vkattn.models.load(path)


def sequences(steps):
    return [[id for id in column if id is not None] for column in zip(*steps, strict=True)]


def assert_greedy(model, prompt, new):
    """Each is the likeliest after those before it, but for rounding."""
    logits = model.logits(prompt + new[:-1])[len(prompt) - 1 :]
    assert (logits[np.arange(len(new)), new] > logits.max(axis=1) - 0.01).all()


def test_greedy_tokens_are_the_likeliest(model):
    prompt = random_ids(9)
    new = list(model.tokens(prompt, 6))
    assert len(new) == 6 and len(set(new)) > 2
    assert_greedy(model, prompt, new)


@pytest.mark.once
def test_long_prompts_go_in_chunks(tmp_path):
    """Sixteen sequences leave a chunk 128 tokens of each. They end in different chunks, and at a chunk's edge."""
    write_model(tmp_path / "model.gguf", tensors=random_tensors(layers=2))
    model = vkattn.models.load(tmp_path / "model.gguf", context=300)
    prompts, told = [random_ids(length, length) for length in (270, 128, 129, 1, *range(2, 14))], []
    together = sequences(model.tokens(prompts, 3, progress=lambda *both: told.append(both)))
    assert told == [(128, 270), (256, 270), (270, 270)]
    for prompt, new in zip(prompts[:4], together, strict=False):
        assert_greedy(model, prompt, new)


@pytest.mark.once
@pytest.mark.parametrize("options", [{}, DRAWN | {"seed": 7}], ids=["greedy", "drawn"])
def test_sequences_run_together_as_if_alone(model, options):
    """One fills the context early, and one meets a stop."""
    prompts = [random_ids(3, 1), random_ids(CONTEXT - 2, 2), random_ids(20, 3)]
    stop = [list(model.tokens(prompts[2], 5, **options))[-1]]
    alone = [list(model.tokens(prompt, 9, stop=stop, **options)) for prompt in prompts]
    assert [len(new) for new in alone] == [9, 3, 4]
    assert sequences(model.tokens(prompts, 9, stop=stop, **options)) == alone


@pytest.mark.once
def test_seeds(model):
    prompt = random_ids(4)
    first, second = (list(model.tokens(prompt, 12, **DRAWN, seed=seed)) for seed in (1, 2**32 - 1))
    assert first != second
    assert sequences(model.tokens([prompt] * 2, 12, **DRAWN, seed=[2**32 - 1, 1])) == [second, first]
    unseeded = sequences(model.tokens([prompt] * 2, 12, **DRAWN))
    assert unseeded[0] != unseeded[1]


@pytest.mark.once
def test_each_step_draws_anew(model):
    """At this temperature all tokens are as likely, so a draw that was repeated would repeat its token."""
    assert len(set(model.tokens([5], 20, temperature=1e6, seed=0))) > 15


@pytest.mark.once
def test_a_sequence_ends_with_the_context(model):
    assert len(list(model.tokens(random_ids(CONTEXT - 4), None))) == 5
    assert len(list(model.tokens(random_ids(CONTEXT), 10))) == 1
    assert list(model.tokens([5], 0)) == []


@pytest.mark.once
def test_a_padded_chunk_may_reach_past_the_context(tmp_path):
    """The first is padded to 64 tokens, and the second to 16 with room for two."""
    write_model(tmp_path / "model.gguf")
    model, prompt = vkattn.models.load(tmp_path / "model.gguf", context=50), random_ids(48)
    first = list(model.tokens(prompt, 1))
    second = list(model.tokens([*prompt, 5, 6], 1, reuse=True))
    assert_greedy(model, prompt, first)
    assert_greedy(model, [*prompt, 5, 6], second)


@pytest.mark.once
def test_a_token_is_one_replay_and_one_read(model, vulkan_only):
    list(model.tokens([5], 3))
    ids = model.tokens([5], 30)
    next(ids), next(ids)
    before = model.device.statistics()
    for _ in range(10):
        next(ids)
    after = model.device.statistics()
    assert after.submissions - before.submissions == 2 * 10
    for unchanged in ("bytes_uploaded", "bytes_in_use", "pipelines_compiled"):
        assert getattr(after, unchanged) == getattr(before, unchanged)


@pytest.mark.once
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_a_layer_is_six_or_seven_dispatches(tmp_path, architecture):
    def dispatches_of_a_step(layers):
        write_model(tmp_path / f"{layers}.gguf", architecture, random_tensors(architecture, layers))
        model = vkattn.models.load(tmp_path / f"{layers}.gguf")
        ids = model.tokens([5], 2)
        next(ids)
        with model.device.profile() as profile:
            next(ids)
        return len(profile.records)

    assert dispatches_of_a_step(2) - dispatches_of_a_step(1) in (6, 7)  # attention may merge its splits


@pytest.mark.once
def test_the_graphs_that_are_kept_are_few(model):
    def memory_after(temperatures):
        for temperature in temperatures:
            list(model.tokens([5], 2, temperature))
        model.device.synchronize()
        return model.device.statistics().bytes_in_use

    assert memory_after(np.linspace(1, 2, 6)) >= memory_after(np.linspace(3, 4, 6))


@pytest.mark.once
def test_memory_goes_with_the_last_batch_and_with_the_model(tmp_path, make_device):
    """At once, with no help from the garbage collector. The device itself keeps what the first run made it set up."""

    def memory_after(sequences):
        list(model.tokens([[5]] * sequences, 2))
        return device.statistics().bytes_in_use

    write_model(tmp_path / "model.gguf")
    device = make_device()
    model = vkattn.models.load(tmp_path / "model.gguf", context=4096, device=device)
    one_cache = 4096 * 2 * 2 * KV_HEADS * HEAD_DIM * 2
    gc.disable()
    try:
        alone = memory_after(1)
        assert memory_after(3) - alone == pytest.approx(2 * one_cache, rel=0.2)
        model = None
        assert device.statistics().bytes_in_use < one_cache / 4
    finally:
        gc.enable()


@pytest.mark.once
def test_reuse_reads_only_what_is_new(model):
    def read_and_new(prompt, **options):
        told = []
        new = list(model.tokens(prompt, 4, progress=lambda done, total: told.append(total), **options))
        return told[-1], new

    prompt = random_ids(10)
    longer = prompt + read_and_new(prompt)[1] + random_ids(3, 1)
    read, new = read_and_new(longer, reuse=True)
    assert read == 4  # the last token that was drawn, and the three
    assert read_and_new(longer, reuse=True) == (1, new)
    assert read_and_new(longer) == (17, new)
    assert read_and_new(longer[:5] + [4, 4], reuse=True)[0] == 2
    model.logits([7, 8])
    assert read_and_new(longer, reuse=True) == (17, new)


@pytest.mark.once
def test_a_call_from_progress_leaves_nothing_to_reuse(model):
    prompt = random_ids(9)
    with pytest.raises(vkattn.InvalidArgumentError, match="a later call has taken"):
        next(model.tokens(prompt, 1, progress=lambda *_: next(model.tokens(random_ids(12, 1), 1))))
    assert_greedy(model, prompt, list(model.tokens(prompt, 4, reuse=True)))


@pytest.mark.once
def test_a_later_call_ends_an_open_stream(model):
    wanted = list(model.tokens([6], 4))
    ids = model.tokens([5], 10)
    next(ids), next(ids)
    assert list(model.tokens(np.array([6]), 4)) == wanted
    with pytest.raises(vkattn.InvalidArgumentError, match="a later call has taken"):
        next(ids)


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(prompt=[5] * (CONTEXT + 1)), "has 65 tokens, past the context of 64"),
        (dict(prompt=[[5], []]), r"prompt\[1\] is empty"),
        (dict(prompt=[]), "prompt is empty"),
        (dict(prompt=[VOCABULARY]), "an id of prompt is 264"),
        (dict(prompt=[1.5]), "an id of prompt is 1.5"),
        (dict(prompt=None), "prompt is NoneType"),
        (dict(prompt=[[5], [6]], reuse=True), "reuse is for one prompt"),
        (dict(max_tokens=-1), "max_tokens is -1"),
        (dict(temperature=-1), "temperature is -1"),
        (dict(top_k=0), "top_k is 0"),
        (dict(top_p=1.5), "top_p is 1.5"),
        (dict(seed=[1, 2]), "one for each of 1 prompts"),
        (dict(seed=-1), "seed is -1"),
        (dict(stop=3), "stop is 3"),
    ],
)
def test_bad_arguments_raise_at_the_call(model, arguments, message):
    with pytest.raises(vkattn.InvalidArgumentError, match=message):
        model.tokens(**{"prompt": [5]} | arguments)


@pytest.mark.once
def test_a_first_call_compiles_its_pipelines_together(vulkan_only, make_device, monkeypatch, tmp_path):
    """With empty caches. One at a time, they would take longer than the load. Only the probe has to come first."""
    monkeypatch.setenv("VKATTN_CACHE_DIR", str(tmp_path))
    write_model(tmp_path / "model.gguf", formats={"blk": "Q8_0"})
    model = vkattn.models.load(tmp_path / "model.gguf", device=make_device())
    pipelines, alone, together = model.device.dispatcher._pipelines, [], []
    compile_one = pipelines._compile

    def watched(kernel, *rest):
        (together if threading.current_thread() is not caller else alone).append(kernel.module.name)
        return compile_one(kernel, *rest)

    caller = threading.current_thread()
    monkeypatch.setattr(pipelines, "_compile", watched)
    assert len(list(model.tokens(random_ids(20), 3, **DRAWN))) == 3
    assert len(together) > 10
    assert {name.split(".")[0] for name in alone} <= {"matrix_order", "linear_repack", "copy"}
    assert not model.device.taints.standing  # one that the rehearsal left would have every replay follow it


@pytest.mark.once
def test_a_large_file_compiles_a_first_call_during_its_upload(vulkan_only, make_device, monkeypatch, tmp_path):
    write_model(tmp_path / "model.gguf", formats={"blk": "Q8_0"})
    monkeypatch.setattr(vkattn.models.model, "_SLOW_UPLOAD_BYTES", 0)
    prompt, told = random_ids(20), []
    model = vkattn.models.load(tmp_path / "model.gguf", device=make_device(), progress=lambda *both: told.append(both))
    compiled = model.device.statistics().pipelines_compiled
    assert told == sorted(told) and told[-1][0] == told[-1][1] and not model.device.taints.standing
    new = list(model.tokens(prompt, 3))
    assert model.device.statistics().pipelines_compiled == compiled
    assert_greedy(model, prompt, new)


@pytest.mark.once
@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
def test_a_load_that_is_cut_short_leaves_no_memory_and_no_thread(
    vulkan_only, make_device, monkeypatch, tmp_path, fault
):
    write_model(tmp_path / "model.gguf", formats={"blk": "Q8_0"})
    monkeypatch.setattr(vkattn.models.model, "_SLOW_UPLOAD_BYTES", 0)
    device, in_use = make_device(), []

    def cut_short(done, total):
        if 2 * done > total:
            raise fault

    for _ in range(2):  # the first leaves the device's own constants
        with pytest.raises(fault):
            vkattn.models.load(tmp_path / "model.gguf", device=device, progress=cut_short)
        in_use.append(device.statistics().bytes_in_use)
    assert in_use[0] == in_use[1] < (tmp_path / "model.gguf").stat().st_size / 4
    assert not any(thread.name.startswith("vkattn-compile") for thread in threading.enumerate())


@pytest.mark.once
def test_precompiling_a_few_layers_serves_all_and_changes_no_token(vulkan_only, make_device, monkeypatch, tmp_path):
    """Two layers in three have a window, so the few stand at other places than their own."""
    metadata = {"{}.attention.sliding_window": 8, "{}.attention.sliding_window_pattern": 3}
    write_model(tmp_path / "model.gguf", "gemma3", random_tensors("gemma3", layers=5), metadata)
    monkeypatch.setattr(vkattn.models.model, "_SLOW_UPLOAD_BYTES", 0)
    model, prompt = vkattn.models.load(tmp_path / "model.gguf", device=make_device()), random_ids(20)
    compiled = model.device.statistics().pipelines_compiled
    new = list(model.tokens(prompt, 4))
    assert model.device.statistics().pipelines_compiled == compiled
    assert_greedy(model, prompt, new)


@pytest.mark.once
@pytest.mark.parametrize("reach", [384, 385])
def test_a_call_sees_all_keys_on_either_side_of_the_graph_for_few(tmp_path, monkeypatch, reach):
    write_model(tmp_path / "model.gguf", tensors=random_tensors(layers=1))
    model, windows, attend = vkattn.models.load(tmp_path / "model.gguf", context=512), [], vkattn.KVCache.attend
    monkeypatch.setattr(vkattn.KVCache, "attend", lambda *a, **k: windows.append(k["window"]) or attend(*a, **k))
    prompt = random_ids(reach - 2)
    new = list(model.tokens(prompt, 3))
    assert windows[-1] == ((reach - 1, 0) if reach <= 384 else None)
    assert_greedy(model, prompt, new)


@pytest.mark.once
def test_a_thread_loads_and_generates_after_the_main_one_has_ended(run_python, tmp_path):
    write_model(tmp_path / "model.gguf")
    expected = list(vkattn.models.load(tmp_path / "model.gguf").tokens([5, 6], 2))
    source = f"""
        import threading, vkattn.models

        def serve():
            threading.main_thread().join()
            print(list(vkattn.models.load({str(tmp_path / "model.gguf")!r}).tokens([5, 6], 2)))

        threading.Thread(target=serve).start()
    """
    assert run_python(source).strip() == str(expected)
