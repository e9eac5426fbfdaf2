"""A call of each operation on CUDA tensors, built from a state whose entries a test edits one at a time."""

from functools import partial

import torch

import rudnn

LENGTHS = [1, 2, 15, 16, 17, 31, 32, 33, 48, 64, 65, 100, 128, 129, 511, 512, 513, 1000, 1024, 4097]
LAYOUTS = ["dense", "swapped", "sliced", "padded", "broadcast", "strided", "far apart"]
# The first value of each is where a sequence starts.
EDITS = {
    "queries": [40, *LENGTHS],
    "keys": [600, *LENGTHS],
    "batch": [2, 1, 3, 16],
    "heads": [2, 1, 4],
    "group": [1, 2, 4],
    "width": [64, 1, 8, 24, 72, 128],
    "dtype": [torch.bfloat16, torch.float16, torch.float32],
    "layout": LAYOUTS,
    "second layout": LAYOUTS,
    "offset": [0, 1, 2, 4, 8],
    "causal": [False, True],
    "align": ["upper_left", "lower_right"],
    "window": [None, (0, 0), (1, None), (16, 5), (600, 600)],
    "scale": [None, 1, 1.0, 0.0, -0.0, -0.5, 2.0**-70],
    "extra": [None, "mask", "prepared", "bias", "key_lengths", "sinks", "alibi", "dropout", "lse"],
    "cache": ["apart", "shared", "latent", "latent apart", "float8"],
    "step": [1, 2, 3],
    "gradients": [False, True],
    "grad mode": [True, False],
    "autocast": [None, torch.float16, torch.bfloat16],
    "tf32": [False, True],
    "cudnn tf32": [True, False],
    "device": [0, 1],
    "current device": [0, 1],
    "stream": [None, 0, 1],
    "thread": [False, True],
    "default device": [False, True],
    "plan": [
        {},
        {"rows": 32},
        {"splits": 3},
        {"descriptors": False},
        {"pack_mask": True, "warps": 2},
        {"warp_groups": 2},
    ],
    "tuned": [False, True],
    "debug": [False, True],
}


