"""Hold the adapter to eager attention on every architecture of the installed transformers that uses its interface.

    python tests/library/transformers/sweep.py [--kernels] [MODEL_TYPE ...]

rudnn's exact model stands in for the interpreted kernels, unless --kernels. The exit status is 1 if a result is wrong.
"""

import argparse
import sys
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import tiny_models
import torch
import transformers
from tiny_models import inputs, takes

import rudnn
import rudnn_reference
from rudnn._ops.attention import api
from rudnn._ops.attention.call import Call
from rudnn.integrations.transformers import register

RIGHT, MIXES, REFUSED, WRONG, CRASHES, NOT_RUN = OUTCOMES = ("right", "mixes", "refused", "wrong", "crashes", "not run")
TOLERANCE = 2**-11  # of a tensor's largest element
TOKENS = torch.randint(5, 50, (2, 11), generator=torch.Generator().manual_seed(0))
REAL = torch.stack([torch.arange(11) >= 3, torch.arange(11) < 8])  # one text is padded on each side
DOCUMENTS = TOKENS[:1, :5], TOKENS[:1, 5:]


def result(model, text_only=False, **given):
    torch.manual_seed(0)  # some models draw noise even in evaluation
    output = model(**given)
    if text_only and "text_model_output" in output:  # a pooled result may come from a padding position
        output = output["text_model_output"]
    found = [output.get(name) for name in ("logits", "last_hidden_state")] if isinstance(output, dict) else []
    found += output.values() if isinstance(output, dict) else output
    return next(value for value in found if torch.is_tensor(value) and value.is_floating_point())


def plain(model):
    given = inputs(model, TOKENS[:1])
    fewer = [result(model, **given, logits_to_keep=3)] if takes(model, "logits_to_keep") else []
    return [result(model, **given), *fewer]


