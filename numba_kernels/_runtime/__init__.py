"""Taking arrays in, choosing the backend, launching, scratch memory and tracing."""

from .architectures import ARCHITECTURES, Architecture
from .call import Call
from .libraries import view
from .memory import memory_of
from .products import Product, check_lengths, check_product, rank
from .progress import progress
from .results import Result, check_out, copy_of, fetch_to_host, to_device
from .settings import using
from .shortcuts import with_shortcuts
from .simulation import as_kernel_sees, simulate
from .summary import info
from .tensor import Shape, Tensor, merge_axes
from .tensor_maps import TensorMap, suits_tensor_map
from .threads import core_count, in_parallel
from .tracing import record, trace
