"""`device=`: copying batches to an accelerator while the step before them runs."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing

import torch
import torch.utils.data

from arraystore.integrations.torch.tensors import to_tensors
from arraystore.runtime.errors import InvalidError

Device = torch.device | str | int | None


def each_tensor(change: Callable[[torch.Tensor], object], batch: object) -> object:
    if isinstance(batch, tuple | list):
        parts = [each_tensor(change, part) for part in batch]
        return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
    if isinstance(batch, Mapping):
        return {key: each_tensor(change, part) for key, part in batch.items()}
    return change(batch) if isinstance(batch, torch.Tensor) else batch


def _is_accelerator(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def moved(batch: object, device: torch.device) -> object:
    """Start the copy. PyTorch keeps a pinned buffer until its copy has ended, and then reuses it."""
    if device.type != "cpu" and torch.utils.data.get_worker_info():
        raise InvalidError(
            "a DataLoader's workers cannot put batches on a device; use num_workers=0, as the dataset fetches on "
            "threads of its own, or leave out device= and give the DataLoader pin_memory=True"
        )

    def move(tensor: torch.Tensor) -> torch.Tensor:
        pins = _is_accelerator(device) and tensor.layout == torch.strided and tensor.device.type == "cpu"
        return (tensor.pin_memory() if pins else tensor).to(device, non_blocking=pins)

    return each_tensor(move, to_tensors(batch))


def on_device(batches: Generator[object, None, None], device: torch.device) -> Generator[object, None, None]:
    """Each batch is copied on a stream of its own, before the one ahead of it is handed over."""
    with closing(batches):
        if not _is_accelerator(device):
            yield from (moved(batch, device) for batch in batches)
            return
        copying = torch.Stream(device)

        def arrived(batch: object, copied: torch.Event) -> object:
            using = torch.accelerator.current_stream(device)
            using.wait_event(copied)
            # Or else the allocator could give their memory to the next copy while the step still reads it.
            each_tensor(lambda tensor: tensor.layout == torch.strided and tensor.record_stream(using), batch)
            return batch

        ahead = []
        for batch in batches:
            with copying:
                ahead.append((moved(batch, device), copying.record_event()))
            if len(ahead) > 1:
                yield arrived(*ahead.pop(0))
        if ahead:
            yield arrived(*ahead.pop())
