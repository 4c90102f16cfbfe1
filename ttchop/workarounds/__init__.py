"""The library of workarounds: its methods, which of them suit a finding, and the Python source of each."""
