"""Mutations of the components, under the suite that has to catch them unaided."""

from rudnn_conformance._faults.mutants.mutation import Mutation

LOGICAL = "components.mask:LogicalTileMask"
TILE = "components.tile:Tile"
VIEW = "components.views:TensorView"
MATRIX = "components._matrix:MatrixView"

# fmt: off
BY_SUITE = {
    "mask": (
        Mutation("the mask hides the diagonal", "components.mask:_outside", "local > tl.where", "local >= tl.where"),
        Mutation("the window is one key short", "components.mask:_outside", "centre - before", "centre - before + 1"),
        Mutation("the mask has no row bound", f"{LOGICAL}.should_mask", "query < self.rows", "query >= 0"),
        Mutation("a transposed mask swaps its window", f"{LOGICAL}.should_mask",
                 "self.config.right, self.config.left", "self.config.left, self.config.right"),
        Mutation("lower right shifts the wrong way", f"{LOGICAL}.key_position",
                 "self.cols - self.rows", "self.rows - self.cols"),
        Mutation("the wholly visible band is one too wide", "components.mask:_band",
                 "first + after + 1", "first + after + 2"),
        Mutation("mask data and logic must both hide", "components.mask:MaterializedTileMask.should_mask",
                 "| by_data", "& by_data"),
        Mutation("negative mask data does not hide", "components.mask:MaterializedTileMask.update_tile", "!= 0", "> 0"),
        Mutation("strided mask data is never loaded", "components.mask:MaterializedTileMask.update_tile",
                 ".load_mask_from_strided_tile(tile)", ""),
    ),
    "layout": (
        Mutation("split rows are adjacent", "components.layout:MaskLayout.absolute_pos",
                 "row * (self.plane // lanes_per_row) + lane // lanes_per_row",
                 "row + lane // lanes_per_row * self.lane_rows"),
        Mutation("a plane always has 32 lanes", "components.layout:MaskLayout.absolute_pos", "self.plane", "32"),
    ),
    "strided": (
        Mutation("the swizzle shifts by 4", "components.strided:StridedTile.vector_index", ">> 3", ">> 4"),
        Mutation("a strided tile ends one vector late", "components.strided:StridedTile._cells",
                 "index < self.length", "index <= self.length"),
        Mutation("a strided tile has no lower bound", "components.strided:StridedTile._cells", "(index >= 0) & ", ""),
    ),
    "views": (
        Mutation("a window includes its end", f"{VIEW}.read_window", "index < end", "index <= end"),
        Mutation("a write has no upper bound", f"{VIEW}.write", " & (index < self.buffer_len())", ""),
        Mutation("batch offsets are 32-bit", f"{VIEW}.matrix", "index[axis], tl.int64", "index[axis], tl.int32"),
        Mutation("offsets within a tile are 32-bit", f"{MATRIX}._range", "tl.int64 if self.wide else ", ""),
        Mutation("a tile has no column bound", f"{MATRIX}._cells", "< self.cols", "<= self.cols"),
        Mutation("a cut matrix stores through its descriptor", f"{MATRIX}.store_tile",
                 " and self.descriptor_row is None", ""),
        Mutation("page numbers are not clamped below", "components._matrix:PagedRows.offsets",
                 "tl.maximum(pages, 0)", "pages"),
        Mutation("the vector width ignores the address", "components.views:widest_vector",
                 " | start", ""),
        Mutation("a tile state claims an empty buffer", f"{VIEW}.tile_state",
                 "_tile_state(tensor, fixed_width)", "(*_tile_state(tensor, fixed_width), 1)"),
    ),
    "bias": (
        Mutation("the bias stage is never loaded", "components.bias:BiasGlobalReader.load_stage",
                 "self.replace(staged=BiasStage(row.to(self.config.dtype)))", "self"),
        Mutation("the bias stage keeps the bias's type", "components.bias:BiasGlobalReader.load_stage",
                 "row.to(self.config.dtype)", "row"),
        Mutation("a cut bias keeps its whole width", f"{MATRIX}.cut_cols", "self.cols - first", "self.cols"),
    ),
    "tile": (
        Mutation("a register product is TF32", f"{TILE}.mma",
                 'float32), self.values, input_precision="ieee"', 'float32), self.values, input_precision="tf32"'),
        Mutation("a plane product drops its accumulator", f"{TILE}.mma", "self.values + tl.sum", "tl.sum"),
        Mutation("a row sum is rounded to the tile's type", f"{TILE}.row_sum",
                 "tl.float32), 1)", "tl.float32), 1).to(self.values.dtype).to(tl.float32)"),
        Mutation("a row maximum ignores its base", f"{TILE}.row_max",
                 "tl.maximum(base.values, tl.max(self.values, 1))", "tl.max(self.values, 1).to(tl.float32)"),
        Mutation("dividing by a zero sum is unguarded", f"{TILE}.scale_div", "by_row == 0", "by_row != by_row"),
        Mutation("a constant factor is rounded to the tile's type", f"{TILE}.mul", "values.to(tl.float32)", "values"),
        Mutation("a product with a tile drops its signs", f"{TILE}.mul", "factor.values", "tl.abs(factor.values)"),
        Mutation("mask data is cast before it is tested", f"{TILE}.load_mask_from_strided_tile",
                 "(data != 0)", "(data.to(self.values.dtype) != 0)"),
    ),
    "tile_softmax": (
        Mutation("the running sum misses the rescale", f"{TILE}.softmax", "rescale.values", "1.0"),
        Mutation("the rescale forgets the unit", "components.softmax:SoftmaxState.rescale", "self.unit * ", ""),
        Mutation("an empty row is not guarded in exp", f"{TILE}.exp_diff", "== NOTHING", "< NOTHING"),
        Mutation("the softmax state starts at -1e30", "components.softmax:SoftmaxState.new", "NOTHING", "-1e30"),
        Mutation("the LSE is in base 2", "components.softmax:SoftmaxState.log_sum_exp", "tl.log(", "tl.log2("),
    ),
}
# fmt: on
