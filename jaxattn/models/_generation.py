"""Warns of a checkpoint's generation settings, which transformers applies and we do not."""

import json
import warnings

from jaxattn.models._settings import Settings

_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # transformers' defaults.
_NONE = "jaxattn has no equivalent yet."
_PROCESSOR = "Write it as one of Sampling(logit_processors=)."
# For each, the value that means "off", and what we have.
_ALWAYS = {
    "repetition_penalty": (1, "Pass Sampling(repetition_penalty=), or --repetition-penalty."),
    "encoder_repetition_penalty": (1, _NONE),
    "no_repeat_ngram_size": (0, _PROCESSOR),
    "encoder_no_repeat_ngram_size": (0, _NONE),
    "num_beams": (1, "The nearest is Sampling(n=), or -n."),
    "penalty_alpha": (0, _NONE),
    "guidance_scale": (1, _NONE),
    "min_length": (0, _PROCESSOR),
    "min_new_tokens": (0, _PROCESSOR),
    "stop_strings": ([], "Pass Sampling(stop_strings=), or --stop."),
    "bad_words_ids": ([], _PROCESSOR),
    "suppress_tokens": ([], _PROCESSOR),
    "begin_suppress_tokens": ([], _PROCESSOR),
    "sequence_bias": ([], _PROCESSOR),
    "forced_bos_token_id": (None, _PROCESSOR),
    "forced_eos_token_id": (None, _PROCESSOR),
    "exponential_decay_length_penalty": (None, _PROCESSOR),
    "watermarking_config": (None, _NONE),
}
_TOP_P = "The nearest is Sampling(top_p=), or --top-p."
_WHEN_SAMPLING = {
    "min_p": (0, "Pass Sampling(min_p=), or --min-p."),
    "top_h": (None, _TOP_P),
    "typical_p": (1, _TOP_P),
    "epsilon_cutoff": (0, _TOP_P),
    "eta_cutoff": (0, _TOP_P),
}


def warn_of_unapplied(settings: Settings) -> None:
    unapplied = dict(_ALWAYS)
    if settings.get("do_sample"):
        values = {key: settings.values.get(key, usual) for key, usual in _SAMPLING.items()}
        values = {key: value for key, value in values.items() if value}
        keywords = ", ".join(f"{key}={value}" for key, value in values.items())
        flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in values.items())
        unapplied["do_sample"] = False, f"To sample so, pass Sampling({keywords}), or {flags}."
        unapplied |= _WHEN_SAMPLING
    for key, (off, ours) in unapplied.items():
        if settings.get(key, off) != off:
            value = json.dumps(settings.get(key))[:80]
            warnings.warn(
                f"{settings.file} has {key}={value}, which is not applied. {ours}", stacklevel=3
            )
