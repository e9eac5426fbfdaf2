"""Mutations of the kernels and of the code that launches them, under the suite that has to catch them unaided."""

from rudnn_conformance._faults.mutants.mutation import Mutation

FORWARD = "_ops.attention.forward:attention_forward"
BACKWARD = "_ops.attention.backward.kernels"
GRADIENTS = "_ops.attention.backward.tile_gradients"
SCORING = "_ops.attention.scoring"
SEQUENCE = "_ops.attention.sequence"
MERGE = "_ops.attention.merge"
RING = "_ops.ring.passes"
PRODUCT = "_ops.gemm.kernels"
PATCHES = "_ops.gemm.patches:PatchView"
SOFTMAX = "_ops.softmax.kernels"

# fmt: off
BY_SUITE = {
    "scaled_dot_product_attention": (
        Mutation("batch items share a dropout pattern", f"{SCORING}:dropout_keeps", "batch + 0 * rows", "0 * rows"),
        Mutation("the kernel's output misses the rescale", FORWARD, ".scale_mul(rescale)", ""),
        Mutation("the kernel's dK sums one head of each group", f"{BACKWARD}:attention_backward_keys",
                 "in range(group)", "in range(1)"),
        Mutation("an empty row's shift is -inf in the backward pass", f"{GRADIENTS}:attention_backward_rows",
                 "tl.where(empty, 0.0, maximum)", "maximum"),
        Mutation("a bias shared by the heads gets one head's gradient", f"{BACKWARD}:attention_backward_bias",
                 "range(own_head, heads,", "range(own_head, own_head + 1,"),
    ),
    "attention_options": (
        Mutation("the first interior tile rounds down", "_ops.attention.walks:RangeWalk.new",
                 "tl.cdiv(all_start, size)", "all_start // size"),
        Mutation("softcap has no derivative", f"{SCORING}:Scoring.product_gradients", "-squashed,", "0.0,"),
        Mutation("softcap overflows", f"{SCORING}:Scoring._squashed",
                 "libdevice.tanh(products.values * self.scale_over_softcap)",
                 "(lambda power: (power - 1) / (power + 1))(tl.exp(2 * products.values * self.scale_over_softcap))"),
        Mutation("softcap uncovers keys that the bias hides", f"{SCORING}:Scoring.scores",
                 "self.bias.values.to(tl.float32)",
                 "tl.maximum(self.bias.values.to(tl.float32), -float('inf') if self.softcap is None else -1e3)"),
        Mutation("ALiBi is signed", f"{SCORING}:Scoring.scores", "tl.abs(", "("),
        Mutation("the gradient of the LSE is ignored", f"{GRADIENTS}:attention_backward_rows",
                 "if grad_lse is not None", "if False"),
        Mutation("the sink's gradient has the wrong sign", f"{GRADIENTS}:attention_backward_rows",
                 "-weight * delta", "weight * delta"),
        Mutation("key_lengths is not clamped", f"{SEQUENCE}:Sequence.new", "0, keys))", "0, 2**30))"),
        Mutation("keys past key_lengths are loaded", f"{SEQUENCE}:Sequence.key_rows",
                 ".cut_rows(self.first_key, self.keys)", ""),
        Mutation("gradients past key_lengths are unwritten", f"{SEQUENCE}:Sequence.owned_key_rows",
                 "self.first_query is None", "False"),
        Mutation("dK and dV see another dropout pattern", f"{BACKWARD}:attention_backward_keys",
                 "dropout_keeps(numbers, batch,", "dropout_keeps(numbers, batch + 1,"),
    ),
    "attention_mask_tiles": (
        Mutation("a tile is classed by its first row of blocks", "_ops.attention.walks:list_tiles",
                 "own_last // BLOCK + 1", "own_first // BLOCK + 1"),
        Mutation("narrow tiles read the low half of a mask word", "_ops.attention.prepared:unpack_hidden",
                 "local += col % WORD", "local += 0"),
    ),
    "attention_decode": (
        Mutation("every split counts the sink", FORWARD, "split == 0", "split >= 0"),
        Mutation("the splits' shares round down", FORWARD,
                 "tl.cdiv(walk.count(edge), splits)", "tl.maximum(walk.count(edge) // splits, 1)"),
        Mutation("splits are merged without their sums", f"{MERGE}:attention_merge", "state_columns == 2", "False"),
    ),
    "varlen_attention": (
        Mutation("a packed sequence reads the keys at its queries' start", f"{SEQUENCE}:Sequence.new",
                 "first_key=first_key", "first_key=tl.minimum(first_key, first_query)"),
        Mutation("tokens outside every sequence have no LSE", "_ops.attention.forward:run",
                 "lse.copy_(states[..., 0])", "pass"),
    ),
    "paged_attention": (
        Mutation("the block table's stride is taken to be 1", "components._matrix:PagedRows.offsets",
                 " * self.table.col_stride", ""),
        Mutation("page offsets are 32-bit", "components._matrix:PagedRows.offsets", "pages.to(tl.int64)", "pages"),
        Mutation("the page size is taken to be a power of two", "components._matrix:PagedRows.offsets",
                 "rows % self.page_size", "rows & (self.page_size - 1)"),
        Mutation("ragged items all have the first one's length", f"{SEQUENCE}:Sequence.new",
                 "key_lengths + batch", "key_lengths + batch * (lengths.query_starts is None)"),
        Mutation("ragged splits overwrite each other", f"{SEQUENCE}:Sequence.in_split",
                 "split * batches", "split * batches * (self.first_query is None)"),
        Mutation("every split counts the sink of a token outside every item",
                 "_ops.attention.forward:_start_as_empty_rows", "maximum[0] =", "maximum[:] ="),
        Mutation("an item without queries needs its pages", "_ops.attention.paging:require_pages_on_cpu",
                 "queries > 0", "queries >= 0"),
        Mutation("all heads take the first one's cache scales", "_ops.attention.forward:_of_head",
                 "cut_cols(key_head)", "cut_cols(0)"),
        Mutation("a cache's scales are rounded to bfloat16", "_ops.attention.forward:_of_head",
                 ".base)", ".base).to(tl.bfloat16).to(tl.float32)"),
        Mutation("e5m2 is widened as e4m3", "components._float8:Float8Matrix.load_tile", "float8e5", "float8e4nv"),
        Mutation("a latent key's tail is read from its start", FORWARD,
                 "keys.load_tile(col, tiling.head_size,", "keys.load_tile(col, 0,"),
        Mutation("latent values behind the window are loaded", FORWARD, "visibility.in_window(keys)", "keys"),
        Mutation("values of their own are taken for latent ones", "_ops.attention.plans:_key_channels",
                 "call.values_lie_in_keys", "True"),
    ),
    "merge_attention": (
        Mutation("an empty part's values are merged", f"{MERGE}:attention_merge", "== NOTHING)", "< NOTHING)"),
        Mutation("merging many parts misses the rescale", f"{MERGE}:attention_merge", ".scale_mul(rescale)", ""),
        Mutation("merging ignores the gradient of the LSE", f"{MERGE}:attention_merge_backward", "delta -= ", "_ = "),
    ),
    "ring_attention": (
        Mutation("a ring sees later ranks' keys", "_ops.ring.splits:visible_block", "source < rank", "source > rank"),
        Mutation("a ring does not wait for its transfers", "_ops.ring.exchange:passing_on", "transfer.wait()", "pass"),
        Mutation("a ring's merge forgets the unit", f"{RING}:run_forward", "score_unit(call)", "1.0"),
        Mutation("a ring merges the rows that a step left out", f"{RING}:run_forward", "-math.inf, 0.0", "0.0, 1.0"),
        Mutation("a ring keeps its output in the input type", f"{RING}:run_forward", ", dtype=torch.float32", ""),
        Mutation("a ring sums its gradients in the input type", f"{RING}:_zeros_like", ", dtype=torch.float32", ""),
        Mutation("a ring adds its own dQ twice", f"{RING}:run_backward", "keyed if step == ranks else ", ""),
        Mutation("a ring ignores the gradient of the LSE", f"{RING}:run_backward",
                 "(grad_out, grad_lse, out, states)", "(grad_out, None, out, states)"),
    ),
    "linear": (
        Mutation("every split adds the bias", f"{PRODUCT}:_bias_reader", "split == 0", "split >= 0"),
        Mutation("the last band of row tiles is full", f"{PRODUCT}:_locate", "row_tiles - first", "row_tiles"),
        Mutation("the kernel sums its splits in the output's type", f"{PRODUCT}:sum_splits_kernel",
                 "cols).values", "cols).values.to(out.view.pointer.dtype.element_ty)"),
    ),
    "conv2d": (
        Mutation("both axes take the first dilation", f"{PATCHES}._cells", "window.dilation[1]", "window.dilation[0]"),
        Mutation("patches have no bound on their taps", f"{PATCHES}._cells", "tap_y < ", "tap_y <= "),
        Mutation("patch offsets are 32-bit", f"{PATCHES}._offsets", "if self.config.wide", "if False"),
    ),
    "softmax": (
        Mutation("a long row's second pass forgets the unit", f"{SOFTMAX}:softmax_kernel",
                 "state.maximum, unit", "state.maximum"),
        Mutation("a long row's backward sum keeps one tile", f"{SOFTMAX}:softmax_backward_kernel", "mean +=", "mean ="),
    ),
}
# fmt: on
