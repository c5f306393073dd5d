"""Taking arrays in, choosing the backend, launching, scratch memory and tracing."""

from .architectures import ARCHITECTURES, Architecture
from .call import Call
from .copy_kernel import strided_offset
from .libraries import view
from .products import Product, check_lengths, check_product
from .results import Result, check_out, copy_of, fetch_to_host, to_device
from .settings import using
from .simulation import simulate
from .summary import info
from .tensor import Tensor, merge_axes
from .threads import in_parallel
from .tracing import record, trace
