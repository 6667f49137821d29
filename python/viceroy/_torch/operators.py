"""Operators, the modes that see them, and autograd's engine."""

from viceroy._features import (
    CAPTURE,
    COLLECTIVES,
    DISTRIBUTED_TENSORS,
    NAN_ORIGIN,
    PARALLELIZE,
    RDMA_TENSORS,
    REPLAY,
)
from viceroy._torch.names import Field, Name, Word

_OVERLOAD = "torch._ops:OpOverload."
_MODES = "torch.utils._python_dispatch:"


class _Dispatcher:
    Key = Name("torch._C:DispatchKey", COLLECTIVES)
    keys_after = Name("torch._C:_dispatch_keyset_full_after", COLLECTIVES)
    has_kernel = Name("torch._C:_dispatch_has_kernel", DISTRIBUTED_TENSORS)
    has_kernel_for = Name("torch._C:_dispatch_has_kernel_for_dispatch_key", DISTRIBUTED_TENSORS)

    Overload = Name("torch._ops:OpOverload", PARALLELIZE)
    OverloadPacket = Name("torch._ops:OpOverloadPacket", PARALLELIZE)
    schema = Field(_OVERLOAD + "_schema", COLLECTIVES)
    handle = Field(_OVERLOAD + "_handle", COLLECTIVES)
    operator_names = Name("torch._C:_dispatch_get_all_op_names", COLLECTIVES)
    overload_name = Field(_OVERLOAD + "_overloadname", DISTRIBUTED_TENSORS)
    native_function = Field(_OVERLOAD + "_op", DISTRIBUTED_TENSORS)
    call_with_key = Field(_OVERLOAD + "_op_dk", DISTRIBUTED_TENSORS)
    SchemaInfo = Name("torch._C:_SchemaInfo", DISTRIBUTED_TENSORS)
    item_operator = Word("torch:ops.aten._local_scalar_dense", DISTRIBUTED_TENSORS)
    index_put_operator = Word("torch:ops.aten._index_put_impl_", DISTRIBUTED_TENSORS)

    Mode = Name(_MODES + "TorchDispatchMode", DISTRIBUTED_TENSORS, NAN_ORIGIN)
    without_modes = Name(_MODES + "_disable_current_modes", DISTRIBUTED_TENSORS, CAPTURE)
    without_python = Name("torch._C:_DisableTorchDispatch", DISTRIBUTED_TENSORS, RDMA_TENSORS)
    without_functions = Name("torch._C:DisableTorchFunction", RDMA_TENSORS)
    without_subclass_functions = Name("torch._C:DisableTorchFunctionSubclass", PARALLELIZE)
    no_torch_function = Name("torch._C:_disabled_torch_function_impl", DISTRIBUTED_TENSORS)
    lifts_only_cpu = Name("torch._C:_only_lift_cpu_tensors", DISTRIBUTED_TENSORS)
    lift_only_cpu = Name("torch._C:_set_only_lift_cpu_tensors", DISTRIBUTED_TENSORS)
    active_fake_mode = Name("torch._guards:active_fake_mode", NAN_ORIGIN)

    #: Operators on lists of tensors begin so.
    foreach_prefix = "_foreach_"


class _Autograd:
    #: That of the frame below which a backward pass runs.
    module = "torch.autograd.graph"
    engine = Name("torch.autograd:Variable._execution_engine", COLLECTIVES)
    #: -1 outside a backward pass.
    backward_id = Name("torch._C:_current_graph_task_id", COLLECTIVES, CAPTURE, PARALLELIZE)
    current_node = Name("torch._C:_current_autograd_node", NAN_ORIGIN)
    backward_function = Word("torch.autograd.graph:_engine_run_backward", REPLAY)


dispatcher = _Dispatcher()
autograd = _Autograd()