def padded(model):
    given = inputs(model, TOKENS)
    if "input_ids" in given:
        output = result(model, text_only=True, **given, attention_mask=REAL.long())
        return [output[REAL] if output.shape[:2] == REAL.shape else output]
    if not takes(model, "attention_mask") or not given.keys() & {"input_values", "input_features"}:
        raise ValueError("it takes no padding")
    length = given[model.main_input_name].shape[1]
    return [
        result(model, **given, attention_mask=(torch.arange(length) < torch.tensor([[length], [length // 2]])).long())
    ]


def image(model):
    """How many tokens an image becomes differs from model to model."""
    try:
        return [result(model, **tiny_models.with_an_image(model, TOKENS[:1], 16))]
    except NotImplementedError:
        raise
    except (ValueError, RuntimeError):
        return [result(model, **tiny_models.with_an_image(model, TOKENS[:1], 4))]


def generated(model, **options):
    if "ForCTC" in type(model).__name__:
        raise ValueError("it has no cache")
    options |= {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 1
    given = {name: value for name, value in inputs(model, TOKENS[:1]).items() if name != "decoder_input_ids"}
    return list(model.generate(**given, **options, output_logits=True, return_dict_in_generate=True).logits)


def dynamic_cache(model):
    return generated(model, attention_mask=REAL[:1].long())


def static_cache(model):
    return generated(model, cache_implementation="static")


def flattened(model):
    """With a cache and without: only then does transformers look for documents itself."""
    if set(inputs(model, TOKENS)) != {"input_ids"}:
        raise ValueError("it takes more than text")
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": document[0]} for document in DOCUMENTS])
    del batch["labels"]
    return [result(model, **batch, use_cache=use_cache) for use_cache in (True, False)]


def one_by_one(model):
    parts = [result(model, input_ids=text, position_ids=torch.arange(text.shape[1])[None]) for text in DOCUMENTS]
    return [torch.cat(parts, 1)] * 2


SCENARIOS = {
    job.__name__.replace("_", " "): job for job in (plain, padded, image, dynamic_cache, static_cache, flattened)
}


@contextmanager
def eager_attention_changed(change):
    """`change` takes a model's own eager function, and gives the one to call."""
    with mock.patch.object(transformers.AttentionInterface, "get_interface", lambda _, name, own: change(own)):
        yield


def within_documents(own):
    def attend(module, query, key, value, attention_mask, **options):
        if options.get("cu_seq_lens_q") is not None:
            document = torch.bucketize(torch.arange(query.shape[2]), options["cu_seq_lens_q"], right=True)
            apart = torch.where(document[:, None] == document, 0, -torch.inf)[None, None]
            apart = torch.nn.functional.pad(apart, (0, key.shape[2] - query.shape[2]))
            attention_mask = apart if attention_mask is None else attention_mask + apart
        return own(module, query, key, value, attention_mask, **options)

    return attend


def spoiled(own):
    return lambda *arguments, **options: (0.5 * own(*arguments, **options)[0].flip(-1), None)


def distance(got, expected):
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
        return torch.inf
    errors = (
        (ours - theirs).where(ours != theirs, 0).abs().max() / theirs.nan_to_num(0, 0, 0).abs().max()
        for ours, theirs in zip(got, expected, strict=True)
    )
    return float(torch.stack(list(errors)).nan_to_num(torch.inf).max())


def described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def failed(error):
    """A refusal is an error of rudnn's that says what it cannot do."""
    on_purpose = 'attn_implementation="rudnn"' in str(error) or "head size must be from" in str(error)
    return REFUSED if on_purpose else CRASHES, described(error)


def baseline(kind):
    """A configuration, and its eager model, whose result is known to depend on the attention interface."""
    errors = []
    for widening, fills in ((1, False), (1, True), (8, True), (4, True)):
        try:
            config = tiny_models.tiny_config(kind, widening, fills)
            eager = tiny_models.eager_model(config)
            expected = plain(eager)
            break
        except Exception as error:
            errors.append(error.with_traceback(None))
    else:
        raise errors[1]
    with eager_attention_changed(spoiled):
        if distance(plain(eager), expected) < 8 * TOLERANCE:
            raise ValueError("the attention interface does not reach its result")
    return config, eager


@torch.no_grad()
def outcomes(kind):
    """For each scenario, the outcome and a remark."""
    try:
        config, eager = baseline(kind)
    except Exception as error:
        return dict.fromkeys(SCENARIOS, (NOT_RUN, described(error)))
    try:
        ours = tiny_models.rudnn_model(config, eager)
    except Exception as error:
        return dict.fromkeys(SCENARIOS, failed(error))
    return {name: compared(job, eager, ours) for name, job in SCENARIOS.items()}


def compared(job, eager, ours):
    try:
        with eager_attention_changed(within_documents):
            expected = job(eager)
        if any(tensor.isnan().any() for tensor in expected):
            raise ValueError("eager attention gives NaN")
        alone = one_by_one(eager) if job is flattened else expected
    except Exception as error:
        return NOT_RUN, described(error)
    try:
        got = job(ours)
    except Exception as error:
        return failed(error)
    if distance(got, alone) <= TOLERANCE:
        return RIGHT, ""
    if distance(got, expected) <= TOLERANCE:
        return MIXES, "documents meet outside attention, or their boundaries do not reach it"
    return WRONG, f"off by {distance(got, expected):.2g} of the largest element"


def modelled(*fields):
    call = Call(*fields)
    names = ("sinks", "causal", "align", "scale", "softcap")
    options = {name: getattr(call, name) for name in names} | {"window": (call.window_left, call.window_right)}
    if call.is_packed:
        operands = (operand[0].transpose(0, 1) for operand in call[:3])
        lengths = call.query_starts, call.key_starts, call.max_queries, call.max_keys
        balls = rudnn_reference.varlen_attention(*operands, *lengths, return_lse=True, **options)
        out, lse = (balls[name].mid.transpose(0, 1)[None] for name in ("out", "lse"))
    else:
        balls = rudnn_reference.attention(*call[:3], mask=call.mask, bias=call.bias, return_lse=True, **options)
        out, lse = balls["out"].mid, balls["lse"].mid
    return out.to(call.q.dtype).contiguous(), lse.float(), None


@contextmanager
def exact_model_for_kernels():
    """The public functions still check their arguments."""
    with ExitStack() as stack:
        stack.callback(rudnn.runtime.forget)
        stack.enter_context(mock.patch.object(api, "attention_op", modelled))
        rudnn.runtime.forget()
        stack.enter_context(mock.patch.object(rudnn, "prepare_mask", torch.clone))
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--kernels", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    register()
    counts, kinds = Counter(), arguments.kinds or list(tiny_models.architectures())
    with nullcontext() if arguments.kernels else exact_model_for_kernels():
        for kind in kinds:
            for scenario, (outcome, remark) in outcomes(kind).items():
                counts[scenario, outcome] += 1
                print(kind, scenario, outcome, remark, sep="\t", flush=True)
    print(f"\n{len(kinds)} model types of transformers {transformers.__version__}\n", *OUTCOMES, sep="\t")
    for scenario in SCENARIOS:
        print(scenario, *(counts[scenario, outcome] for outcome in OUTCOMES), sep="\t")
    return int(any(counts[scenario, WRONG] for scenario in SCENARIOS))


if __name__ == "__main__":
    sys.exit(main())
