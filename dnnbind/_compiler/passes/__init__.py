"""The optimiser. Each pass rewrites a graph in place, into one with the same results."""

from dnnbind._compiler.passes.activations import recognize_activations
from dnnbind._compiler.passes.add_norm import fuse_adds_into_norms
from dnnbind._compiler.passes.attention import recognize_attention
from dnnbind._compiler.passes.constant_folding import fold_constants
from dnnbind._compiler.passes.copies import remove_copies
from dnnbind._compiler.passes.dead_code import remove_dead_code
from dnnbind._compiler.passes.elementwise import fuse_elementwise
from dnnbind._compiler.passes.epilogues import fuse_epilogues
from dnnbind._compiler.passes.gates import fuse_gates
from dnnbind._compiler.passes.groups import recognize_group_norms
from dnnbind._compiler.passes.in_place import write_in_place
from dnnbind._compiler.passes.layouts import choose_layouts
from dnnbind._compiler.passes.linears import convolutions_as_linears, products_as_linears
from dnnbind._compiler.passes.norms import recognize_norms
from dnnbind._compiler.passes.overwrites import rename_overwritten
from dnnbind._compiler.passes.padding import fold_padding
from dnnbind._compiler.passes.scales import fold_scales
from dnnbind._compiler.passes.siblings import merge_sibling_linears
from dnnbind._compiler.passes.softmaxes import recognize_softmaxes
from dnnbind._compiler.passes.subexpressions import merge_common_subexpressions
from dnnbind._compiler.passes.unread_rows import drop_unread_rows
from dnnbind._compiler.passes.weights import repack_weights

#: In the order in which they run. Any of them may be left out.
PASSES = (
    # Simplify.
    rename_overwritten,
    remove_dead_code,
    fold_constants,
    merge_common_subexpressions,
    remove_copies,
    recognize_norms,
    recognize_group_norms,
    recognize_softmaxes,
    recognize_activations,
    recognize_attention,
    fold_padding,
    # Choose layouts.
    choose_layouts,
    remove_copies,
    products_as_linears,
    convolutions_as_linears,
    # Fuse.
    fold_scales,
    fuse_epilogues,
    fuse_gates,
    merge_sibling_linears,
    drop_unread_rows,
    fuse_adds_into_norms,
    repack_weights,
    fuse_elementwise,
    write_in_place,
)
