"""Compare our attention with eager attention in a tiny model of every text type that transformers has.

A model passes if each batch gives eager's result or is refused by name. Run it for each new transformers.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import warnings
from collections import Counter

import torch
import transformers

import numba_kernels as nk
import numba_kernels.torch as nkt

from .tiny_models import BATCHES, KEPT, difference, text_models, tiny_config, tiny_model

_TOLERANCE = 1e-3  # a wrong mask gives 1e-2 or more, and float32's rounding about 1e-6
_SECONDS = 240  # for one model
_FAILURES = "WRONG", "CRASHED"


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"


def _compare(model_type: str, auto: str) -> tuple[str, str]:
    """The verdict, and its details."""
    causes = []
    for kept in KEPT:
        try:
            config = tiny_config(model_type, kept, **_as_decoder(model_type, auto))
            BATCHES["no mask"](eager := tiny_model(config, auto, "eager"))
            break
        except Exception as error:
            causes.append(_cause(error))
    else:
        return "not built", causes[0]
    try:
        ours = tiny_model(config, auto, nkt.register_with_transformers())
    except (KeyError, ValueError) as error:  # transformers' own refusal
        return "refused", f"at load: {_cause(error)}"
    verdicts: dict[str, list[str]] = {}
    for name, run in BATCHES.items():
        try:
            expected = run(eager)
            difference(expected, expected)
        except Exception as error:
            verdicts.setdefault("not built", []).append(_cause(error))
            continue
        try:
            with nk.trace() as trace:
                error_found = difference(run(ours), expected)
        except Exception as error:
            is_refusal = isinstance(error, ValueError) and "attn_implementation" in str(error)
            verdicts.setdefault("refused" if is_refusal else "CRASHED", []).append(f"{name}: {_cause(error)}")
            continue
        right = "right" if trace.launches else "right, by its own attention"
        verdicts.setdefault(right if error_found <= _TOLERANCE else "WRONG", []).append(
            f"{name} {error_found:.0e}"
        )
    worst = next(v for v in (*_FAILURES, "refused", "right", *sorted(verdicts)[::-1]) if v in verdicts)
    details = verdicts[worst]
    return worst, ", ".join(details) if worst == "WRONG" else f"{len(details)} batches; {details[0]}"


def _as_decoder(model_type: str, auto: str) -> dict[str, bool]:
    """BERT and its kin are decoders only when they are told so."""
    has_choice = hasattr(transformers.CONFIG_MAPPING[model_type](), "is_decoder")
    return {"is_decoder": True} if has_choice and auto == "AutoModelForCausalLM" else {}


def _give_up(*_: object) -> None:
    raise TimeoutError(f"it took over {_SECONDS} s")


def _in_a_worker(model: tuple[str, str]) -> tuple[str, str, str, str]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(_SECONDS)
    with torch.no_grad(), nk.using("cpu"):
        return *model, *_compare(*model)


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.sweep_transformers", description=__doc__)
    parser.add_argument("types", nargs="*", help="model types; by default all")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    models = [model for model in text_models() if not options.types or model[0] in options.types]
    counts: Counter[str] = Counter()
    with multiprocessing.get_context("spawn").Pool(options.jobs, maxtasksperchild=40) as pool:
        for model_type, auto, verdict, details in pool.imap(_in_a_worker, models):
            print(f"{verdict:28} {model_type} ({auto.removeprefix('AutoModel')}): {details}", flush=True)
            counts[verdict] += 1
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return any(counts[failure] for failure in _FAILURES)


if __name__ == "__main__":
    sys.exit(main())
