def get_global_mesh():
    return None
