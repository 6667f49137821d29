"""Tensors, their storages, and trees of them."""

import sys
from typing import Any

from viceroy._features import (
    DISTRIBUTED_TENSORS,
    PARALLELIZE,
    RDMA_TENSORS,
    REPLAY,
    TENSOR_MESSAGES,
)
from viceroy._torch.names import Field, File, Name, Word

_TREE = "torch.utils._pytree:"


class _Tensor:
    version = Field("torch:Tensor._version", DISTRIBUTED_TENSORS, PARALLELIZE)
    address = Field("torch:Tensor._cdata", RDMA_TENSORS)  # Of its TensorImpl.
    data = Name("torch._C:TensorBase.data", DISTRIBUTED_TENSORS)
    make_wrapper = Name("torch:Tensor._make_wrapper_subclass", DISTRIBUTED_TENSORS)
    set_conjugate = Name("torch._C:_set_conj", DISTRIBUTED_TENSORS)
    set_negative = Name("torch._C:_set_neg", DISTRIBUTED_TENSORS)
    parse_to = Name("torch._C:_nn._parse_to", REPLAY)
    fake = Name("torch._subclasses.fake_tensor", DISTRIBUTED_TENSORS)
    rebuilding_file = File("torch._utils", DISTRIBUTED_TENSORS)
    optimizers_foreach_types = Name(
        "torch.optim.optimizer:_foreach_supported_types", DISTRIBUTED_TENSORS
    )
    foreach_types = Name("torch.utils._foreach_utils:_foreach_supported_types", DISTRIBUTED_TENSORS)


class _Storage:
    address = Field("torch:UntypedStorage._cdata", DISTRIBUTED_TENSORS, RDMA_TENSORS)
    at_address = Name("torch:UntypedStorage._new_with_weak_ptr", RDMA_TENSORS)
    over_memory = Name("torch._C:_construct_storage_from_data_pointer", RDMA_TENSORS)
    untyped = Field("torch.storage:TypedStorage._untyped_storage", TENSOR_MESSAGES)
    no_warning = Word("torch.storage:TypedStorage.__init__._internal", TENSOR_MESSAGES)


class _Pytree:
    flatten = Name(_TREE + "tree_flatten", DISTRIBUTED_TENSORS, PARALLELIZE)
    unflatten = Name(_TREE + "tree_unflatten", DISTRIBUTED_TENSORS, PARALLELIZE)
    leaves = Name(_TREE + "tree_leaves", DISTRIBUTED_TENSORS, PARALLELIZE)
    map = Name(_TREE + "tree_map", DISTRIBUTED_TENSORS, PARALLELIZE)
    map_only = Name(_TREE + "tree_map_only", DISTRIBUTED_TENSORS, PARALLELIZE)
    flatten_with_path = Name(_TREE + "tree_flatten_with_path", DISTRIBUTED_TENSORS)
    path_text = Name(_TREE + "keystr", DISTRIBUTED_TENSORS)


tensor = _Tensor()
storage = _Storage()
pytree = _Pytree()


def typed_storage(untyped: Any, dtype: Any) -> Any:
    """As pickles of tensors hold it, without the warning that the class is deprecated."""
    make = sys.modules["torch"].storage.TypedStorage
    return make(wrap_storage=untyped, dtype=dtype, **{storage.no_warning: True})


def local_shard(value: Any) -> Any:
    """This rank's shard of a DTensor, or the tensor itself. It never communicates."""
    return getattr(value, "_local_tensor", value)  # `to_local` is too slow for every weight.
