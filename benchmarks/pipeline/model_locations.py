"""Points a stored run's settings at the new locations of its models, and verifies that they are the same models."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from bmi_plugin import BmiError, Corpus
from bmi_plugin.benchmarks.pipeline.plan import Plan
from bmi_plugin.benchmarks.settings import UpdateSettings
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.modeling.hub import hash_model_files
from bmi_plugin.option_syntax import format_call, parse_call
from bmi_plugin.sources.generated import Generated
from bmi_plugin.storage.hashing import hash_values

MODEL_SETTINGS = ("encoder", "index_encoder", "generator")


def hash_models(plan: Plan, corpus: Corpus, is_training: bool) -> dict[str, str]:
    """Hash the files of the models that a job has used, by the `update` setting that relocates each."""
    is_used = {
        "encoder": is_training,
        "index_encoder": bool(corpus.used_index_encoder),
        "generator": bool(plan.get_active_components(is_training)["queries"]),
    }
    return {name: model_hash for name in MODEL_SETTINGS if is_used[name] and (model_hash := _hash_model(plan, name))}


def relocate_models(plan: Plan, settings: UpdateSettings, stored_hashes: Mapping[str, str]) -> Plan:
    """Return `plan` with the model locations in `settings`. Options such as an encoder's prefix are kept.

    Raises `BmiError` if a model is missing, or if a relocated model does not match `stored_hashes`.
    """
    if settings.index_encoder is not None:
        if not plan.uses_index_encoder:
            raise BmiError("--index-encoder is set, but this run has no index encoder.")
        index_encoder = _replace_location(plan.settings.index_encoder, settings.index_encoder)
        plan = replace(plan, settings=plan.settings.model_copy(update={"index_encoder": index_encoder}))
    if settings.encoder is not None:
        options = plan.retriever.model_dump()
        if (key := next((key for key in ("encoder", "model") if key in options), None)) is None:
            raise BmiError(f"--encoder is set, but the retriever {plan.retriever} has no encoder.")
        encoder = _replace_location(options[key] or "", settings.encoder)
        plan = replace(plan, retriever=plan.retriever.model_copy(update={key: encoder}))
    if settings.generator is not None:
        if len(generators := _list_generators(plan)) != 1:
            raise BmiError(f"--generator needs a run with one query generator, but this one has {len(generators)}.")
        # The default prompt depends on the model's name.
        relocated = generators[0].model_copy(update={"model": settings.generator, "prompt": generators[0].instruction})
        plan = replace(plan, sources=[relocated if source is generators[0] else source for source in plan.sources])
    for name, stored_hash in stored_hashes.items():
        flag, location = f"--{name.replace('_', '-')}", getattr(settings, name, None)
        try:
            model_hash = _hash_model(plan, name)
        except BmiError as error:
            hint = "" if location else f" If it has moved, specify its location with {flag}."
            raise BmiError(f"{error}{hint}") from None
        if location is not None and model_hash != stored_hash:
            raise BmiError(f"{flag} {location} is not the model that the run used: its files differ.")
    return plan


def _replace_location(stored: str, location: str) -> str:
    options = parse_call(stored)[1] if stored.endswith(")") and "=" in stored and not Path(stored).is_dir() else {}
    return format_call(location, options)


def _list_generators(plan: Plan) -> list[Generated]:
    return [source for source in plan.sources if isinstance(source, Generated) and source.file is None]


def _hash_model(plan: Plan, name: str) -> str | None:
    if name == "index_encoder":
        directories = [Path(EncoderSpec.resolve(plan.settings.index_encoder).model)]
    else:
        components = [plan.retriever] if name == "encoder" else _list_generators(plan)
        directories = [directory for component in components for directory in component.models()]
    return hash_values(map(hash_model_files, directories)) if directories else None
