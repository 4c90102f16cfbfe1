"""The code of each method. ttchop never imports it: `workarounds/source.py` copies it into workaround.py.

A file that replaces an op defines `rewrite(op, *args, **kwargs)`, which returns NotImplemented for a call
that it leaves alone. Any other defines `apply(model)`. A constant in capitals can be set by a candidate.
"""