def tensor(state, *shape, layout="layout", dtype=None):
    layout, strides, step = state.get(layout, "dense"), [0] * len(shape), 1
    order = list(range(len(shape)))
    if layout == "swapped" and len(shape) > 1:
        order[-3:] = order[::-1] if len(shape) == 2 else [order[-2], order[-3], order[-1]]
    for place, axis in enumerate(reversed(order)):
        step *= 2 if (layout, place) == ("strided", 0) else 1
        step = max(step, 2**31 // shape[axis] // 8 * 8 + 4096) if (layout, place) == ("far apart", 1) else step
        strides[axis] = 0 if (layout, axis) == ("broadcast", 0) else step
        step *= {("sliced", 1): 8192, ("padded", 0): shape[axis] + 3}.get((layout, place), shape[axis])
    if layout == "far apart":
        strides[:-2] = [8] * len(strides[:-2])
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.empty(span + 8, dtype=dtype or state["dtype"], device=f"cuda:{state['device']}")
    made = storage.as_strided(shape, strides, state["offset"]).detach()
    return made.requires_grad_(state["gradients"] and made.is_floating_point())


def second(state, *shape, **options):
    return tensor(state, *shape, layout="second layout", **options)


def integers(state, *shape):
    return tensor(state, *shape, layout=None, dtype=torch.int32)


def score_options(state):
    heads, extra = state["heads"] * state["group"], state["extra"]
    options = {name: state[name] for name in ("causal", "align", "window", "scale")} | {"return_lse": extra == "lse"}
    if extra in ("sinks", "alibi"):
        options["sinks" if extra == "sinks" else "alibi_slopes"] = tensor(state, heads, layout=None).detach()
    return options


def dense_operands(state):
    batch, heads, width = state["batch"], state["heads"], state["width"]
    q = tensor(state, batch, heads * state["group"], state["queries"], width)
    return q, *(second(state, batch, heads, state["keys"], width) for _ in "kv")


def attention(state):
    options, extra, scores = score_options(state), state["extra"], (state["queries"], state["keys"])
    if extra in ("mask", "prepared"):
        mask = tensor(state, state["batch"], 1, *scores, dtype=torch.bool)
        options["mask"] = mask if extra == "mask" else rudnn.prepare_mask(mask)
    elif extra == "bias":
        options["bias"] = second(state, *scores)
    elif extra == "key_lengths":
        options["key_lengths"] = integers(state, state["batch"])
    return partial(rudnn.attention, *dense_operands(state), dropout_p=0.1 * (extra == "dropout"), **options)


def sdpa(state):
    kind = {"mask": torch.bool, "bias": state["dtype"]}.get(state["extra"])
    mask = kind and tensor(state, state["queries"], state["keys"], dtype=kind)
    operands = [operand[0] if state["step"] == 2 else operand for operand in dense_operands(state)]
    function = rudnn.scaled_dot_product_attention
    return partial(function, *operands, mask, is_causal=state["causal"], scale=state["scale"], enable_gqa=True)


def varlen(state):
    heads, width, starts = state["heads"], state["width"], integers(state, state["batch"] + 1)
    q = tensor(state, state["queries"], heads * state["group"], width)
    k, v = (second(state, state["keys"], heads, width) for _ in "kv")
    longest = state["queries"] // state["step"], state["keys"]
    return partial(rudnn.varlen_attention, q, k, v, starts, starts, *longest, **score_options(state))


def paged(state):
    batch, heads, width, options = state["batch"], state["heads"], state["width"], score_options(state)
    caches = [second(state, 9, 8 * state["step"], heads, width) for _ in "kv"]
    if "latent" in state["cache"]:
        width, caches = 576, [second(state, 9, 16, heads, 576) for _ in "kv"]
        caches[1] = caches["apart" in state["cache"]][..., :512]
    elif state["cache"] == "shared":
        caches[1] = caches[0]
    elif state["cache"] == "float8":
        caches = [second(state, *caches[0].shape, dtype=torch.float8_e4m3fn) for _ in "kv"]
        options["k_scale"] = tensor(state, heads, layout=None, dtype=torch.float32)
    q = tensor(state, batch, heads * state["group"], state["queries"], width)
    if state["extra"] in ("mask", "bias", "sinks"):
        q, options["cu_seqlens_q"] = q[0].transpose(0, 1), integers(state, batch + 1)
    lists = integers(state, batch, state["keys"]), integers(state, batch)
    return partial(rudnn.paged_attention, q, *caches, *lists, **options)


def merge(state):
    shape = (state["batch"] * state["step"], state["heads"], state["queries"])
    return partial(
        rudnn.merge_attention, tensor(state, *shape, state["width"]), second(state, *shape, dtype=torch.float)
    )


def linear(state):
    x = tensor(state, *[state["batch"]] * (state["step"] - 1), state["queries"], state["keys"])
    bias = tensor(state, state["width"] if state["causal"] else 1, layout=None) if state["extra"] else None
    return partial(rudnn.linear, x, second(state, state["width"], state["keys"]), bias)


def conv2d(state):
    groups, taps = state["group"], state["heads"]
    images = tensor(state, state["batch"], state["queries"] % 50 + 1, state["keys"] % 40 + 1, groups * state["width"])
    filters = second(state, 8 * groups, state["width"], taps, taps)
    bias = tensor(state, 8 * groups, layout=None) if state["extra"] else None
    return partial(rudnn.conv2d, images.permute(0, 3, 1, 2), filters, bias, state["step"], (1, taps), 1, groups)


def softmax(state):
    x = tensor(state, state["batch"], state["queries"], state["keys"])
    mask = second(state, *x.shape[1:], dtype=torch.bool) if state["extra"] else None
    return partial(rudnn.softmax, x, -state["step"], scale=1 if state["scale"] is None else state["scale"], mask=mask)


OPERATIONS = [attention, sdpa, varlen, paged, merge, linear, conv2d, softmax]
