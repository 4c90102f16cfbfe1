def set_device_type(pjrt_device):
    pass


def global_runtime_device_count():
    return 1


def use_spmd(auto=False):
    pass
