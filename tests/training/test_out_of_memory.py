import pytest
import torch

from hpo.training import optimizer
from tests.support.training import after_epoch, learner_of, losses, sample


def out_of_memory_above(size):
    def hook(module, inputs):
        if len(inputs[0]) > size:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    return hook


def test_micro_batches_give_the_whole_batchs_training():
    roomy, cramped = (learner_of(optimizer="sgd", precision="fp32", grad_clip=0.1) for _ in range(2))
    cramped.model.network.register_forward_pre_hook(out_of_memory_above(9))
    torch.testing.assert_close(losses(cramped, 2), losses(roomy, 2), rtol=1e-4, atol=0)
    assert cramped.model.micro_batch.size == 8


def test_augmentation_that_runs_out_of_memory_is_done_in_micro_batches():
    roomy, cramped = (learner_of(optimizer="sgd", precision="fp32") for _ in range(2))
    cramped.model.normalise.register_forward_pre_hook(out_of_memory_above(9))
    torch.testing.assert_close(losses(cramped, 2), losses(roomy, 2), rtol=1e-4, atol=0)
    resumed = learner_of(optimizer="sgd", precision="fp32")
    resumed.restore(cramped.state())
    assert resumed.model.micro_batch.size == 8


def test_an_update_that_runs_out_of_memory_is_not_repeated(monkeypatch):
    cramped, calls = learner_of(optimizer="muon"), []

    def out_of_memory(matrices):
        calls.append(matrices)
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(optimizer, "_orthogonalise", out_of_memory)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        cramped.advance()
    assert len(calls) == 1


def test_what_fits_in_no_micro_batch_is_out_of_memory():
    cramped = learner_of()
    cramped.model.network.register_forward_pre_hook(out_of_memory_above(0))
    with pytest.raises(torch.OutOfMemoryError):
        after_epoch(cramped)


@pytest.mark.gpu
def test_a_batch_too_large_for_its_share_of_the_gpu_is_split():
    hungry = learner_of("resnet", device="cuda", images=sample(4096), batch_size=4096, width=128)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.mem_get_info()[1])
    try:
        after_epoch(hungry)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert hungry.model.micro_batch.size < 4096
