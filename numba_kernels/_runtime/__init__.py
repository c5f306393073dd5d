"""Taking arrays in, choosing the backend, launching, scratch memory and tracing."""

from .architectures import ARCHITECTURES, Architecture
from .arguments import Fixed
from .call import Call
from .libraries import device_of, outline, view
from .memory import memory_of
from .offsets import check_lengths_on_host, check_offsets_on_host
from .prepared import prepared
from .products import Product, check_lengths, check_product, rank
from .progress import progress
from .rehearsal import as_flag, check_values, open_call
from .results import Result, check_out, copy_of, fetch_to_host, to_device
from .settings import using
from .simulation import simulate
from .summary import info
from .symbols import (
    as_float,
    as_index,
    as_int32,
    as_int64,
    as_scalar,
    as_uint32,
    ceil_to,
    cheapest,
    if_less,
    maximum,
    minimum,
    square_root,
)
from .tensor import Shape, Tensor, merge_axes
from .tensor_maps import RAGGED_EXTENT, RaggedMap, TensorMap, suits_tensor_map
from .threads import core_count, in_parallel
from .tracing import record, trace
