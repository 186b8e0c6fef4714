"""The verdict on each model class of an architecture."""

import collections
import functools
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

import vkattn
from tools.transformers_sweep import tiny
from tools.transformers_sweep.inputs import Inputs, guesses
from tools.transformers_sweep.steps import forward, steps
from vkattn.integrations.transformers import register

IMPLEMENTATION = "vkattn_counted"
TOLERANCE = 1e-3  # of the largest output

_GENERATING = {
    "causal LM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "image and text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_BASE = modeling_auto.MODEL_MAPPING_NAMES
_seen = collections.Counter()  # calls of our attention


class Subject(NamedTuple):
    kind: str
    name: str  # of a class in `transformers`

    @property
    def generates(self) -> bool:
        return self.kind in _GENERATING


def model_types() -> list[str]:
    return sorted({name for table in (_BASE, *_GENERATING.values()) for name in table})


def compare(model_type: str) -> list[dict[str, Any]]:
    """A row for each class of the architecture, and for each vision or audio tower inside one."""
    _register()
    rows, towers = [], {}
    with torch.no_grad():
        for subject in _subjects(model_type):
            row = {"type": model_type, "class": subject.name, "kind": subject.kind}
            try:
                kind = getattr(transformers, subject.name)
                own_type = kind.config_class.model_type
            except Exception as error:
                rows.append(row | {"verdict": "not built", "why": _brief(error)})
                continue
            if own_type != model_type and subject in _subjects(own_type):
                continue  # the text part of a larger model, which is a type of its own
            own_type = own_type if own_type in transformers.CONFIG_MAPPING else model_type
            configs = list(tiny.configs(own_type, **({"is_decoder": True} if subject.kind == "causal LM" else {})))
            rows.append(row | _compare_class(kind, configs, subject.generates))
            towers |= _towers(kind, configs[0])
        for kind, config in towers.items():
            row = {"type": model_type, "class": kind.__name__, "kind": "tower"}
            rows.append(row | _compare_class(kind, [config], generates=False))
    return rows


def _subjects(model_type: str) -> Iterator[Subject]:
    found = {table[model_type]: kind for kind, table in _GENERATING.items() if model_type in table}
    yield from (Subject(kind, name) for name, kind in found.items())
    # A generating class runs its base model too, unless that is an encoder which it turns into a decoder.
    encodes = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and "encoder-decoder" not in found.values()
    if model_type in _BASE and (not found or encodes):
        names = _BASE[model_type]
        yield Subject("encoder or other", names if isinstance(names, str) else names[0])


def _towers(kind: type[PreTrainedModel], config: PreTrainedConfig | Exception) -> dict[type, PreTrainedConfig]:
    """Those that are no architecture of their own."""
    parts = [getattr(config, name, None) for name in ("vision_config", "audio_config")]
    wanted = {type(part) for part in parts if isinstance(part, PreTrainedConfig) and part.model_type not in _BASE}
    if not wanted:
        return {}
    try:
        with torch.device("meta"):
            modules = list(tiny.build(kind, config, "eager").modules())
    except Exception:
        return {}
    towers = {}
    for module in modules:
        if isinstance(module, PreTrainedModel) and type(module.config) in wanted:
            wanted.remove(type(module.config))
            towers[type(module)] = module.config
    return towers


def _compare_class(kind: type, configs: list[PreTrainedConfig | Exception], generates: bool) -> dict[str, Any]:
    try:
        config, eager, inputs = _working_reference(kind, configs, generates)
    except Exception as error:
        return {"verdict": "not built", "why": _brief(error)}
    try:
        ours = tiny.build(kind, config, IMPLEMENTATION)
    except Exception as error:
        return _row({"load": _failure(error)}, calls=0)
    ours.load_state_dict(eager.state_dict())
    results = {}
    _seen.clear()
    reference = functools.cache(lambda run: run(eager))
    for name, run_eager, run_ours in steps(eager, inputs, generates):
        try:
            want = _usable(reference(run_eager))
        except Exception as error:
            results[name] = f"no reference: {_brief(error)}"
            continue
        try:
            got = run_ours(ours)
        except Exception as error:
            results[name] = _failure(error)
            continue
        distance = _distance(got, want)
        results[name] = "matches" if distance <= TOLERANCE else f"wrong: by {distance:.2g}"
    return _row(results, _seen["calls"]) | {"inputs": list(inputs)}


def _working_reference(
    kind: type, configs: list[PreTrainedConfig | Exception], generates: bool
) -> tuple[PreTrainedConfig, PreTrainedModel, Inputs]:
    """The first config and inputs that `eager` runs. If there are none, this raises the first error."""
    errors = []
    for config in configs:
        try:
            if isinstance(config, Exception):
                raise config
            tiny.check_size(kind, config)
            eager = tiny.randomize(tiny.build(kind, config, "eager"))
            for inputs in guesses(eager, generates):
                try:
                    _usable(forward(eager, inputs))
                    return config, eager, inputs
                except Exception as error:
                    errors.append(error)
                    traceback.clear_frames(error.__traceback__)
        except Exception as error:
            errors.append(error)
    raise errors[0] if errors else NotImplementedError("its inputs are of no known kind")


def _row(results: dict[str, str], calls: int) -> dict[str, Any]:
    outcomes = {name: result.partition(":")[0] for name, result in results.items()}
    refused = [name for name, outcome in outcomes.items() if outcome == "refused"]
    if failed := [each for each in ("wrong", "crashed") if each in outcomes.values()]:
        verdict = failed[0]
    elif not all(name.startswith("DeviceCache") for name in refused):
        verdict = "refused"
    elif not calls:
        verdict = "never calls"
    else:
        verdict = "no DeviceCache" if refused else "matches"
    return {"verdict": verdict, "calls": calls, "steps": results}


def _usable(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    if not outputs or any(out.isnan().any() for out in outputs):
        raise ArithmeticError("eager gives NaN, or no floats")
    return outputs


def _distance(got: list[torch.Tensor], want: list[torch.Tensor]) -> float:
    if [each.shape for each in got] != [each.shape for each in want]:
        return torch.inf
    distances = [0.0]
    for ours, theirs in zip(got, want, strict=True):
        ordinary = theirs.abs() < 1e8  # a model may hide a logit under a huge number, which would set the scale
        if not torch.allclose(ours[~ordinary], theirs[~ordinary], rtol=TOLERANCE) or ours.isnan().any():
            return torch.inf
        if ordinary.any():
            distances.append(float((ours - theirs)[ordinary].abs().max() / theirs[ordinary].abs().max().clamp(1e-30)))
    return max(distances)


def _failure(error: Exception) -> str:
    """A refusal is vkattn's, or a `raise` of Transformers' that names the implementation or the cache."""
    where = traceback.extract_tb(error.__traceback__)[-1]
    deliberate = isinstance(error, ValueError | NotImplementedError) and (where.line or "").startswith("raise")
    names_cause = re.search(
        rf"{IMPLEMENTATION}|attn_implementation|DeviceCache|\['(cache|past_key_values)'\]", str(error)
    )
    refused = isinstance(error, vkattn.VkattnError) or (deliberate and names_cause)
    return f"{'refused' if refused else 'crashed'}: {_brief(error)}"


def _brief(error: Exception) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:160]
    return f"{type(error).__name__}: {text} ({Path(where.filename).name}:{where.lineno})"


@functools.cache
def _register() -> None:
    register(IMPLEMENTATION)
    attend = AttentionInterface()[IMPLEMENTATION]

    def counted(*arguments: Any, **keywords: Any) -> Any:
        _seen.update(calls=1)
        return attend(*arguments, **keywords)

    AttentionInterface.register(IMPLEMENTATION, counted)
