"""CPU tensors that claim to be on a GPU, so that code which mixes devices fails here as it would there."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
_MAY_MIX = {"copy_", "expand_as", "view_as", "reshape_as", "to"}


def _on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "pretends")


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.split(":")[0] in ("cpu", "cuda"))


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name, given = dict(kwargs or {}), getattr(func, "__name__", ""), _tensors((args, kwargs))
        to_gpu = any(map(_on_gpu, given))
        if func == torch.Tensor.device.__get__:
            return GPU if to_gpu else torch.device("cpu")
        if func == torch.Tensor.is_cuda.__get__:
            return to_gpu
        if name in ("numpy", "__array__") and to_gpu:
            raise TypeError("a tensor on the GPU cannot become a NumPy array")
        if name == "__setitem__" and not _tensors(args[1]):
            return func(*args, **kwargs)  # a plain copy
        if name in ("__getitem__", "__setitem__") and _on_gpu(args[0]):
            given = _tensors((args[0], args[2:]))  # indices may lie on the CPU
        if to_gpu and name not in _MAY_MIX and any(each.ndim and not _on_gpu(each) for each in given):
            raise RuntimeError(f"{name} got tensors on two devices")

        devices = [torch.device(value) for value in (*args, kwargs.get("device")) if _is_device(value)]
        if func is torch.device:
            return func(*args, **kwargs)
        if devices:
            to_gpu = devices[0].type == "cuda"
            args = ["cpu" if _is_device(value) else value for value in args]
            kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        elif name in _MAY_MIX or name == "cpu":
            to_gpu = name != "cpu" and _on_gpu(given[-1 if name == "to" else 0])
        result = func(*args, **kwargs)
        if name in ("to", "cpu", "as_tensor") and given and to_gpu != _on_gpu(given[0]):
            result = result.clone()
        for tensor in _tensors(result) if to_gpu else ():
            tensor.untyped_storage().pretends = True
        return result
