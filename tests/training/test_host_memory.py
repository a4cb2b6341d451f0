from hpo.training.host_memory import HostMemory


def test_a_buffer_is_used_again_only_once_no_view_of_it_is_left():
    memory = HostMemory()
    first = memory.allocate(100, pinned=False)
    address, view = first.data_ptr(), first.view(10, 10).numpy().data
    del first
    second = memory.allocate(100, pinned=False)
    assert second.data_ptr() != address
    del view
    assert memory.allocate(120, pinned=False).data_ptr() == address
    assert len(memory.allocate(10**6, pinned=False)) == 10**6
