import pytest
import torch

from hpo.training import optimizer
from tests.support.training import losses, sample, trainer


def out_of_memory_above(size):
    def hook(module, inputs):
        if len(inputs[0]) > size:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    return hook


def test_micro_batches_give_the_whole_batchs_training():
    roomy, cramped = (trainer(optimizer="sgd", precision="fp32", mixup=0.2) for _ in range(2))
    cramped.network.register_forward_pre_hook(out_of_memory_above(9))
    torch.testing.assert_close(losses(cramped, (1, 2)), losses(roomy, (1, 2)), rtol=1e-4, atol=0)
    assert cramped.micro_batch_size == 8


def test_augmentation_that_runs_out_of_memory_is_done_in_micro_batches():
    roomy, cramped = (trainer(optimizer="sgd", precision="fp32") for _ in range(2))
    cramped.normalise.register_forward_pre_hook(out_of_memory_above(9))
    torch.testing.assert_close(losses(cramped, (1, 2)), losses(roomy, (1, 2)), rtol=1e-4, atol=0)
    resumed = trainer(optimizer="sgd", precision="fp32")
    resumed.restore(cramped.state())
    assert resumed.micro_batch_size == 8


def test_an_update_that_runs_out_of_memory_goes_on_and_changes_each_weight_once(monkeypatch):
    expected, orthogonalise = (
        losses(trainer(optimizer="muon", precision="fp32", depth=2), (1,)),
        optimizer._orthogonalise,
    )

    def one_at_most(matrices):
        if len(matrices) > 1:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return orthogonalise(matrices)

    monkeypatch.setattr(optimizer, "_orthogonalise", one_at_most)
    cramped = trainer(optimizer="muon", precision="fp32", depth=2)
    torch.testing.assert_close(losses(cramped, (1,)), expected, rtol=1e-3, atol=0)
    assert cramped.optimizer.updates_singly


def test_what_fits_in_no_micro_batch_is_out_of_memory():
    cramped = trainer()
    cramped.network.register_forward_pre_hook(out_of_memory_above(0))
    with pytest.raises(torch.OutOfMemoryError):
        cramped.run_epoch(1)


@pytest.mark.gpu
def test_a_batch_too_large_for_its_share_of_the_gpu_is_split():
    hungry = trainer("resnet", device="cuda", images=sample(4096), batch_size=4096, width=128)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.mem_get_info()[1])
    try:
        hungry.run_epoch(1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert hungry.micro_batch_size < 4096
