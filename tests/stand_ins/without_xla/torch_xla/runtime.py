def set_device_type(pjrt_device):
    pass
