"""Warns of a checkpoint's generation settings, which transformers applies and we do not."""

import json
import warnings

from jaxattn.models._settings import Settings

_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # transformers' defaults.
_NONE = "jaxattn has no equivalent yet."
_STOP = "The nearest is Sampling(stop_tokens=)."
# For each, the value that means "off", and what we have.
_ALWAYS = {
    "repetition_penalty": (1, _NONE),
    "encoder_repetition_penalty": (1, _NONE),
    "no_repeat_ngram_size": (0, _NONE),
    "encoder_no_repeat_ngram_size": (0, _NONE),
    "num_beams": (1, "The nearest is Sampling(n=), or -n."),
    "penalty_alpha": (0, _NONE),
    "guidance_scale": (1, _NONE),
    "min_length": (0, _STOP),
    "min_new_tokens": (0, _STOP),
    "stop_strings": ([], _STOP),
    "bad_words_ids": ([], _NONE),
    "suppress_tokens": ([], _NONE),
    "begin_suppress_tokens": ([], _NONE),
    "sequence_bias": ([], _NONE),
    "forced_bos_token_id": (None, _NONE),
    "forced_eos_token_id": (None, _NONE),
    "exponential_decay_length_penalty": (None, _NONE),
    "watermarking_config": (None, _NONE),
}
_TOP_P = "The nearest is Sampling(top_p=), or --top-p."
_WHEN_SAMPLING = {
    "min_p": (0, _TOP_P),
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
