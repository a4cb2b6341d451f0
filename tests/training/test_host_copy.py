import pytest
import safetensors.torch
import torch

from hpo.storage.checksum import matches_checksum
from hpo.storage.files import read_header
from hpo.training.host_copy import HostCopy
from hpo.training.host_memory import HostMemory


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_safetensors_reads_the_tensors_as_they_were_when_copied(device, tmp_path):
    kernel = torch.randn(4, 3, 2, 2, device=device).to(memory_format=torch.channels_last)
    dtypes = (torch.bool, torch.bfloat16, torch.uint8, torch.float64, torch.float16, torch.int64)
    tensors = {str(dtype): torch.arange(3, device=device).to(dtype) for dtype in dtypes}
    tensors |= {"kernel": kernel, "tied": kernel, "é": torch.tensor(1.5), "empty": torch.zeros(0, 2)}
    expected = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

    copy = HostCopy(HostMemory(), tensors, {"note": 'a "quoted" é'})
    kernel.zero_()
    (path := tmp_path / "weights.safetensors").write_bytes(content := bytes(copy.content()))

    torch.testing.assert_close(safetensors.torch.load_file(path), expected, rtol=0, atol=0)
    assert (header := read_header(path))["note"] == 'a "quoted" é'
    assert matches_checksum(path, header)
    path.write_bytes(content[:-1] + b"\xff")
    assert not matches_checksum(path, header)
