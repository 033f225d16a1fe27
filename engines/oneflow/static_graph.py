"""One `flow.nn.Graph`, built in two stages so that its memory is known before it is allocated."""

import ctypes
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

from ...graph.fallback import Fallback
from .edge import wait_for_flow
from .lowering import Lowering, error_summary

_OVERHEAD_BYTES = 4 * 2**20
_ITEM_SIZES = {"bool": 1, "uint8": 1, "int8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4}


class PlanFailed(Fallback):
    """OneFlow failed to compile a graph's execution plan. Any later build would abort the process."""


class StaticGraph:
    def __init__(self, flow: Any, lowering: Lowering, samples: Sequence[Any]) -> None:
        """Traces the graph after an eager dry run, in which a missing kernel raises instead of aborting the process."""
        lowering(flow, samples)
        wait_for_flow(flow)
        self._graph = _graph_class(flow)(lowering)
        try:
            self._graph.build_graph(*samples)
        except Fallback:
            raise
        except Exception as error:
            raise Fallback(f"OneFlow could not trace a graph ({error_summary(error)})") from error
        self.nbytes = _OVERHEAD_BYTES + _buffer_bytes(flow, self._graph._full_graph_proto)

    def allocate(self) -> None:
        type(self._graph).allocated.append(self._graph)
        try:
            self._graph.finish_complie_and_init_runtime()
        except Exception as error:
            raise PlanFailed(f"OneFlow could not plan a graph ({error_summary(error)})") from error

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self._graph(*inputs)


def free_all(flow: Any) -> bool:
    """Frees every graph by resetting OneFlow's session. Returns False and frees nothing if other code has graphs."""
    ours = _graph_class(flow)
    if sum(flow.nn.Graph._child_init_cnt.values()) != ours.made:
        return False
    wait_for_flow(flow)
    while ours.allocated:
        ours.allocated.pop()._c_nn_graph = None
    flow.framework.session_context.GetDefaultSession().Reset()
    flow.cuda.empty_cache()  # Despite its name, this frees CPU memory too.
    ctypes.CDLL(None).malloc_trim(0)
    return True


@cache
def _graph_class(flow: Any) -> Any:
    class Graph(flow.nn.Graph):
        made = 0
        allocated: ClassVar[list[Any]] = []

        def __init__(self, lowering: Lowering) -> None:
            Graph.made += 1
            super().__init__()
            self._lowering = lowering
            self._debug_min_s_level = 3  # Errors are raised; OneFlow need not print them too.

        def build(self, *inputs: Any) -> list[Any]:
            return self._lowering(flow, inputs)

        def __del__(self) -> None:
            """Overrides OneFlow's finalizer, which resets global state and so breaks any build in progress."""

    return Graph


def _buffer_bytes(flow: Any, job: Any) -> int:
    """Returns the total size of the job's tensors, since CPU graphs reuse no buffers. It overestimates on a GPU."""
    blobs = job.helper.lbn2logical_blob_desc

    def nbytes(name: str) -> int:
        dtype = flow._oneflow_internal.deprecated.GetDTypeByDataType(blobs[name].data_type)
        return math.prod(blobs[name].shape.dim) * _ITEM_SIZES.get(str(dtype).removeprefix("oneflow."), 8)

    total = sum(map(nbytes, blobs))
    for op in job.net.op:
        if op.HasField("output_conf"):
            total += 3 * nbytes(f"{op.name}/out")
        elif op.user_conf.op_type_name in ("conv1d", "conv2d", "conv3d"):
            # The im2col workspace for one sample.
            weight, output = op.user_conf.input["weight"].s[0], op.user_conf.output["out"].s[0]
            total += nbytes(weight) // blobs[weight].shape.dim[0] * math.prod(blobs[output].shape.dim[2:])
    return total
