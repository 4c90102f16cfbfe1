def extract_compiled_graph(xla_model, xla_args):
    raise AssertionError("ttchop takes the bridge's place")


class XLAConstructorMoverPass:
    def __call__(self, graph):
        pass
