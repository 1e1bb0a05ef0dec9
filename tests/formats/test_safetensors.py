"""safetensors files, against the library."""

import numpy as np
import pytest

import arraystore

torch = pytest.importorskip("torch")
peer = pytest.importorskip("safetensors.torch")


def bits(tensors):
    return {k: (v.dtype, v.shape, v.flatten().view(torch.uint8).tolist()) for k, v in tensors.items()}


def test_tensors_and_metadata_go_in_and_out(fast_folder):
    torch.manual_seed(0)
    kinds = [
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "half",
        "double",
        "int8",
        "uint16",
        "long",
        "bool",
        "cfloat",
    ]
    tensors = {f"é/{kind}.w": (torch.rand(3, 5) * 9).to(getattr(torch, kind)) for kind in kinds}
    tensors |= {"cell": torch.tensor(2.0), "none": torch.ones(0, 4)}
    peer.save_file(tensors, source := fast_folder / "in.safetensors", {"format": "pt"})
    store = arraystore.import_file(source, fast_folder / "store")
    assert bits(store.to_dict(framework="torch")) == bits(tensors)
    arraystore.export_file(store, target := fast_folder / "out.safetensors")
    assert bits(peer.load_file(target)) == bits(tensors)
    assert peer.safe_open(target, "pt").metadata() == {"format": "pt"}
    source.write_bytes(source.read_bytes()[:-1])
    with pytest.raises(arraystore.InvalidError, match=r"in\.safetensors"):
        arraystore.import_file(source, fast_folder / "other")


def test_a_nested_dict_makes_the_trip(fast_folder):
    store = arraystore.Store(fast_folder / "store", "a")
    store.update({"state": {0: np.ones(1)}, "betas": (0.9, None)})
    arraystore.export_file(store, path := fast_folder / "a.safetensors")
    assert arraystore.import_file(path, fast_folder / "copy").to_dict() == store.to_dict()
    store.save("when", np.zeros(1, "M8[s]"))
    with pytest.raises(arraystore.UnsupportedError, match="'when'"):
        arraystore.export_file(store, path, overwrite=True)
